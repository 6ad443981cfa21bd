"""Other forms of the few ops for which PyTorch's own tracing fixes a size, or fails."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tapwise_export.compat import torch as compat
from tapwise_export.sources.pytorch import recurrent
from tapwise_lowering.rules.aten.resize_and_pad import TAP_OPS

_FAKE_QUANTIZERS = (
    "fake_quantize_per_channel_affine_cachemask",
    "fake_quantize_per_tensor_affine_cachemask",
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
)


@cache
def register_shapes() -> None:
    """Most upsample backward ops have a shape function that takes no symbolic size, and quantisers none."""

    def with_mask(x: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)

    for name in _FAKE_QUANTIZERS:
        compat.add_shape_function(getattr(torch.ops.aten, name).default, with_mask)

    def shape_only(grad: torch.Tensor, output_size: Any, input_size: Any, *_: Any, **__: Any) -> torch.Tensor:
        return grad.new_empty(input_size)

    for name in TAP_OPS:
        packet = getattr(torch.ops.aten, name.split(".")[1], None)
        if packet is not None and "upsample" in name and "_backward" in name:
            compat.add_shape_function(packet.default, shape_only)


def _average_1d(input: torch.Tensor, output_size: Any) -> torch.Tensor:
    size = output_size[0] if isinstance(output_size, Sequence) else output_size
    return F.adaptive_avg_pool2d(input.unsqueeze(-2), (1, size)).squeeze(-2)


def _interpolate(input: torch.Tensor, **options: Any) -> torch.Tensor:
    if options.get("mode") != "area" or input.ndim != 3:
        return F.interpolate(input, **options)
    for name in ("size", "scale_factor"):
        if (value := options.get(name)) is not None:
            options[name] = (1, *value) if isinstance(value, Sequence) else (1, value)
    return F.interpolate(input.unsqueeze(-2), **options).squeeze(-2)


def _affine_grid(theta: torch.Tensor, size: Sequence[Any], align_corners: bool | None = None) -> torch.Tensor:
    if not any(isinstance(length, torch.SymInt) for length in size[2:]):
        return F.affine_grid(theta, list(size), align_corners)
    rank = len(size) - 2
    rows = theta.to(torch.promote_types(theta.dtype, torch.float32))[(slice(None), *[None] * rank)]
    grid = rows[..., rank]
    for column in range(rank):
        count = size[-1 - column]
        steps = torch.arange(count).to(rows.dtype) * 2 - (count - 1)
        base = steps / (torch.sym_max(count - 1, 1) if align_corners else count)
        grid = grid + base[(slice(None), *[None] * (column + 1))] * rows[..., column]
    return grid.to(theta.dtype)


def _attention(*args: Any, **options: Any) -> torch.Tensor:
    """With a learnt mask, the ONNX exporter's passes pick kernels of different layouts, and a view fails."""
    y = F.scaled_dot_product_attention(*args, **options)
    mask = args[3] if len(args) > 3 else options.get("attn_mask")
    return y.clone(memory_format=torch.contiguous_format) if mask is not None and mask.requires_grad else y


REWRITES: dict[Any, Callable[..., torch.Tensor]] = {
    F.adaptive_avg_pool1d: _average_1d,
    F.interpolate: _interpolate,
    F.affine_grid: _affine_grid,
    F.scaled_dot_product_attention: _attention,
    **recurrent.REWRITES,
}
"""For tracing. Verification compares the result with the model as written."""


class Rewriting(TorchFunctionMode):
    """While it is entered, each function in the table is called in place of its key."""

    def __init__(self, table: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._table = table

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return self._table.get(func, func)(*args, **(kwargs or {}))

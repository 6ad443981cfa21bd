"""Eager PyTorch as the reference for verification."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from tapwise_export.compat import torch as compat
from tapwise_export.errors import ExportError, summary
from tapwise_export.format.storage import Arrays
from tapwise_export.sources.pytorch.dynamic_sizes import Rewriting
from tapwise_export.sources.pytorch.flat import PREFIX, Flat
from tapwise_export.sources.pytorch.tensors import to_numpy, to_torch


def _sound_interpolate(input: torch.Tensor, **options: Any) -> torch.Tensor:
    """PyTorch repeats the first row when it antialiases to a width of 1. The transposed call is right."""
    result = F.interpolate(input, **options)
    if not options.get("antialias") or result.shape[-1] != 1:
        return result
    if result.dtype == torch.uint8:  # another kernel, and a sound one
        return result
    for name in ("size", "scale_factor"):
        if isinstance(options.get(name), Sequence):
            options[name] = options[name][::-1]
    return F.interpolate(input.mT.contiguous(), **options).mT


def _float32_scale(quantize: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """PyTorch takes no other, and a float64 copy of a model has widened it."""

    def call(*args: Any, **options: Any) -> torch.Tensor:
        wide = [isinstance(x, torch.Tensor) and x.dtype == torch.float64 for x in args]
        return quantize(*(x.float() if at and wide[at] else x for at, x in enumerate(args)), **options)

    return call


_QUANTIZERS = (torch.fake_quantize_per_tensor_affine, torch.fake_quantize_per_channel_affine)
_REWRITES: dict[Any, Callable[..., Any]] = {
    F.interpolate: _sound_interpolate,
    **{each: _float32_scale(each) for each in _QUANTIZERS},
}


def _within_the_batch(op: Any, x: torch.Tensor, rois: torch.Tensor, *settings: Any) -> Any:
    if not (rois.isfinite().all() and ((rois[:, 0] > -1) & (rois[:, 0] < len(x))).all()):
        raise ValueError(
            f"{op} needs finite boxes, each in one of the batch's {len(x)} pictures. If the sample is noise, "
            "give a real one with --sample."
        )
    return op(x, rois, *settings)


def _with_finite_offsets(
    op: Any, x: torch.Tensor, weight: torch.Tensor, offset: torch.Tensor, *rest: Any
) -> Any:
    is_lost = offset.isnan()
    return op(x, weight, offset.masked_fill(is_lost, 0), *rest).masked_fill(is_lost.any(1, True), torch.nan)


_UNCHECKED: dict[str, Callable[..., Any]] = {
    "roi_align": _within_the_batch,
    "roi_pool": _within_the_batch,
    "deform_conv2d": _with_finite_offsets,
}
"""torchvision's ops that read outside their input, and so end the process, at inputs that export tries."""


@contextmanager
def _eagerly() -> Iterator[None]:
    loaded = {getattr(torch.ops.torchvision, name, None): guard for name, guard in _UNCHECKED.items()}
    table = _REWRITES | {op: partial(guard, op) for op, guard in loaded.items() if op is not None}
    try:
        with torch.random.fork_rng(devices=[]), Rewriting(table):
            yield
    except Exception as error:
        raise ExportError(f"the model fails in PyTorch: {summary(error)}") from error


def call_in_place(flat: Flat, inputs: Sequence[torch.Tensor]) -> Arrays:
    """As a user calls it: whatever it writes to itself or to its inputs stays."""
    with torch.no_grad(), _eagerly():
        outputs = flat(*inputs)
    return {name: to_numpy(y).copy() for name, y in zip(flat.seen.output_names, outputs, strict=True)}


def _call(flat: Flat, inputs: Sequence[torch.Tensor], weights: Mapping[str, torch.Tensor]) -> tuple[Any, Any]:
    """The outputs and buffers after one call, which changes neither the buffers nor the random state."""
    buffers = {name: buffer.clone() for name, buffer in flat.named_buffers()}
    with _eagerly():
        state = {**buffers, **weights}
        outputs = torch.func.functional_call(flat, state, tuple(inputs))
    return dict(zip(flat.seen.output_names, outputs, strict=True)), {name: state[name] for name in buffers}


def run(flat: Flat, inputs: Arrays) -> tuple[Arrays, Arrays]:
    with torch.no_grad():
        outputs, buffers = _call(flat, [to_torch(array) for array in inputs.values()], {})
    return (
        {name: to_numpy(output).copy() for name, output in outputs.items()},  # it may be the model's own
        {name.removeprefix(PREFIX): to_numpy(buffer) for name, buffer in buffers.items()},
    )


def gradients(flat: Flat, inputs: Arrays, grads: Arrays, wrt: Sequence[str]) -> Arrays:
    leaves = {name: to_torch(array) for name, array in inputs.items()}
    weights = {name: weight.detach() for name, weight in flat.named_parameters()}
    with torch.enable_grad():
        varied = [
            (leaves[name] if name in leaves else weights[PREFIX + name]).requires_grad_() for name in wrt
        ]
        outputs, _ = _call(flat, [leaf.clone() for leaf in leaves.values()], weights)
        reached = [name for name in grads if outputs[name].requires_grad]
        if not reached:
            raise ExportError("PyTorch has no gradient for any output")
        try:
            found = torch.autograd.grad(
                [outputs[name] for name in reached],
                varied,
                # An output that the graph pads has fewer rows here.
                [to_torch(grads[name])[tuple(map(slice, outputs[name].shape))] for name in reached],
                materialize_grads=True,
            )
        except RuntimeError as error:
            raise ExportError(f"PyTorch cannot differentiate the model: {summary(error)}") from error
    return dict(zip(wrt, map(to_numpy, found), strict=True))


def own_gradients(flat: Flat, inputs: Arrays) -> list[str]:
    """The `torch.autograd.Function`s that a gradient passes through."""
    leaves = [x.requires_grad_(x.is_floating_point()) for x in map(to_torch, inputs.values())]
    with torch.enable_grad():
        outputs, _ = _call(flat, [leaf.clone() for leaf in leaves], {})
    seen, pending = set(), [output.grad_fn for output in outputs.values()]
    while pending:
        if (function := pending.pop()) is not None and function not in seen:
            seen.add(function)
            pending += [following for following, _ in function.next_functions]
    kinds = set(filter(None, map(compat.custom_function, seen)))
    return sorted(kind.__name__ for kind in kinds if not kind.__module__.startswith("torch."))

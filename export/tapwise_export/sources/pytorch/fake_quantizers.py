"""The modules of quantisation-aware training, whose own `forward` branches on tensors."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.ao.quantization import FakeQuantize, FusedMovingAvgObsFakeQuantize

_FORWARDS = (FakeQuantize.forward, FusedMovingAvgObsFakeQuantize.forward)


def _quantizers(model: torch.nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if type(module).forward in _FORWARDS}


def still_observing(model: torch.nn.Module) -> str:
    """What to do about observers that are on. `eval()` does not turn them off."""
    names = [name for name, module in _quantizers(model).items() if module.observer_enabled[0]]
    if not names:
        return ""
    return (
        f"the model's results depend on its earlier calls: the observer of {names[0]} is on, so each call "
        "moves its scale, in eval mode too. Freeze the scales before export, with "
        "model.apply(torch.ao.quantization.disable_observer)."
    )


def _quantize(module: Any, is_enabled: bool, x: torch.Tensor) -> torch.Tensor:
    if not is_enabled:
        return x
    low, high = module.activation_post_process.quant_min, module.activation_post_process.quant_max
    if module.is_per_channel:
        return torch.fake_quantize_per_channel_affine(
            x, module.scale, module.zero_point, module.ch_axis, low, high
        )
    return torch.fake_quantize_per_tensor_affine(x, module.scale, module.zero_point, low, high)


@contextmanager
def traceable(model: torch.nn.Module) -> Iterator[None]:
    """Each quantiser's switch is read now, and its scale is a weight like any other."""
    with ExitStack() as patches:
        for module in _quantizers(model).values():
            forward = partial(_quantize, module, bool(module.fake_quant_enabled[0]))
            patches.enter_context(mock.patch.object(module, "forward", forward))
        yield


def unfuse(model: torch.nn.Module) -> None:
    """In a float64 copy of a model: PyTorch's fused quantiser takes no such type, and the plain one does."""
    for module in _quantizers(model).values():
        module.forward = partial(_quantize, module, bool(module.fake_quant_enabled[0]))

"""Resize and pad for JAX arrays, with the signatures and results of `torch.nn.functional`."""

from tapwise_lowering.ops import *  # noqa: F403
from tapwise_lowering.ops import __all__ as __all__

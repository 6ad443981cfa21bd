"""What each kind of node lowers to. Importing this registers every family."""

from tapwise_lowering.rules import arithmetic, aten, onnx, padded_rows, stablehlo  # noqa: F401
from tapwise_lowering.rules.registry import RULES

__all__ = ["RULES"]

"""Keeps XLA's fusion on a CPU from taking quadratic time over a module that has had none of our passes."""

from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

_CHEAP = {
    f"stablehlo.{name}"
    for name in ("add", "subtract", "multiply", "negate", "maximum", "select", "convert", "transpose")
} | {"stablehlo.reshape", "stablehlo.dynamic_reshape"}
_LONGEST = 4


def cut(module: Any) -> None:
    """Puts a barrier after every few cheap ops that have several readers each. No value changes.

    XLA copies such an op into each reader, and all those before it too. The gradient of a transformer's
    residual stream is a chain of dozens.
    """
    lengths, ends = dict[Any, int](), list[Any]()

    def visit(op: Any) -> Any:
        # An integer may be a size, which XLA must still be able to work out.
        if op.name in _CHEAP and isinstance(op.result.type.element_type, ir.FloatType):
            is_shared = len(list(op.result.uses)) > 1
            if (length := max(lengths.get(operand, 0) for operand in op.operands) + is_shared) < _LONGEST:
                lengths[op.result] = length
            else:
                ends.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    for op in ends:
        barrier = stablehlo.OptimizationBarrierOp(
            [op.result], loc=op.location, ip=ir.InsertionPoint.after(op)
        )
        op.result.replace_all_uses_except(barrier.results[0], barrier.operation)

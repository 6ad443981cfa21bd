"""PyTorch's ONNX exporter, made to leave our op family as placeholders."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from torch.export import ExportedProgram

from tapwise_export.compat import torch as compat
from tapwise_export.errors import ExportError, summary
from tapwise_export.sources.pytorch.onnx_translations import TRANSLATIONS
from tapwise_export.sources.pytorch.stepping import steps
from tapwise_export.sources.pytorch.tracing import decomposition_table, ops_in, tracing
from tapwise_export.writers.onnx.draft import OPSET, Draft, Placeholders
from tapwise_export.writers.onnx.expansions import EXPANSIONS
from tapwise_lowering.rules import plugins

_SAME_IN_PARTS = {
    f"aten.{name}"
    for name in (
        *("conv1d", "conv2d", "conv3d", "max_pool2d", "max_pool3d", "layer_norm", "group_norm"),
        *("softmax", "log_softmax", "relu6", "transpose", "t", "concat", "arange", "zeros", "ones"),
        *("new_zeros", "new_ones"),
    )
}
"""The exporter would keep these whole, but their parts become the same ONNX nodes."""


def _op_named(name: str) -> Any:
    library, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, library), packet, None), overload, None)


def _decomposed_once(program: ExportedProgram, decomposed: ExportedProgram) -> ExportedProgram:
    """The exporter decomposes a program by its own table, which takes as long as tracing it did.

    This one answers with capture's decomposition instead, wherever the file is as good from that.
    """

    def run_decompositions(table: Mapping[Any, Any]) -> ExportedProgram:
        ours = ops_in(decomposed)
        broken_up = (ops_in(program) - ours - table.keys()) & decomposition_table().keys()
        if ours.isdisjoint(table) and {str(op.overloadpacket) for op in broken_up} <= _SAME_IN_PARTS:
            return decomposed
        own: ExportedProgram = program.run_decompositions(dict(table))
        return own

    return compat.with_decomposer(program, run_decompositions)


def draft(program: ExportedProgram, decomposed: ExportedProgram, stored_names: Mapping[str, str]) -> Draft:
    placeholders = Placeholders()

    def translation(name: str, results: int) -> Callable[..., Any]:
        def translate(*args: Any, **kwargs: Any) -> Any:
            operands = [leaf for leaf in compat.pytree.tree_leaves(args) if isinstance(leaf, ir.Value)]
            # Any variadic node will do to enter the exporter's graph; `mark` renames it.
            values: list[ir.Value] = [opset18.Sum(*operands) for _ in range(results)]  # type: ignore[type-var]
            for number, value in enumerate(values):
                placeholders.mark(value, name, args, number)
            return values[0] if results == 1 else tuple(values)

        return translate

    table: dict[Any, Any] = {}
    for name in EXPANSIONS:
        if (op := _op_named(name)) is not None:  # older releases lack Lanczos
            table[op] = translation(name, len(compat.schema_of(op).returns))
    own = {name: added.onnx for name, added in plugins.ADDED.items() if added.onnx is not None}
    table |= {op: function for name, function in (TRANSLATIONS | own).items() if (op := _op_named(name))}
    try:
        with tracing():
            # Its optimiser folds batch norm into weights that keep their names, which would spoil a swap.
            result = torch.onnx.export(
                _decomposed_once(program, decomposed),
                dynamo=True,
                optimize=False,
                verbose=False,
                opset_version=OPSET,
                custom_translation_table=table,
            )
    except Exception as error:
        raise ExportError(summary(error)) from error
    assert result is not None
    assert result.exported_program is not None
    return Draft(result.model, placeholders, stored_names, partial(steps, result.exported_program))

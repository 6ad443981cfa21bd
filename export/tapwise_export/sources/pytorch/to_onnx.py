"""PyTorch's ONNX exporter, made to leave our op family as placeholders."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from torch.export import ExportedProgram

from tapwise_export.errors import ExportError, summary
from tapwise_export.onnx_file.draft import OPSET, Draft, Placeholders
from tapwise_export.onnx_file.expansions import EXPANSIONS
from tapwise_export.sources.pytorch.tracing import tracing


def draft(program: ExportedProgram, stored_names: Mapping[str, str]) -> Draft:
    placeholders = Placeholders()

    def translation(name: str, results: int) -> Callable[..., Any]:
        def translate(*args: Any, **kwargs: Any) -> Any:
            # Any variadic node will do to enter the exporter's graph; `mark` renames it.
            values: list[ir.Value] = [opset18.Sum(*placeholders.operands(args)) for _ in range(results)]  # type: ignore[type-var]
            for number, value in enumerate(values):
                placeholders.mark(value, name, args, number)
            return values[0] if results == 1 else tuple(values)

        return translate

    table: dict[Any, Any] = {}
    for name in EXPANSIONS:
        _, packet, overload = name.split(".")
        op = getattr(getattr(torch.ops.aten, packet, None), overload, None)
        if op is not None:  # older releases lack Lanczos
            table[op] = translation(name, len(op._schema.returns))
    try:
        with tracing():
            # Its optimiser folds batch norm into weights that keep their names, which would spoil a swap.
            result = torch.onnx.export(
                program,
                dynamo=True,
                optimize=False,
                verbose=False,
                opset_version=OPSET,
                custom_translation_table=table,
            )
    except Exception as error:
        raise ExportError(summary(error)) from error
    assert result is not None
    return Draft(result.model, placeholders, stored_names)

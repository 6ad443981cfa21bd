"""torch.export, set up so that resizes and pads stay whole and guards stay few."""

import io
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch
import torch.fx.experimental._config as fx_config
from torch.export import Dim, ExportedProgram

from tapwise_export.errors import ExportError, summary
from tapwise_export.sources.pytorch.dynamic_sizes import decided_slices, register_backward_shapes
from tapwise_export.sources.pytorch.flat import Flat
from tapwise_export.sources.pytorch.tensors import to_torch
from tapwise_export.storage import Arrays
from tapwise_lowering.graph import TensorSpec
from tapwise_lowering.rules import RULES


@contextmanager
def tracing() -> Iterator[None]:
    """Quiet, since PyTorch prints whole graphs when a trace fails, and our error says the cause."""
    silenced = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        # Without this, every stride computation adds a guard that some size is not 1.
        oblivious = fx_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()), oblivious, decided_slices():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(silenced)


def trace(flat: Flat, specs: Sequence[TensorSpec], inputs: Arrays) -> ExportedProgram:
    # Dim.DYNAMIC takes whatever guards the model needs; a named Dim fails on the first.
    dynamic = [
        {axis: Dim.DYNAMIC for axis, size in enumerate(s.shape) if isinstance(size, str)} for s in specs
    ]
    tensors = tuple(map(to_torch, inputs.values()))
    register_backward_shapes()
    try:
        with tracing():
            return torch.export.export(flat, tensors, dynamic_shapes=(tuple(dynamic),), strict=False)
    except Exception as error:
        cause = summary(error)
        for position, spec in enumerate(specs):
            cause = cause.replace(f"L['tensors'][{position}]", spec.name).replace(
                f"tensors[{position}]", spec.name
            )
        if fixed := re.search(
            r"marked (\w+)\.size\(\)\[(\d+)\] as dynamic but .*? constant \((\d+)\)", cause
        ):
            cause = (
                f"axis {fixed[2]} of input {fixed[1]!r} cannot be dynamic: the model fixes it at {fixed[3]}"
            )
        raise ExportError(f"torch.export could not capture the model: {cause}") from error


def decompose(program: ExportedProgram) -> ExportedProgram:
    """Break up only the ops that have no rule."""
    table: Any = torch.export.default_decompositions()
    for op in [op for op in table.keys() if str(op) in RULES]:  # noqa: SIM118
        table.pop(op)
    try:
        with tracing():
            decomposed: ExportedProgram = program.run_decompositions(table)
            return decomposed
    except Exception as error:
        raise ExportError(f"PyTorch could not decompose the model: {summary(error)}") from error

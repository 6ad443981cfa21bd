"""torch.export, set up so that resizes and pads stay whole and guards stay few."""

import io
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import cache
from typing import Any

import torch
from torch import fx
from torch.export import Dim, ExportedProgram

from tapwise_export.compat import torch as compat
from tapwise_export.errors import ExportError, summary
from tapwise_export.format.storage import Arrays
from tapwise_export.sources.errors import as_export_error
from tapwise_export.sources.pytorch import fake_quantizers
from tapwise_export.sources.pytorch.dynamic_sizes import register_shapes
from tapwise_export.sources.pytorch.flat import Flat
from tapwise_export.sources.pytorch.memory_layout import remove_layout
from tapwise_export.sources.pytorch.nodes import graph_modules
from tapwise_export.sources.pytorch.tensors import to_torch
from tapwise_lowering.ir.graph import TensorSpec
from tapwise_lowering.rules import RULES, plugins

_ALSO_DECOMPOSED = ("_batch_norm_no_update", "unfold_backward", "_fused_rms_norm")
"""Beyond PyTorch's default table."""


@contextmanager
def tracing() -> Iterator[None]:
    """Quiet, since PyTorch prints whole graphs when a trace fails, and our error says the cause."""
    silenced = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stderr(io.StringIO()),
            compat.size_oblivious(),
            compat.guard_slices(),
            compat.remembering_numbers(),
        ):
            yield
    finally:
        logging.disable(silenced)


def trace(flat: Flat, specs: Sequence[TensorSpec], inputs: Arrays) -> ExportedProgram:
    # Dim.DYNAMIC takes whatever guards the model needs; a named Dim fails on the first.
    dynamic = [
        {axis: Dim.DYNAMIC for axis, size in enumerate(s.shape) if isinstance(size, str)} for s in specs
    ]
    tensors = tuple(map(to_torch, inputs.values()))
    register_shapes()
    try:
        # With gradients off, a model's own `torch.no_grad()` would leave no trace.
        with tracing(), torch.enable_grad(), fake_quantizers.traceable(flat):
            program = torch.export.export(flat, tensors, dynamic_shapes=(tuple(dynamic),), strict=False)
        _detach_without_grad(program.graph_module)
        _turn_off_idle_dropout(program.graph_module)
        return program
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


@cache
def decomposition_table() -> dict[Any, Any]:
    table: Any = torch.export.default_decompositions()
    more = [getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED if hasattr(torch.ops.aten, name)]
    return {**compat.decompositions(more), **table.materialize()}


def decompose(program: ExportedProgram) -> ExportedProgram:
    """Break up only the ops that have no rule."""
    plugins.load()
    # An op of the user's that is made of other ops may have been defined since the table was.
    own: Any = torch.export.default_decompositions() if _has_own_ops(program) else {}
    table = {
        op: parts for op, parts in (decomposition_table() | dict(own.items())).items() if str(op) not in RULES
    }
    with as_export_error("PyTorch could not decompose the model"), tracing():
        decomposed: ExportedProgram = program.run_decompositions(table)
    with tracing():
        remove_layout(decomposed.graph_module)
    return decomposed


def ops_in(program: ExportedProgram) -> set[Any]:
    targets = (node.target for inner in graph_modules(program.graph_module) for node in inner.graph.nodes)
    return {op for op in targets if isinstance(op, compat.OpOverload)}


def _has_own_ops(program: ExportedProgram) -> bool:
    return any(op.namespace != "aten" for op in ops_in(program))


def _detach_without_grad(module: fx.GraphModule) -> None:
    """Decomposing dissolves a `torch.no_grad()` region, and a gradient would then pass through it."""
    for outer in graph_modules(module):
        for region in outer.graph.nodes:
            if compat.is_no_grad_region(region):
                inner = getattr(outer, region.args[1].target)
                output = inner.graph.output_node()
                for result in output.all_input_nodes:
                    if isinstance(result.meta.get("val"), torch.Tensor):
                        with inner.graph.inserting_before(output):
                            detached = inner.graph.call_function(torch.ops.aten.detach.default, (result,))
                        detached.meta = dict(result.meta)
                        output.replace_input_with(result, detached)
                inner.recompile()


def _turn_off_idle_dropout(module: fx.GraphModule) -> None:
    """With a rate of 0 it is all that tells many a transformer's two modes apart."""
    dropouts = module.graph.find_nodes(op="call_function", target=torch.ops.aten.dropout.default)
    if idle := [node for node in dropouts if node.args[1:] == (0, True)]:
        for node in idle:
            node.update_arg(2, False)
        module.recompile()

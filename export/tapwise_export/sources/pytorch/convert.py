"""A decomposed ExportedProgram as a graph and its weights."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from tapwise_export.compat import torch as compat
from tapwise_export.errors import ExportError
from tapwise_export.format.manifest import Role, Weight
from tapwise_export.format.storage import Arrays
from tapwise_export.sources import size_text
from tapwise_export.sources.pytorch import nodes as fx_nodes
from tapwise_export.sources.pytorch.flat import PREFIX, Flat
from tapwise_export.sources.pytorch.tensors import numpy_dtype, to_numpy
from tapwise_export.verify.source import Capture
from tapwise_lowering.interpreter import check_supported
from tapwise_lowering.ir import guards
from tapwise_lowering.ir.expressions import Expr, axes_in, evaluate
from tapwise_lowering.ir.graph import Graph, Ref, TensorSpec

aten = torch.ops.aten


def convert(
    program: ExportedProgram, flat: Flat, inputs: Sequence[TensorSpec], traced: dict[str, int]
) -> Capture:
    signature = program.graph_signature
    results = list(zip(signature.output_specs, program.graph.output_node().args[0], strict=False))
    user_outputs = [node for spec, node in results if spec.kind == OutputKind.USER_OUTPUT]
    updated = {spec.target: node for spec, node in results if spec.kind == OutputKind.BUFFER_MUTATION}
    live = fx_nodes.ancestors([*user_outputs, *updated.values()])
    calls = fx_nodes.calls(program.graph, live)
    fx_nodes.refuse_data_dependent_shapes(calls)
    nodes = [fx_nodes.convert_node(node) for node in calls]
    check_supported(nodes)

    weights, roles, canonical = stored_tensors(program, flat.model)
    if clash := roles.keys() & {spec.name for spec in inputs}:
        raise ExportError(f"an input and a weight are both named {min(clash)!r}; rename one of them")
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    fakes = [placeholders[str(name)].meta["val"] for name in signature.user_inputs]
    names = _size_names(inputs, fakes)
    conditions = guards.simplified(g for g in _guards(program, live, inputs, fakes, names) if axes_in(g))
    for size, bound in fx_nodes.row_bounds(calls).items():
        names[size] = size_text.parse(bound, names)
    graph = Graph(
        inputs=tuple(inputs),
        outputs=tuple(
            TensorSpec(name, numpy_dtype(node.meta["val"].dtype), _shape(node.meta["val"], names))
            for name, node in zip(flat.seen.output_names, user_outputs, strict=True)
        ),
        guards=conditions,
        input_values=tuple(map(str, signature.user_inputs)),
        weights={
            spec.arg.name: canonical[spec.target]
            for spec in signature.input_specs
            if spec.target is not None and placeholders[spec.arg.name] in live
        },
        nodes=tuple(nodes),
        output_values=tuple(Ref(node.name) for node in user_outputs),
        updates={canonical[str(target)]: Ref(node.name) for target, node in updated.items()},
        random=any(map(fx_nodes.draws, fx_nodes.with_inner(calls))),
    )
    return Capture(graph, weights, roles, traced)


def stored_tensors(
    program: ExportedProgram, model: torch.nn.Module
) -> tuple[Arrays, dict[str, Weight], dict[str, str]]:
    """Each distinct tensor once, its role, and the stored name of each of the program's targets."""
    weights: Arrays = {}
    roles: dict[str, Weight] = {}
    canonical: dict[str, str] = {}
    first_name: dict[int, str] = {}

    def store(name: str, tensor: torch.Tensor, role: Role) -> str:
        kept = first_name.setdefault(id(tensor), name)
        if kept == name:
            weights[name] = to_numpy(tensor)
            roles[name] = Weight(role, weights[name].dtype.name, list(tensor.shape))
        elif role != "constant":
            roles[kept].aliases.append(name)
        return kept

    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor):
            trained: Role = "parameter" if tensor.requires_grad else "frozen"
            canonical[PREFIX + name] = store(
                name, tensor, trained if isinstance(tensor, torch.nn.Parameter) else "buffer"
            )
    for spec in program.graph_signature.input_specs:
        if spec.target is not None and spec.target not in canonical:
            tensor = {**program.state_dict, **program.constants}[spec.target]
            name = spec.target.removeprefix(PREFIX)
            if spec.kind == InputKind.CONSTANT_TENSOR and "lifted_tensor" in name:
                # Numbered by capture, so named by content: the two modes' graphs share one file.
                array = to_numpy(tensor)
                content = f"{array.dtype}{array.shape}".encode() + array.tobytes()
                name = f"constant.{hashlib.sha256(content).hexdigest()[:16]}"
            canonical[spec.target] = store(name, tensor, "constant")
    return weights, roles, canonical


def _size_names(inputs: Sequence[TensorSpec], fakes: Sequence[torch.Tensor]) -> dict[str, Expr]:
    """Each way that PyTorch refers to an input's axis → our name or size for it."""
    names: dict[str, Expr] = {}
    for position, (spec, fake) in enumerate(zip(inputs, fakes, strict=True)):
        for axis, (ours, theirs) in enumerate(zip(spec.shape, fake.shape, strict=True)):
            names[size_text.size_name(position, axis)] = ours
            names.setdefault(str(theirs), ours)
    return names


def _shape(fake: torch.Tensor, names: Mapping[str, Expr]) -> tuple[Expr, ...]:
    sizes = (size_text.parse(str(size), names) for size in fake.shape)
    return tuple(size if axes_in(size) else evaluate(size, {}) for size in sizes)


def _guards(
    program: ExportedProgram,
    live: set[fx.Node],
    inputs: Sequence[TensorSpec],
    fakes: Sequence[torch.Tensor],
    names: Mapping[str, Expr],
) -> Iterator[Expr]:
    for spec, fake in zip(inputs, fakes, strict=True):
        for ours, theirs in zip(spec.shape, _shape(fake, names), strict=True):
            yield ("eq", ours, theirs)
            yield ("ge", ours, 2)  # capture reasons as if no size were 0 or 1; verification admits those
    for symbol, bounds in program.range_constraints.items():
        if str(symbol) in names:
            limits = (("ge", bounds.lower), ("le", bounds.upper))
            yield from ((op, names[str(symbol)], int(limit)) for op, limit in limits if limit.is_Integer)
    yield from (size_text.parse(code, names) for code in compat.guard_sources(program))
    for node in program.graph.nodes:
        if node.target is aten._assert_scalar.default and isinstance(node.args[0], fx.Node):
            condition = node.args[0].meta["val"]
            if not compat.free_unbacked_symbols(condition):  # else it is about the data
                yield size_text.parse(str(condition), names)
        elif node in live and node.target in (aten.squeeze.dims, aten.squeeze.dim):
            # At size 1 the rank would change.
            shape, dims = _shape(node.args[0].meta["val"], names), node.args[1]
            kept = [shape[dim] for dim in ([dims] if isinstance(dims, int) else dims) if shape]
            yield from (("ne", size, 1) for size in kept if size in _shape(node.meta["val"], names))

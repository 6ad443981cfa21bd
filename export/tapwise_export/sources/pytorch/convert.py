"""A decomposed ExportedProgram as a graph and its weights."""

import hashlib
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from tapwise_export.errors import ExportError
from tapwise_export.manifest import Role, Weight
from tapwise_export.sources import Capture
from tapwise_export.sources.pytorch import size_text
from tapwise_export.sources.pytorch.flat import PREFIX, Flat
from tapwise_export.sources.pytorch.tensors import numpy_dtype, to_numpy
from tapwise_export.storage import Arrays
from tapwise_lowering import guards
from tapwise_lowering.expressions import Expr, axes_in
from tapwise_lowering.graph import Graph, Node, Ref, TensorSpec
from tapwise_lowering.interpreter import check_supported
from tapwise_lowering.sizes import SIZE_OPS

aten = torch.ops.aten
_PLACEMENT = {"device", "layout", "memory_format", "pin_memory", "non_blocking"}
"""Arguments that say where a tensor lives, and not what it holds."""
_TORCH_FOLDER = str(Path(torch.__file__).parent)


def convert(
    program: ExportedProgram, flat: Flat, inputs: Sequence[TensorSpec], traced: dict[str, int]
) -> Capture:
    signature = program.graph_signature
    results = dict(
        zip(
            (spec.arg.name for spec in signature.output_specs),
            program.graph.output_node().args[0],
            strict=False,
        )
    )
    user_outputs = [
        results[spec.arg.name] for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT
    ]
    updated = {
        spec.target: results[spec.arg.name]
        for spec in signature.output_specs
        if spec.kind == OutputKind.BUFFER_MUTATION
    }
    live = _ancestors([*user_outputs, *updated.values()])
    nodes = [_node(node) for node in program.graph.nodes if node in live and node.op == "call_function"]
    check_supported(nodes)

    weights, roles, canonical = stored_tensors(program, flat.model)
    if clash := roles.keys() & {spec.name for spec in inputs}:
        raise ExportError(f"an input and a weight are both named {min(clash)!r}; rename one of them")
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    fakes = [placeholders[str(name)].meta["val"] for name in signature.user_inputs]
    names = _size_names(inputs, fakes)
    graph = Graph(
        inputs=tuple(inputs),
        outputs=tuple(
            TensorSpec(name, numpy_dtype(node.meta["val"].dtype), _shape(node.meta["val"], names))
            for name, node in zip(flat.seen.output_names, user_outputs, strict=True)
        ),
        guards=guards.simplified(g for g in _guards(program, inputs, fakes, names) if axes_in(g)),
        input_values=tuple(map(str, signature.user_inputs)),
        weights={
            spec.arg.name: canonical[spec.target]
            for spec in signature.input_specs
            if spec.target is not None and placeholders[spec.arg.name] in live
        },
        nodes=tuple(nodes),
        output_values=tuple(Ref(node.name) for node in user_outputs),
        updates={canonical[str(target)]: Ref(node.name) for target, node in updated.items()},
        random=any(map(_draws, live)),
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
                name = (
                    "constant."
                    + hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()[
                        :16
                    ]
                )
            canonical[spec.target] = store(name, tensor, "constant")
    return weights, roles, canonical


def _ancestors(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _draws(node: fx.Node) -> bool:
    if node.target is aten.scaled_dot_product_attention.default:
        return len(node.args) > 4 and bool(node.args[4])
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _op_name(target: Any) -> str:
    if target is operator.getitem:
        return "getitem"
    if isinstance(target, torch._ops.OpOverload):
        return str(target)
    name = size_text.FUNCTIONS.get(target.__name__, target.__name__)
    return f"size.{name}" if name in SIZE_OPS else target.__name__


def _argument(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return Ref(value.name)
    if isinstance(value, list | tuple):
        return tuple(map(_argument, value))
    return numpy_dtype(value) if isinstance(value, torch.dtype) else value


def _node(node: fx.Node) -> Node:
    value, module, source = node.meta.get("val"), "", ""
    if stack := list((node.meta.get("nn_module_stack") or {}).values()):
        path, kind = stack[-1]
        module = f"{(path + '.').removeprefix(PREFIX)[:-1]} ({str(kind).rsplit('.', 1)[-1]})".strip()
    frames = re.findall(r'File "(.+)", line (\d+).*\n\s*(.*)', node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if Path(frame[0]).parent != Path(__file__).parent]
    if own := [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames:
        source = f"{Path(own[-1][0]).name}:{own[-1][1]}: {own[-1][2].strip()}"
    return Node(
        node.name,
        _op_name(node.target),
        _argument(node.args),
        {key: _argument(v) for key, v in node.kwargs.items() if key not in _PLACEMENT and v is not None},
        numpy_dtype(value.dtype) if isinstance(value, torch.Tensor) else None,
        module.strip("()") if module.startswith("(") else module,
        source,
    )


def _size_names(inputs: Sequence[TensorSpec], fakes: Sequence[torch.Tensor]) -> dict[str, Expr]:
    """Each way that PyTorch refers to an input's axis → our name or size for it."""
    names: dict[str, Expr] = {}
    for position, (spec, fake) in enumerate(zip(inputs, fakes, strict=True)):
        for axis, (ours, theirs) in enumerate(zip(spec.shape, fake.shape, strict=True)):
            names[size_text.size_name(position, axis)] = ours
            names.setdefault(str(theirs), ours)
    return names


def _shape(fake: torch.Tensor, names: Mapping[str, Expr]) -> tuple[Expr, ...]:
    return tuple(size_text.parse(str(size), names) for size in fake.shape)


def _guards(
    program: ExportedProgram,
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
    # A Python `if` on a size leaves its condition only here, not in the graph.
    yield from (size_text.parse(code, names) for code in program._guards_code)
    for node in program.graph.nodes:
        if node.target is aten._assert_scalar.default and isinstance(node.args[0], fx.Node):
            yield size_text.parse(str(node.args[0].meta["val"]), names)
        elif node.target in (aten.squeeze.dims, aten.squeeze.dim):  # at size 1 the rank would change
            shape, dims = _shape(node.args[0].meta["val"], names), node.args[1]
            kept = [shape[dim] for dim in ([dims] if isinstance(dims, int) else dims) if shape]
            yield from (("ne", size, 1) for size in kept if size in _shape(node.meta["val"], names))

"""The nodes of PyTorch's graphs as ours, each with its module and source line."""

import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import fx

from tapwise_export.compat import torch as compat
from tapwise_export.sources import size_text
from tapwise_export.sources.pytorch.flat import PREFIX
from tapwise_lowering.errors import InputError, UnsupportedError
from tapwise_lowering.interpreter import listing
from tapwise_lowering.ir.dtypes import DType, node_dtype_named
from tapwise_lowering.ir.graph import Block, Node, Ref
from tapwise_lowering.ir.sizes import SIZE_OPS
from tapwise_lowering.rules.aten.vision import NMS

_PLACEMENT = {"device", "layout", "memory_format", "pin_memory", "non_blocking", "generator"}
"""Arguments that say where a tensor lives or comes from, and not what it holds."""
_SWITCHES = ("train", "training", "dropout_p")
"""Arguments that turn an op's randomness off."""
_TORCH_FOLDER = str(Path(torch.__file__).parent)
_OWN_FOLDER = str(Path(__file__).parent)
_FRAME = re.compile(r'File "(.+)", line (\d+).*\n\s*(.*)')


def graph_modules(module: fx.GraphModule) -> list[fx.GraphModule]:
    """The module, and those of its branches and loops."""
    return [inner for inner in module.modules() if isinstance(inner, fx.GraphModule)]


def ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def calls(graph: fx.Graph, live: set[fx.Node]) -> list[fx.Node]:
    return [node for node in graph.nodes if node in live and node.op == "call_function"]


def _inner_graph(node: fx.Node) -> fx.Graph:
    graph: fx.Graph = operator.attrgetter(str(node.target))(node.graph.owning_module).graph
    return graph


def _inner_calls(graph: fx.Graph) -> list[fx.Node]:
    return calls(graph, ancestors(graph.output_node().all_input_nodes))


def with_inner(nodes: Sequence[fx.Node]) -> Iterator[fx.Node]:
    """The nodes, and those of their branches and loops."""
    for node in nodes:
        yield node
        for operand in node.all_input_nodes:
            if operand.op == "get_attr":
                yield from with_inner(_inner_calls(_inner_graph(operand)))


def draws(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, compat.OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    switch = next((value for name, value in _by_name(node).items() if name in _SWITCHES), None)
    return switch is None or bool(switch)


def _by_name(node: fx.Node) -> dict[str, Any]:
    """Every argument of an op, in its schema's order and with its defaults."""
    formals = compat.schema_of(node.target).arguments
    named = {formal.name: node.kwargs.get(formal.name, formal.default_value) for formal in formals}
    return named | dict(zip(named, node.args, strict=False))


def _data_dependent_sizes(node: fx.Node) -> set[Any]:
    tensors = [x for x in compat.pytree.tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]
    sizes = (size for x in tensors for size in x.shape if not isinstance(size, int))
    return {symbol for size in sizes for symbol in compat.free_unbacked_symbols(size)}


def row_bounds(nodes: Sequence[fx.Node]) -> dict[str, str]:
    """Each size that counts the boxes that nms kept, or the first few of them → the most that it can be."""
    bounds: dict[str, str] = {}
    for node in nodes:
        if str(node.target) == NMS:
            bounds[str(node.meta["val"].shape[0])] = str(_by_name(node)["scores"].meta["val"].shape[0])
        elif node.target is torch.ops.aten.slice.Tensor:
            x, axis, start, end, step = _by_name(node).values()
            whole, part = (str(each.meta["val"].shape[axis]) for each in (x, node))
            if whole in bounds and part.isidentifier() and not start and step == 1 and isinstance(end, int):
                bounds.setdefault(part, f"min({whole}, {end})")
    return bounds


def refuse_data_dependent_shapes(nodes: Sequence[fx.Node]) -> None:
    """Names the nodes at which such a shape begins."""
    bounded = row_bounds(nodes)

    def depends(node: fx.Node) -> bool:
        return any(str(size) not in bounded for size in _data_dependent_sizes(node))

    if first := [n for n in with_inner(nodes) if depends(n) and not any(map(depends, n.all_input_nodes))]:
        raise UnsupportedError(
            "XLA needs every shape before it runs, and here a shape depends on the data "
            f"(torch.where and masks keep shapes fixed):{listing(map(locate, first))}"
        )


def _op_name(target: Any) -> str:
    if target is operator.getitem:
        return "getitem"
    if isinstance(target, compat.OpOverload):
        return str(target)
    if isinstance(target, compat.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    name = size_text.FUNCTIONS.get(target.__name__, target.__name__)
    return f"size.{name}" if name in SIZE_OPS else target.__name__


def _dtype(dtype: torch.dtype) -> DType:
    return node_dtype_named(str(dtype).removeprefix("torch."))


def _argument(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return _block(_inner_graph(value)) if value.op == "get_attr" else Ref(value.name)
    if isinstance(value, list | tuple):
        return tuple(map(_argument, value))
    if isinstance(value, torch.device | torch.layout | torch.memory_format):
        return str(value)
    return _dtype(value) if isinstance(value, torch.dtype) else value


def _block(graph: fx.Graph) -> Block:
    parameters = tuple(node.name for node in graph.find_nodes(op="placeholder"))
    results = compat.pytree.tree_leaves(graph.output_node().args[0])
    return Block(parameters, tuple(map(convert_node, _inner_calls(graph))), _argument(results))


def locate(node: fx.Node) -> Node:
    """Only what the node is and where it comes from."""
    module, source = "", ""
    if stack := list((node.meta.get("nn_module_stack") or {}).values()):
        path, kind = stack[-1]
        module = f"{(path + '.').removeprefix(PREFIX)[:-1]} ({str(kind).rsplit('.', 1)[-1]})".strip()
    frames = [
        f for f in _FRAME.findall(node.meta.get("stack_trace") or "") if not f[0].startswith(_OWN_FOLDER)
    ]
    if own := [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames:
        source = f"{Path(own[-1][0]).name}:{own[-1][1]}: {own[-1][2].strip()}"
    module = module.strip("()") if module.startswith("(") else module
    return Node(node.name, _op_name(node.target), (), module=module, source=source)


def convert_node(node: fx.Node) -> Node:
    place, value = locate(node), node.meta.get("val")
    args, kwargs = _in_schema_order(node)
    try:
        return replace(
            place,
            args=_argument(args),
            kwargs={key: _argument(v) for key, v in kwargs.items() if v is not None},
            dtype=_dtype(value.dtype) if isinstance(value, torch.Tensor) else None,
        )
    except InputError as error:
        raise UnsupportedError(f"{error} ({place.op} {place.origin()})") from None


def _in_schema_order(node: fx.Node) -> tuple[list[Any], dict[str, Any]]:
    """ATen's rules know their own defaults. An op of the user's gets every argument."""
    args, kwargs = list(node.args), dict(node.kwargs)
    if not isinstance(node.target, compat.OpOverload):
        return args, kwargs
    if node.target.namespace in ("aten", "prims"):
        return args, {key: value for key, value in kwargs.items() if key not in _PLACEMENT}
    named, formals = _by_name(node), compat.schema_of(node.target).arguments
    keywords = {formal.name: named.pop(formal.name) for formal in formals if formal.kwarg_only}
    return list(named.values()), keywords

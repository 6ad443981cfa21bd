"""Finds the values that shapes depend on, by walking back from each input that a rule needs to know.

The walk ends well at a constant or at a shape. An input that it reaches must be specialised on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tapwise_lowering.errors import UnsupportedError
from tapwise_lowering.ir.graph import Block, Node, Ref, every_node
from tapwise_lowering.rules.onnx.registry import DEPENDS_ON_DATA, OPS

ADVICE = 'ONNX Runtime can serve this model: export it with --engine onnxruntime (engine="onnxruntime").'
_UNLESS_CONSTANT = ("onnx.NonZero", "onnx.Compress")


def refusal(node: Node, cause: str = "") -> UnsupportedError:
    op, because = node.op.split(".")[1], f" It comes from {cause}." if cause else ""
    return UnsupportedError(
        f"the shape that {op} node {node.module!r} gives {DEPENDS_ON_DATA}.{because} {ADVICE}"
    )


def refuse_data_dependent(nodes: Sequence[Node], op: str = "onnx.Unique") -> None:
    for node in every_node(nodes):
        if node.op == op:
            raise refusal(node)


def mark(nodes: Sequence[Node]) -> tuple[tuple[Node, ...], dict[str, Node]]:
    """The nodes with `static` and `unrolled` set, and each value that must be known → who needs it."""
    walk = _Walk(nodes)
    # These go first, so that no input is specialised on for their sake.
    for node in sorted(every_node(nodes), key=lambda node: node.op not in _UNLESS_CONSTANT):
        walk.follow(_must_know(node), node)
    return walk.rebuild(nodes), walk.needed


def _body(loop: Node) -> Block:
    body: Block = loop.kwargs["body"]
    if not 2 <= len(loop.args) == len(body.parameters) <= len(body.results) + 1:
        raise UnsupportedError(f"the body of Loop node {loop.module!r} does not fit its inputs")
    return body


def _turns(loop: Node) -> list[Any]:
    """What decides how often a loop turns."""
    return [*loop.args[:2], *([] if loop.args[1] is None else _body(loop).results[:1])]


def _must_know(node: Node) -> Iterator[Any]:
    if node.op == "onnx.Loop":
        body = _body(node)
        stacks = len(body.results) >= len(body.parameters)
        if stacks or any(inner.op == "onnx.SequenceInsert" for inner in every_node(body.nodes)):
            yield from _turns(node)
    elif node.op == "onnx.ConstantOfShape":
        yield from (*node.args, node.kwargs.get("value"))
    elif node.op in OPS:
        yield from (node.args[at] for at in OPS[node.op].constants if at < len(node.args))


class _Walk:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._makers = {node.name: node for node in every_node(nodes)}
        self._parameters = {
            name: (node, at)
            for node in self._makers.values()
            for block in node.blocks()
            for at, name in enumerate(block.parameters)
        }
        self._unrolled: set[str] = set()
        self.needed: dict[str, Node] = {}

    def follow(self, values: Iterator[Any], needer: Node) -> None:
        pending = list(values)
        while pending:
            value = pending.pop()
            if isinstance(value, Ref) and value.name not in self.needed:
                self.needed[value.name] = needer
                pending += self._sources(value.name, needer)

    def _sources(self, name: str, needer: Node) -> Sequence[Any]:
        if name in self._parameters:
            owner, at = self._parameters[name]
            if owner.op != "onnx.Loop":
                raise refusal(needer, f"the state of {owner.module!r}")
            return _turns(owner) if at == 1 else self._unroll(owner, at)
        if (node := self._makers.get(name)) is None:
            if needer.op in _UNLESS_CONSTANT and name.startswith("input"):
                raise refusal(needer)
            return []
        if node.op == "getitem":
            whole, at = self._makers[node.args[0].name], node.args[1]
            if whole.op == "onnx.If":
                return [*whole.args, *(ref for block in whole.blocks() for ref in block.results[at : at + 1])]
            if whole.op == "onnx.Loop":
                return self._unroll(whole, at + 2)
            if whole.blocks():
                raise refusal(needer, f"the result of {whole.module!r}")
            return node.args
        likes = OPS[node.op].likes if node.op in OPS else ()
        return [arg for at, arg in enumerate(node.args) if at not in likes]

    def _unroll(self, loop: Node, at: int) -> list[Any]:
        """For the loop's turn, at 0, or from 2 on for one of its values."""
        self._unrolled.add(loop.name)
        return [*_turns(loop), *loop.args[at : at + 1], *(_body(loop).results[at - 1 : at] if at else ())]

    def rebuild(self, nodes: Sequence[Node]) -> tuple[Node, ...]:
        def with_flags(node: Node) -> Node:
            kwargs = {
                name: replace(value, nodes=self.rebuild(value.nodes)) if isinstance(value, Block) else value
                for name, value in node.kwargs.items()
            }
            if node.name in self.needed and node.op in OPS:
                kwargs["static"] = True
            if node.name in self._unrolled:
                kwargs["unrolled"] = True
            return replace(node, kwargs=kwargs)

        return tuple(map(with_flags, nodes))

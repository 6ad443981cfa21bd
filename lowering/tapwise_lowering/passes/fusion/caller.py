"""Calls kernels, in the order in which they are asked for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax import Array

from tapwise_lowering.codegen import primitive
from tapwise_lowering.codegen.isa import InstructionSet
from tapwise_lowering.codegen.kernel import Kernel
from tapwise_lowering.codegen.pack import Pack
from tapwise_lowering.codegen.threads import Handler
from tapwise_lowering.passes.fusion import nodes
from tapwise_lowering.passes.fusion.nodes import Extents, Node, Shape


@dataclass
class Caller:
    isa: InstructionSet
    store: Callable[[Node], None]
    """Has a node's array computed, by whatever means."""
    one_run: bool
    _turn: Any = primitive.FIRST_TURN

    def call(
        self,
        kernel: Kernel,
        inputs: Sequence[Node],
        made: Node,
        shapes: Sequence[Shape],
        overwrites: Mapping[int, int] | None = None,
    ) -> list[Array]:
        """`made` is what the kernel is for."""
        kernel, arrays = replace(kernel, inputs=len(inputs)), [node.array for node in inputs]
        with made.named():
            if made.static:  # it waits for no other, or it could not be done at load
                handler = Handler(self.isa, kernel, at_load=True)
                return primitive.call(handler, arrays, primitive.FIRST_TURN, shapes, {})[0]
            handler = Handler(self.isa, kernel, one_run=self.one_run)
            results, self._turn = primitive.call(handler, arrays, self._turn, shapes, overwrites or {})
        return results

    def assign(
        self,
        kernel: Kernel,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        overwrites: Mapping[int, int] | None = None,
    ) -> None:
        arrays = self.call(kernel, inputs, outputs[0], [node.shape for node in outputs], overwrites)
        for node, array in zip(outputs, arrays, strict=True):
            node.array = array

    def store_first(self, missing: Sequence[Node]) -> None:
        """A product waits while others are missing, since it may then take a longer epilogue."""
        for node in [x for x in missing if not x.product()] or missing:
            self.store(node)

    def pack(self, view: Node, shape: tuple[int, int, int], width: int) -> Array:
        """Raises `NotIndexableError` if the view is too irregular."""
        base, indexing = view.indexed()
        kernel = Pack(self.isa, 1, indexing, shape, width)
        kernel.check()
        self.store(base)
        return self.call(kernel, [base], view, [(size,) for size in kernel.outputs])[0]

    def finish(self, node: Node, op: str, parts: Array, extents: Extents) -> None:
        """Stores a reduction, from the parts that a kernel's tasks made of it."""
        total = nodes.given(parts, node.static)
        if extents.reduced > 1:
            total = nodes.reduction(op, total, extents)
            total.scope = node.scope
            self.store(total)
        node.array = total.array

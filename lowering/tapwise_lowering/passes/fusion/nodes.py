"""A value that may never be stored, and questions about what it is made of."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tapwise_lowering.codegen.formula import CONSTANT
from tapwise_lowering.codegen.functions import COSTLY, FMA, FUNCTIONS, REDUCTIONS
from tapwise_lowering.codegen.indexing import Indexing
from tapwise_lowering.kernels.taps import arrays

Shape = tuple[int, ...]

GIVEN, OPAQUE, PRODUCT = "given", "opaque", "product"
"""An argument; an op of XLA's; a matrix product or a convolution."""
RESHAPE, TRANSPOSE, BROADCAST, TAKE = VIEWS = "reshape", "transpose", "broadcast", "take"
CHOOSE = "choose"
"""Takes one operand or another, by the place along an axis: a concatenation or a pad."""

_numbers = count()


class Choice(NamedTuple):
    axis: int
    which: Any
    """The operand's number at each place."""


class Extents(NamedTuple):
    """A reduction's operand is [outer, reduced, inner]."""

    outer: int
    reduced: int
    inner: int


@dataclass(eq=False)
class Node:
    op: str
    shape: Shape
    dtype: Any
    operands: Sequence["Node"] = ()
    detail: Any = None
    plain: Callable[..., Any] | None = None
    """Computes it in plain JAX, from its `inputs`."""
    inputs: Sequence["Node"] = ()
    array: Any = None
    """Once it is stored. It may have another shape of the same size."""
    static: bool = False
    """Whether it depends on nothing but constants, and weights that are prepared at load."""
    scope: str = ""
    readers: list["Node"] = field(default_factory=list)
    has_read: bool = False
    """Whether it is done with its operands, although it is not stored."""
    is_kept: bool = False
    """Whether it is stored in any case."""
    number: int = field(default_factory=_numbers.__next__)
    depth: int = 0
    """Of the ops beneath it that one kernel might take."""

    def __post_init__(self) -> None:
        self.inputs = self.inputs or self.operands
        if self.operands:
            self.static = all(operand.static for operand in self.operands)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_bool(self) -> bool:
        return bool(self.dtype == np.bool_)

    @property
    def is_pending(self) -> bool:
        return self.array is None

    @property
    def is_elementwise(self) -> bool:
        return self.op in FUNCTIONS or self.op == RESHAPE

    @property
    def is_spread(self) -> bool:
        """Whether it is one cheap op on smaller arrays, as each head's bias plus each window's mask."""
        is_cheap = self.op in FUNCTIONS and self.op not in COSTLY and not self.is_bool
        spread = [x.operands[0].size for x in self.operands if x.op == BROADCAST]
        return is_cheap and len(spread) == len(self.operands) and sum(size > 1 for size in spread) > 1

    @property
    def reduces_rows(self) -> bool:
        return self.op in REDUCTIONS and self.detail.inner == 1

    def named(self) -> AbstractContextManager[Any]:
        """So that a profile reads like the model."""
        return jax.named_scope(self.scope) if self.scope else nullcontext()

    def through(self, indexing: Indexing) -> Indexing:
        """For a view: its own indexing, from its operand's."""
        shape = self.operands[0].shape
        if self.op == TRANSPOSE:
            return indexing.transposed(shape, self.detail)
        if self.op == BROADCAST:
            return indexing.broadcast(shape, self.shape)
        return indexing.taken(shape, *self.detail) if self.op == TAKE else indexing

    def indexed(self) -> tuple["Node", Indexing]:
        """What it is a view of."""
        if not (self.is_pending and self.op in VIEWS):
            return self, Indexing.dense(self.size)
        base, indexing = self.operands[0].indexed()
        return base, self.through(indexing)

    @cached_property
    def reads(self) -> float:
        """How often each element is asked for, on average."""
        total = 0.0
        for reader in self.readers:
            if reader.op not in (*VIEWS, CHOOSE):
                total += 1
            elif reader.op == TAKE and reader.readers[0].op == CHOOSE:  # only its own places are chosen
                total += reader.reads
            else:
                total += reader.reads * reader.size / self.size
        return total

    def beneath(self, passes: Callable[["Node"], bool]) -> Iterator["Node"]:
        """Itself and the pending nodes that it is made of, looking only beneath those that `passes`."""
        seen, left = {self}, [self]
        while left:
            if (node := left.pop()).is_pending:
                yield node
                if passes(node):
                    left += (new := [x for x in dict.fromkeys(node.operands) if x not in seen])
                    seen.update(new)

    def product(self) -> "Node | None":
        """The latest pending product that this could be the epilogue of."""
        found = (x for x in self.beneath(lambda x: x.is_elementwise) if x.op == PRODUCT)
        return max(found, key=lambda x: x.number, default=None)

    def reductions(self) -> list["Node"]:
        """The pending ones that it waits for directly."""
        found = self.beneath(lambda x: x.op != PRODUCT and x.op not in REDUCTIONS)
        return [x for x in found if x.op in REDUCTIONS]

    def row_width(self) -> int | None:
        """Of the rows that one kernel could reduce on the way to this."""
        own = (x for x in self.reductions() if x.reduces_rows and x.operands[0].size == self.size)
        return next((x.detail.reduced for x in own), None)


def given(array: Any, static: bool = False) -> Node:
    return Node(GIVEN, np.shape(array), array.dtype, array=array, static=static)


def constant(value: Any, dtype: Any) -> Node:
    return Node(CONSTANT, (), dtype, array=np.asarray(value, dtype), static=True)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    x = x.operands[0] if x.op == RESHAPE else x
    if x.shape == (shape := tuple(shape)):
        return x
    return Node(RESHAPE, shape, x.dtype, [x], plain=partial(lax.reshape, new_sizes=shape))


def transpose(x: Node, permutation: Sequence[int]) -> Node:
    shape, moved = tuple(x.shape[axis] for axis in permutation), [a for a in permutation if x.shape[a] > 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    # Only the small arrays beneath need to move.
    if x.op == BROADCAST:
        return broadcast(transpose(x.operands[0], permutation), shape)
    if x.is_spread:
        operands = [transpose(operand, permutation) for operand in x.operands]
        return Node(x.op, shape, x.dtype, operands, plain=x.plain, scope=x.scope)
    return Node(TRANSPOSE, shape, x.dtype, [x], permutation, partial(lax.transpose, permutation=permutation))


def broadcast(x: Node, shape: Shape) -> Node:
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    if x.shape == shape:
        return x
    return Node(BROADCAST, shape, x.dtype, [x], plain=partial(jnp.broadcast_to, shape=shape))


def along(values: Any, axis: int, shape: Shape) -> Node:
    """A constant with one value for each place along an axis."""
    return broadcast(given(values.reshape(-1, *(1,) * (len(shape) - axis - 1)), static=True), shape)


def take(x: Node, axis: int, index: Any) -> Node:
    """`index` is a range or an array."""
    if isinstance(index, range) and index == range(x.shape[axis]):
        return x

    def plain(array: Any) -> Any:
        if not isinstance(index, range):
            return arrays.take(array, index, axis)
        if index.step < 0:
            return lax.rev(array, [axis])
        return lax.slice_in_dim(array, index.start, index.stop, index.step, axis)

    shape = (*x.shape[:axis], len(index), *x.shape[axis + 1 :])
    return Node(TAKE, shape, x.dtype, [x], (axis, index), plain)


def arithmetic(op: str, *operands: Node) -> Node:
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    plain = (lambda x, factor, addend: x * factor + addend) if op == FMA else getattr(lax, op)
    return Node(op, shape, operands[0].dtype, [broadcast(x, shape) for x in operands], plain=plain)


def reduction(op: str, x: Node, extents: Extents) -> Node:
    x = reshape(x, extents)
    return Node(op, extents[::2], x.dtype, [x], extents, partial(getattr(lax, op), axes=(1,)))

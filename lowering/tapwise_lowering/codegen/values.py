"""Values in generated code. Python's operators on them emit instructions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, Self, TypeAlias, TypeVar, overload

import numpy as np
from llvmlite import ir

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
F32, POINTER = ir.FloatType(), ir.PointerType()

Index: TypeAlias = "Int | int"
"""Known when the kernel runs, or already when it is written."""
Real: TypeAlias = "Float | float"
V = TypeVar("V", bound="Value")


def constant(kind: Any, number: float) -> Any:
    """In every lane, if the type is a vector's."""
    element = getattr(kind, "element", kind)
    scalar = element(float(np.float32(number)) if element == F32 else int(number))
    return scalar if element is kind else kind([scalar] * kind.count)


def intrinsic(code: Any, name: str, result: Any, *arguments: Any) -> Any:
    declared = code.module.globals.get(name) or ir.Function(
        code.module, ir.FunctionType(result, [argument.type for argument in arguments]), name
    )
    return code.call(declared, arguments)


def _suffix(kind: Any) -> str:
    return (
        f"v{kind.count}{kind.element.intrinsic_name}"
        if isinstance(kind, ir.VectorType)
        else kind.intrinsic_name
    )


@lru_cache(1024)
def _lanes(*numbers: int) -> Any:
    return ir.VectorType(I32, len(numbers))([*numbers])


@dataclass(slots=True, eq=False)
class Value:
    """A scalar or a vector."""

    code: Any
    """llvmlite's builder."""
    llvm: Any

    @property
    def lanes(self) -> int:
        return int(getattr(self.llvm.type, "count", 1))

    def like(self, llvm: Any) -> Self:
        return type(self)(self.code, llvm)

    def operand(self, other: "Value | float") -> Any:
        return other.llvm if isinstance(other, Value) else constant(self.llvm.type, other)

    def filled(self, number: float) -> Self:
        return self.like(self.operand(number))

    def splat(self, lanes: int) -> Self:
        empty = ir.Constant(ir.VectorType(self.llvm.type, lanes), ir.Undefined)
        return self.like(self.code.insert_element(empty, self.llvm, I32(0))).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: Self | None = None) -> Self:
        """The other's lanes are numbered after this one's."""
        return self.like(self.code.shuffle_vector(self.llvm, (other or self).llvm, _lanes(*lanes)))

    def lane(self, number: int) -> Self:
        return self.like(self.code.extract_element(self.llvm, I32(number)))

    def _of(self, element: Any) -> Any:
        """Another type, with as many lanes."""
        return ir.VectorType(element, self.lanes) if isinstance(self.llvm.type, ir.VectorType) else element

    def _call(self, name: str, *others: "Value | float") -> Self:
        kind, operands = self.llvm.type, map(self.operand, others)
        return self.like(intrinsic(self.code, f"llvm.{name}.{_suffix(kind)}", kind, self.llvm, *operands))


class Bool(Value):
    def __and__(self, other: "Bool") -> "Bool":
        return self.like(self.code.and_(self.llvm, other.llvm))

    def __or__(self, other: "Bool") -> "Bool":
        return self.like(self.code.or_(self.llvm, other.llvm))

    def __xor__(self, other: "Bool") -> "Bool":
        return self.like(self.code.xor(self.llvm, other.llvm))

    def __invert__(self) -> "Bool":
        return self ^ self.filled(True)

    def __bool__(self) -> bool:
        raise TypeError("this is known only when the kernel runs; use Builder.when")

    def any(self) -> "Bool":
        kind = self.llvm.type
        return self.like(
            intrinsic(self.code, f"llvm.vector.reduce.or.{_suffix(kind)}", kind.element, self.llvm)
        )

    @overload
    def select(self, yes: V, no: V | float) -> V: ...
    @overload
    def select(self, yes: float, no: V) -> V: ...
    def select(self, yes: Any, no: Any) -> Any:
        typed = yes if isinstance(yes, Value) else no
        return typed.like(self.code.select(self.llvm, typed.operand(yes), typed.operand(no)))


def all_of(conditions: Sequence[Bool]) -> Bool | bool:
    return reduce(lambda x, y: x & y, conditions) if conditions else True


class Number(Value):
    def compare(self, relation: str, other: Self | float) -> Bool:
        raise NotImplementedError

    def __lt__(self, other: Self | float) -> Bool:
        return self.compare("<", other)

    def __le__(self, other: Self | float) -> Bool:
        return self.compare("<=", other)

    def __gt__(self, other: Self | float) -> Bool:
        return self.compare(">", other)

    def __ge__(self, other: Self | float) -> Bool:
        return self.compare(">=", other)

    def equals(self, other: Self | float) -> Bool:
        return self.compare("==", other)


class Int(Number):
    """Signed. Division and remainder are for values that are not negative."""

    def compare(self, relation: str, other: "Int | float") -> Bool:
        return Bool(self.code, self.code.icmp_signed(relation, self.llvm, self.operand(other)))

    def __add__(self, other: Index) -> "Int":
        return self if other == 0 else self.like(self.code.add(self.llvm, self.operand(other)))

    def __sub__(self, other: Index) -> "Int":
        return self if other == 0 else self.like(self.code.sub(self.llvm, self.operand(other)))

    def __rsub__(self, other: int) -> "Int":
        return self.filled(other) - self

    def __mul__(self, other: Index) -> "Int":
        return self if other == 1 else self.like(self.code.mul(self.llvm, self.operand(other)))

    def __floordiv__(self, other: Index) -> "Int":
        return self if other == 1 else self.like(self.code.udiv(self.llvm, self.operand(other)))

    def __mod__(self, other: Index) -> "Int":
        return self.like(self.code.urem(self.llvm, self.operand(other)))

    def __and__(self, other: Index) -> "Int":
        return self.like(self.code.and_(self.llvm, self.operand(other)))

    def __lshift__(self, bits: Index) -> "Int":
        return self.like(self.code.shl(self.llvm, self.operand(bits)))

    def __rshift__(self, bits: Index) -> "Int":
        return self.like(self.code.ashr(self.llvm, self.operand(bits)))

    __radd__, __rmul__ = __add__, __mul__

    def least(self, other: Index) -> "Int":
        return self._call("smin", other)

    def most(self, other: Index) -> "Int":
        return self._call("smax", other)

    def resized(self, kind: Any, signed: bool = True) -> "Int":
        if kind.width < getattr(self.llvm.type, "element", self.llvm.type).width:
            return self.like(self.code.trunc(self.llvm, self._of(kind)))
        return self.like((self.code.sext if signed else self.code.zext)(self.llvm, self._of(kind)))

    def to_float(self) -> "Float":
        return Float(self.code, self.code.sitofp(self.llvm, self._of(F32)))

    def as_float(self) -> "Float":
        """The same 32 bits."""
        return Float(self.code, self.code.bitcast(self.llvm, self._of(F32)))


class Float(Number):
    """Float32 with IEEE rounding. A product and a sum are fused only by `fma`."""

    def compare(self, relation: str, other: Real) -> Bool:
        compare = self.code.fcmp_unordered if relation == "!=" else self.code.fcmp_ordered
        return Bool(self.code, compare(relation, self.llvm, self.operand(other)))

    def __add__(self, other: Real) -> "Float":
        return self.like(self.code.fadd(self.llvm, self.operand(other)))

    def __sub__(self, other: Real) -> "Float":
        return self.like(self.code.fsub(self.llvm, self.operand(other)))

    def __rsub__(self, other: float) -> "Float":
        return self.filled(other) - self

    def __mul__(self, other: Real) -> "Float":
        return self.like(self.code.fmul(self.llvm, self.operand(other)))

    def __truediv__(self, other: Real) -> "Float":
        return self.like(self.code.fdiv(self.llvm, self.operand(other)))

    def __rtruediv__(self, other: float) -> "Float":
        return self.filled(other) / self

    def __neg__(self) -> "Float":
        return self.like(self.code.fneg(self.llvm))

    def __abs__(self) -> "Float":
        return self._call("fabs")

    __radd__, __rmul__ = __add__, __mul__

    def fma(self, factor: Real, addend: Real) -> "Float":
        return self._call("fma", factor, addend)

    def sqrt(self) -> "Float":
        return self._call("sqrt")

    def floor(self) -> "Float":
        return self._call("floor")

    def is_nan(self) -> Bool:
        return self.compare("!=", self)

    def to_int(self) -> Int:
        """Rounded towards zero, in 32 bits."""
        return Int(self.code, self.code.fptosi(self.llvm, self._of(I32)))

    def as_int(self) -> Int:
        """The same 32 bits."""
        return Int(self.code, self.code.bitcast(self.llvm, self._of(I32)))


def first_lanes(code: Any, lanes: int, count: Index) -> Bool:
    numbers = Int(code, _lanes(*range(lanes)))
    return numbers < (count if isinstance(count, int) else count.resized(I32).splat(lanes))


class Pointer(Value):
    """Adding to it counts in elements. These are float32, unless `of` says otherwise."""

    element: Any = F32

    def like(self, llvm: Any) -> Self:
        return super().like(llvm)._with(self.element)

    def _with(self, element: Any) -> Self:
        self.element = element
        return self

    def of(self, element: Any) -> "Pointer":
        return self.like(self.llvm)._with(element)

    def __add__(self, offset: Index) -> "Pointer":
        if offset == 0:
            return self
        index = I64(offset) if isinstance(offset, int) else offset.llvm
        return self.like(self.code.gep(self.llvm, [index], source_etype=self.element))

    def is_null(self) -> Bool:
        return Bool(self.code, self.code.icmp_unsigned("==", self.llvm, POINTER(None)))

    def _load(self, lanes: int | None, count: "Index | None") -> Any:
        kind = self.element if lanes is None else ir.VectorType(self.element, lanes)
        if lanes is None or count is None or count == lanes:
            return self.code.load(self.llvm, align=1, typ=kind)
        mask, name = first_lanes(self.code, lanes, count), f"llvm.masked.load.{_suffix(kind)}.p0"
        return intrinsic(self.code, name, kind, self.llvm, I32(1), mask.llvm, constant(kind, 0))

    def floats(self, lanes: int | None = None, count: "Index | None" = None) -> Float:
        """A scalar or a vector. With a `count`, later lanes are zero, and their memory is not touched."""
        return Float(self.code, self._load(lanes, count))

    def ints(self, lanes: int | None = None, count: "Index | None" = None) -> Int:
        return Int(self.code, self._load(lanes, count))

    def index(self) -> Int:
        return self.ints().resized(I64)

    def pointer(self) -> "Pointer":
        return Pointer(self.code, self.code.load(self.llvm, typ=POINTER))

    def store(self, value: Value | float, count: "Index | None" = None) -> None:
        """With a `count`, only the first lanes."""
        stored = value.llvm if isinstance(value, Value) else constant(self.element, value)
        if count is None or count == stored.type.count:
            self.code.store(stored, self.llvm, align=1)
        else:
            mask = first_lanes(self.code, stored.type.count, count)
            name = f"llvm.masked.store.{_suffix(stored.type)}.p0"
            intrinsic(self.code, name, ir.VoidType(), stored, self.llvm, I32(1), mask.llvm)

    def prefetch(self) -> None:
        """Into the second-level cache. Any address will do, since this never faults."""
        intrinsic(self.code, "llvm.prefetch.p0", ir.VoidType(), self.llvm, I32(0), I32(2), I32(1))

    def atomic_load(self) -> Int:
        return Int(self.code, self.code.load_atomic(self.llvm, "seq_cst", 8, typ=I64))

    def atomic(self, operation: str, value: Index) -> Int:
        """`add` or `xchg`, on 64 bits. Gives the value from before."""
        operand = I64(value) if isinstance(value, int) else value.llvm
        return Int(self.code, self.code.atomic_rmw(operation, self.llvm, operand, "seq_cst"))

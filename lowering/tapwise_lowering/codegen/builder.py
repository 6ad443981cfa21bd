"""Writes LLVM functions. Loops and branches are `with` blocks, so a generator has its kernel's shape."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeAlias

import numpy as np
from llvmlite import ir

from tapwise_lowering.codegen.isa import InstructionSet
from tapwise_lowering.codegen.values import (
    F32,
    I8,
    I32,
    I64,
    POINTER,
    Bool,
    Float,
    Index,
    Int,
    Pointer,
    V,
    Value,
    constant,
)

Parameters: TypeAlias = Sequence[type[Value]]
_TYPES: dict[Any, Any] = {Int: I64, Float: F32, Pointer: POINTER, None: ir.VoidType()}


@dataclass(frozen=True)
class Routine(ABC):
    """A function to generate. Equal routines are the same code, and are compiled once."""

    isa: InstructionSet
    parameters: ClassVar[Parameters]
    result: ClassVar[type[Value] | None] = None

    @cached_property
    def name(self) -> str:
        digest = hashlib.blake2b(repr(self).encode(), digest_size=12).hexdigest()
        return f"tapwise_{type(self).__name__.lower()}_{digest}"

    @property
    def is_hot(self) -> bool:
        """If not, it runs so seldom that it is compiled with no optimisation, five times as quickly."""
        return True

    @abstractmethod
    def write(self, b: "Builder") -> Value | None:
        """Emits the body, from `b.arguments`, and gives the result."""


class Module:
    """A routine, with the helpers that belong to it alone."""

    def __init__(self, routine: Routine) -> None:
        self.isa, self.llvm = routine.isa, ir.Module(routine.name)
        self.needs: dict[str, Routine] = {}
        """The other routines that it calls."""
        self.define(routine.name, routine.parameters, routine.result, routine.write)

    def declare(self, name: str, parameters: Parameters, result: type[Value] | None) -> Any:
        if name not in self.llvm.globals:
            ir.Function(self.llvm, _signature(parameters, result), name).attributes.add("nounwind")
        return self.llvm.globals[name]

    def define(
        self, name: str, parameters: Parameters, result: type[Value] | None, write: Callable[["Builder"], Any]
    ) -> Any:
        function = self.declare(name, parameters, result)
        Builder(self, function, parameters).write(write)
        return function


def _signature(parameters: Parameters, result: type[Value] | None) -> Any:
    return ir.FunctionType(_TYPES[result], [_TYPES[kind] for kind in parameters])


def _retyped(pointer: Any, kind: Any) -> Any:
    """LLVM's pointers have no pointee, but llvmlite's own checks go by one, and its casts leave it."""
    alias = copy(pointer)
    alias.type = kind
    return alias


class Variable(Generic[V]):
    """A value that a loop or a branch changes. LLVM keeps it in a register."""

    def __init__(self, slot: Any, first: V) -> None:
        self._slot, self._first = slot, first
        self.value = first

    @property
    def value(self) -> V:
        return self._first.like(self._first.code.load(self._slot))

    @value.setter
    def value(self, new: V) -> None:
        self._first.code.store(new.llvm, self._slot)


class Builder:
    def __init__(self, module: Module, function: Any, parameters: Parameters) -> None:
        self.module, self.lanes = module, module.isa.lanes
        self._tables: dict[bytes, Pointer] = {}
        self._entry = ir.IRBuilder(function.append_basic_block())
        self.code = ir.IRBuilder(function.append_basic_block())
        self.arguments: list[Any] = [
            kind(self.code, a) for kind, a in zip(parameters, function.args, strict=True)
        ]

    def write(self, body: Callable[["Builder"], Value | None]) -> None:
        first = self.code.block
        self._return(body(self))
        self._entry.branch(first)

    def _return(self, result: Value | None) -> None:
        self.code.ret_void() if result is None else self.code.ret(result.llvm)

    def index(self, number: Index) -> Int:
        return number if isinstance(number, Int) else Int(self.code, I64(number))

    def vector(self, number: float) -> Float:
        return Float(self.code, constant(ir.VectorType(F32, self.lanes), number))

    def null(self) -> Pointer:
        return Pointer(self.code, POINTER(None))

    def variable(self, first: V) -> Variable[V]:
        return Variable(self._entry.alloca(first.llvm.type), first)

    def on_stack(self, element: Any, count: Index) -> Pointer:
        """For a few words. A kernel's working memory is its scratch."""
        slots = (
            self.code.alloca(element, count.llvm)
            if isinstance(count, Int)
            else self._entry.alloca(element, count)
        )
        return self._pointer(slots).of(element)

    def _pointer(self, llvm: Any) -> Pointer:
        return Pointer(self.code, _retyped(llvm, POINTER))

    def static(self, size: Any, data: bytes | None = None) -> Pointer:
        """Bytes that live as long as the code: constant `data`, or zeros that may be changed."""
        kind = ir.ArrayType(I8, size)
        variable = ir.GlobalVariable(self.module.llvm, kind, self.module.llvm.get_unique_name("static"))
        variable.initializer = kind(None if data is None else bytearray(data))
        variable.global_constant, variable.linkage, variable.align = data is not None, "private", 64
        return self._pointer(variable).of(I8)

    def table(self, numbers: Any) -> Pointer:
        """Constant 32-bit integers."""
        if (data := np.asarray(numbers, "<i4").tobytes()) not in self._tables:
            self._tables[data] = self.static(len(data), data).of(I32)
        return self._tables[data]

    def helper(self, parameters: Parameters, write: Callable[["Builder"], None]) -> Pointer:
        """The address of a function that only this module knows."""
        function = self.module.define(self.module.llvm.get_unique_name("helper"), parameters, None, write)
        function.linkage = "internal"
        return self._pointer(function)

    def call(
        self, callee: Routine | Pointer | str, *arguments: Value | int, result: type[Value] | None = None
    ) -> Any:
        """A routine, the function at an address, or one of the C library's by name."""
        values = [argument if isinstance(argument, Value) else self.index(argument) for argument in arguments]
        parameters = [type(value) for value in values]
        if isinstance(callee, Routine):
            self.module.needs[callee.name], result = callee, callee.result
            function = self.module.declare(callee.name, callee.parameters, result)
        elif isinstance(callee, str):
            function = self.module.declare(callee, parameters, result)
        else:
            function = _retyped(callee.llvm, _signature(parameters, result).as_pointer())
        returned = self.code.call(function, [value.llvm for value in values])
        return result and result(self.code, returned)

    @contextmanager
    def when(self, condition: Bool | bool) -> Iterator[None]:
        if condition is True:
            yield
        else:
            with self.code.if_then(condition.llvm if isinstance(condition, Bool) else ir.IntType(1)(0)):
                yield

    def leave(self, result: Value | None = None) -> None:
        """Returns from the function. It is the last thing in its `when`."""
        self._return(result)

    @contextmanager
    def forever(self) -> Iterator[Callable[[Bool], None]]:
        """Gives a function that ends the loop if its condition holds."""
        code = self.code
        top, after = code.append_basic_block(), code.append_basic_block()

        def end_if(condition: Bool) -> None:
            code.cbranch(condition.llvm, after, rest := code.append_basic_block())
            code.position_at_end(rest)

        code.branch(top)
        code.position_at_end(top)
        yield end_if
        code.branch(top)
        code.position_at_end(after)

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Int]:
        """As `range`, with a step above zero."""
        counter = self.variable(self.index(start))
        with self.forever() as end_if:
            end_if((index := counter.value) >= stop)
            yield index
            counter.value = index + step

    @contextmanager
    def nest(self, counts: Sequence[Index]) -> Iterator[list[Index]]:
        """A loop for each axis."""
        with ExitStack() as loops:
            yield [0 if count == 1 else loops.enter_context(self.loop(0, count)) for count in counts]

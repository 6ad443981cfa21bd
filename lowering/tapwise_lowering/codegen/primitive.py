"""A generated kernel as a JAX primitive. Its code is compiled apart from XLA's, and registered by name."""

import ctypes
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import mlir

from tapwise_lowering.codegen import machine
from tapwise_lowering.codegen.threads import Handler

kernel_p = Primitive("kernel")
kernel_p.multiple_results = True
FIRST_TURN = np.float32(0)

_PREFIX = f"tapwise_{Handler.__name__.lower()}_"
_lock = threading.Lock()
_registered: set[str] = set()


def call(
    handler: Handler,
    inputs: Sequence[Any],
    turn: Any,
    shapes: Sequence[Sequence[int]],
    overwrites: Mapping[int, int],
) -> tuple[list[Array], Array]:
    """Inside a trace. The results have these shapes, and some may take the memory of some inputs.

    It also takes the last kernel's `turn`, and gives its own. XLA would otherwise run kernels side by side,
    and with more threads than cores, each would wait for a thread that the system has put to sleep.
    """
    machine.begin(handler)
    *results, own_turn = kernel_p.bind(
        *inputs, turn, handler=handler, shapes=(*map(tuple, shapes), ()), overwrites=(*overwrites.items(),)
    )
    return results, own_turn


def _lower(
    context: Any,
    *operands: Any,
    handler: Handler,
    shapes: Any,
    overwrites: Any,
    places: Any = (),
    linger: int = 0,
) -> Any:
    """`places` has, for each of the kernel's buffers, the number of an address and an offset from it.

    Its helpers then wait `linger` nanoseconds for the next kernel.
    """
    if places:
        numbers = np.append([len(places), linger], places).astype(np.int64)
        table = numbers.view(np.int32)  # JAX may be in 32-bit mode
        operands = (*operands, mlir.ir_constant(table))
        context = context.replace(avals_in=[*context.avals_in, ShapedArray(table.shape, table.dtype)])
    return jax.ffi.ffi_lowering(handler.name, operand_output_aliases=dict(overwrites))(context, *operands)


kernel_p.def_abstract_eval(lambda *_, shapes, **__: [ShapedArray(shape, np.float32) for shape in shapes])
mlir.register_lowering(kernel_p, _lower, platform="cpu")


def handlers(jaxpr: Any) -> Iterator[Handler]:
    for equation in jaxpr.eqns:
        if equation.primitive is kernel_p:
            yield equation.params["handler"]
        for inner in jaxprs_in_params(equation.params):
            yield from handlers(inner)


def library_of(jaxpr: Any) -> machine.Library:
    """The object code that a traced function calls."""
    return machine.compile(handlers(jaxpr))


def library_in(compiled: Any) -> machine.Library:
    """The object code that an executable calls."""
    return machine.known(set(re.findall(rf'custom_call_target="({_PREFIX}\w+)"', compiled.as_text())))


def register(library: machine.Library) -> None:
    """Before XLA compiles or loads an executable that calls it."""
    with _lock:
        for name, address in machine.load(library).items():
            if name.startswith(_PREFIX) and name not in _registered:
                capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(ctypes.c_void_p)(address))
                jax.ffi.register_ffi_target(name, capsule, platform="cpu")
                _registered.add(name)

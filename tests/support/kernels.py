"""Runs generated kernels outside XLA: between guard pages, or for another processor under an emulator."""

import ctypes
import mmap
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.extend.core import Literal

from tapwise_lowering import compat
from tapwise_lowering.codegen import machine
from tapwise_lowering.codegen.kernel import FIRST
from tapwise_lowering.codegen.primitive import kernel_p
from tapwise_lowering.ir.dtypes import x64
from tests.support.services import program

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _guarded(array, at_end):
    """A copy that begins or ends at a page which no access survives."""
    room = -(-max(array.nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + room):
        assert _mprotect(memory.ctypes.data + offset, mmap.PAGESIZE, 0) == 0
    copy = memory[mmap.PAGESIZE + (room - array.nbytes) * at_end :][: array.nbytes].view(array.dtype)
    copy[:] = array.ravel()
    return copy


def between_guards(kernel, inputs):
    """Twice: with the tasks in both orders, and with other garbage in the outputs and the scratch."""
    function, runs = machine.function(kernel), []
    for at_end, garbage in ((True, np.nan), (False, 7.0)):
        fresh = (np.full(size, garbage, np.float32) for size in (*kernel.outputs, kernel.scratch))
        *buffers, scratch = (_guarded(x, at_end) for x in (*inputs, *fresh))
        addresses, previous = np.array([x.ctypes.data for x in buffers]), FIRST
        for task in range(kernel.tasks)[:: 1 if at_end else -1]:
            function(addresses.ctypes.data, task, previous, scratch.ctypes.data)
            previous = task
        assert all(x.tobytes() == y.tobytes() for x, y in zip(inputs, buffers, strict=False))
        runs.append([x.copy() for x in buffers[len(inputs) :]])
    np.testing.assert_equal(*runs)
    return runs[0]


_DRIVER = """
    .globl _start
_start:
    mov x19, 0
    ldr x20, ={first}
1:  ldr x0, =addresses
    mov x1, x19
    mov x2, x20
    ldr x3, =scratch
    bl {name}
    mov x20, x19
    add x19, x19, 1
    ldr x0, ={tasks}
    cmp x19, x0
    b.lt 1b
    mov x0, 1
    ldr x1, =output0
    ldr x2, ={size}
    mov x8, 64  // write
    svc 0
    mov x0, 0
    mov x8, 93  // exit
    svc 0
    .data
    .balign 64
scratch: .skip {scratch}
"""


def emulated(kernel, inputs):
    """For 64-bit Arm."""
    with tempfile.TemporaryDirectory() as name:
        folder, sizes = Path(name), kernel.outputs
        text = _DRIVER.format(
            first=FIRST, name=kernel.name, tasks=kernel.tasks, size=4 * sum(sizes), scratch=4 * kernel.scratch
        )
        labels = [*(f"input{n}" for n in range(len(inputs))), *(f"output{n}" for n in range(len(sizes)))]
        text += f"addresses: .quad {', '.join(labels)}\n"
        text += "".join(f"output{n}: .skip {4 * size}\n" for n, size in enumerate(sizes))
        for n, array in enumerate(inputs):
            array.tofile(folder / f"{n}.bin")
            text += f'.balign 4\ninput{n}: .incbin "{n}.bin"\n'
        (folder / "driver.s").write_text(text)
        for routine, code in machine.compile([kernel]).items():
            (folder / f"{routine}.o").write_bytes(code.data)
        objects = [path.name for path in folder.glob("*.o")]
        with (folder / "results").open("wb") as results:
            for command in (
                [program("aarch64-linux-gnu-as"), "driver.s", "-o", "driver.o"],
                [program("aarch64-linux-gnu-ld"), "driver.o", *objects, "-o", "driver"],
                [program("qemu-aarch64"), "driver"],
            ):
                subprocess.run(command, cwd=folder, stdout=results, check=True)
        return np.split(np.fromfile(folder / "results", np.float32), np.cumsum(sizes)[:-1])


def evaluate(function, arrays, run=between_guards):
    """The function's results, and its kernels. `run` does each of those, and JAX any other op."""
    with x64():
        closed, kernels = jax.make_jaxpr(function)(*arrays), []
        jaxpr = closed.jaxpr
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arrays], strict=True))

        def read(atom):
            return np.asarray(atom.val if isinstance(atom, Literal) else values[atom], atom.aval.dtype)

        for equation in jaxpr.eqns:
            operands = [*map(read, equation.invars)]
            if equation.primitive is kernel_p:
                kernels.append(equation.params["handler"].kernel)
                results = [*run(kernels[-1], operands[:-1]), operands[-1]]
            elif equation.primitive.name == "reshape" and not equation.params["dimensions"]:
                results = operands
            else:
                results = jax.tree.leaves(compat.bind(equation.primitive, operands, equation.params))
            for var, result in zip(equation.outvars, results, strict=True):
                values[var] = np.reshape(result, var.aval.shape)
        return [*map(read, jaxpr.outvars)], kernels

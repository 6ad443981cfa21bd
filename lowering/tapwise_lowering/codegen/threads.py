"""Shares a kernel's tasks between its caller and XLA's thread pool.

The caller takes tasks too, and waits only for tasks that have begun, so a busy pool cannot stall it. Each
thread starts on its own stretch of the tasks, whose input is likely in its own cache, and then helps the
others. A helper stays for a moment after a kernel, since waking it takes longer than many kernels do.
"""

import ctypes
from ctypes import c_int64, c_void_p
from dataclasses import dataclass
from typing import Any

from tapwise_lowering.codegen import cores
from tapwise_lowering.codegen import xla_ffi as ffi
from tapwise_lowering.codegen.builder import Builder, Routine
from tapwise_lowering.codegen.kernel import FIRST, MAX_SCRATCH, Kernel
from tapwise_lowering.codegen.values import I8, I64, POINTER, Bool, Int, Pointer, Value
from tapwise_lowering.codegen.xla_ffi import field

TEAMS = 32
"""Kernels that can run at once. One more waits its turn."""
MAX_THREADS = 128
LINGER = 100_000
"""Nanoseconds after a kernel. It bridges small ops, and for so long a loop of XLA's may lack the thread."""
LONG_LINGER = 1_000_000
"""Where no such loop follows. On a shared host, a core that has gone idle can take that long to come back."""
FROM_XLA = -1
"""In place of the number of an address, for a buffer that is an argument or a result of XLA's call."""
_MONOTONIC = 1
_LINE = 64


class _Seat(ctypes.Structure):
    """One thread's part. It has a cache line to itself."""

    _fields_ = (("next", c_int64), ("stop", c_int64), ("scratch", c_void_p), ("rest", c_int64 * 5))


class _Team(ctypes.Structure):
    """Never freed, since XLA may start a helper long after its kernel has ended."""

    _fields_ = (
        ("is_taken", c_int64),
        ("round", c_int64),  # odd while a kernel takes helpers
        ("helpers", c_int64),  # that are scheduled, working or waiting
        ("inside", c_int64),  # that may be reading the fields below
        ("joined", c_int64),
        ("threads", c_int64),
        ("kernel", c_void_p),
        ("buffers", c_void_p),
        ("linger", c_int64),
        ("core", c_int64),  # the caller's
        ("rest", c_int64 * 6),
        ("seats", _Seat * MAX_THREADS),
    )


def _seat(team: Pointer, number: Int, name: str) -> Pointer:
    return field(field(team, _Team, "seats").of(I8) + number * ctypes.sizeof(_Seat), _Seat, name)


def _has_scratch(b: Builder, team: Pointer, seat: Int) -> Bool:
    """A seat keeps its memory. Only the pages that kernels have used are resident."""
    scratch = _seat(team, seat, "scratch")
    with b.when(scratch.pointer().is_null()):
        scratch.store(b.call("aligned_alloc", _LINE, MAX_SCRATCH * 4, result=Pointer))
    return ~scratch.pointer().is_null()


def _work(b: Builder, team: Pointer, seat: Int) -> None:
    kernel, buffers = (field(team, _Team, name).pointer() for name in ("kernel", "buffers"))
    threads, scratch = field(team, _Team, "threads").ints(), _seat(team, seat, "scratch").pointer()
    previous = b.variable(b.index(FIRST))
    with b.loop(seat, seat + threads) as turn, b.forever() as end_if:
        task = _seat(team, turn % threads, "next").atomic("add", 1)
        end_if(task >= _seat(team, turn % threads, "stop").ints())
        b.call(kernel, buffers, task, previous.value, scratch)
        previous.value = task


def _now(b: Builder) -> Int:
    b.call("clock_gettime", _MONOTONIC, time := b.on_stack(I64, 2))
    return time.ints() * 10**9 + (time + 1).ints()


def _help(b: Builder) -> None:
    (team,) = b.arguments
    round_, helpers, inside = (field(team, _Team, name) for name in ("round", "helpers", "inside"))
    served, needed_at = b.variable(b.index(0)), b.variable(_now(b))

    def is_open(number: Int) -> Bool:
        return (number & 1).equals(1) & ~number.equals(served.value)

    with b.forever():
        cores.move_off(b, field(team, _Team, "core").atomic_load())
        with b.when(is_open(seen := round_.atomic_load())):
            inside.atomic("add", 1)
            with b.when(round_.atomic_load().equals(seen)):
                seat = field(team, _Team, "joined").atomic("add", 1)
                with b.when(seat < field(team, _Team, "threads").ints()), b.when(_has_scratch(b, team, seat)):
                    _work(b, team, seat)
            inside.atomic("add", -1)
            served.value = seen
        with b.when((seen & 1).equals(1)):
            needed_at.value = _now(b)
        with b.when(_now(b) - needed_at.value > field(team, _Team, "linger").atomic_load()):
            helpers.atomic("add", -1)
            with b.when(~is_open(round_.atomic_load())):  # or a kernel has just counted on this helper
                b.leave()
            helpers.atomic("add", 1)
        b.call("sched_yield")


def _ask(b: Builder, frame: Pointer, function: str, struct: Any, **fields: Value | int) -> Pointer:
    """Calls a function of XLA's, and gives its error or null."""
    request = b.on_stack(I64, ctypes.sizeof(struct) // 8)
    for name, value in {"struct_size": ctypes.sizeof(struct), "extension_start": 0, **fields}.items():
        field(request, struct, name).store(value)
    api = field(frame, ffi.CallFrame, "api").pointer()
    error: Pointer = b.call(field(api, ffi.Api, f"XLA_FFI_{function}").pointer(), request, result=Pointer)
    return error


def _refused(b: Builder, frame: Pointer, error: Pointer) -> Bool:
    """XLA has no pool on a single core."""
    with b.when(refused := ~error.is_null()):
        _ask(b, frame, "Error_Destroy", ffi.DestroyError, error=error)
    return refused


def _share_out(
    b: Builder, frame: Pointer, team: Pointer, threads: Int, tasks: tuple[Int, Int], has_moved: Bool
) -> None:
    """Does the tasks from one number up to another, with helpers."""
    round_, helpers = (field(team, _Team, name) for name in ("round", "helpers"))
    first, count = tasks[0], tasks[1] - tasks[0]
    field(team, _Team, "threads").store(threads)
    field(team, _Team, "joined").store(1)
    with b.loop(0, threads) as seat:
        _seat(team, seat, "next").store(first + seat * count // threads)
        _seat(team, seat, "stop").store(first + (seat + 1) * count // threads)

    helper, context = b.helper([Pointer], _help), field(frame, ffi.CallFrame, "ctx").pointer()
    round_.atomic("add", 1)
    with b.loop(awake := helpers.atomic_load(), threads - 1):
        helpers.atomic("add", 1)
        error = _ask(b, frame, "ThreadPool_Schedule", ffi.Schedule, ctx=context, task=helper, data=team)
        with b.when(_refused(b, frame, error)):
            helpers.atomic("add", -1)
    with b.when(has_moved | (awake < threads - 1)):
        b.call("sched_yield")  # a helper that waits for this core can now leave it
    _work(b, team, b.index(0))
    round_.atomic("add", 1)
    with b.forever() as end_if:
        end_if(field(team, _Team, "inside").atomic_load().equals(0))
        b.call("sched_yield")


@dataclass(frozen=True)
class Run(Routine):
    """Takes XLA's call frame, a kernel, and its number of tasks."""

    parameters = (Pointer, Pointer, Int)
    result = Pointer

    def write(self, b: Builder) -> Pointer:
        frame, kernel, tasks = b.arguments
        self._answer_for_metadata(b, frame)
        (team, is_crowded), busy = self._free_team(b), b.static(8)
        context = field(frame, ffi.CallFrame, "ctx").pointer()
        is_taken = field(team, _Team, "is_taken")
        with b.when(~_has_scratch(b, team, b.index(0))):
            is_taken.atomic("xchg", 0)
            text = b"RESOURCE_EXHAUSTED: out of memory for a kernel's scratch\0"
            message = b.static(len(text), text)
            b.leave(
                _ask(b, frame, "Error_Create", ffi.CreateError, message=message, errc=ffi.RESOURCE_EXHAUSTED)
            )

        (pool := b.on_stack(I64, 1)).store(1)
        _refused(
            b,
            frame,
            _ask(b, frame, "ThreadPool_NumThreads", ffi.CountThreads, ctx=context, num_threads=pool),
        )
        running = busy.atomic("add", 1) + 1
        with b.when(is_crowded & (running <= pool.ints())):
            cores.move_off(b, cores.current(b))
        core = cores.current(b)
        has_moved = ~field(team, _Team, "core").atomic("xchg", core).equals(core)
        buffers, linger = self._buffers(b, frame)
        for name, value in {"kernel": kernel, "buffers": buffers, "linger": linger}.items():
            field(team, _Team, name).store(value)

        def release() -> None:
            busy.atomic("add", -1)
            is_taken.atomic("xchg", 0)

        # Alone for as long as no core is spare. One becomes so when a batch runs out of microbatches.
        others = (running - b.call(microbatches := cores.Microbatches(self.isa), 0)).most(0)
        previous, scratch = b.variable(b.index(FIRST)), _seat(team, b.index(0), "scratch").pointer()
        with b.loop(0, tasks) as task:
            share = pool.ints() // (others + b.call(microbatches, 0)).most(1)
            with b.when((threads := share.least(tasks - task).least(MAX_THREADS)) > 1):
                _share_out(b, frame, team, threads, (task, tasks), has_moved)
                release()
                b.leave(b.null())
            b.call(kernel, buffers, task, previous.value, scratch)
            previous.value = task
        release()
        return b.null()

    def _answer_for_metadata(self, b: Builder, frame: Pointer) -> None:
        extension = field(frame, ffi.CallFrame, "extension_start").pointer()
        with (
            b.when(~extension.is_null()),
            b.when(field(extension, ffi.Extension, "type").ints().equals(ffi.METADATA)),
        ):
            metadata = field(extension, ffi.MetadataExtension, "metadata").pointer()
            for name, value in zip(("major", "minor"), ffi.VERSION, strict=True):
                field(metadata, ffi.Metadata, f"api_version.{name}_version").store(value)
            field(metadata, ffi.Metadata, "traits").store(0)
            b.leave(b.null())

    def _free_team(self, b: Builder) -> tuple[Pointer, Bool]:
        """The first that is free, so that one caller meets the same helpers again.

        Also whether a kernel that has an earlier one waits for this very core.
        """
        teams, number = b.static(TEAMS * ctypes.sizeof(_Team)), b.variable(b.index(0))
        is_crowded = b.variable(b.index(0) > 0)
        with b.forever() as end_if:
            team = teams + number.value * ctypes.sizeof(_Team)
            end_if(field(team, _Team, "is_taken").atomic("xchg", 1).equals(0))
            is_crowded.value |= field(team, _Team, "core").atomic_load().equals(cores.current(b))
            number.value = (number.value + 1) % TEAMS
            with b.when(number.value.equals(0)):
                b.call("sched_yield")
        return team, is_crowded.value

    def _buffers(self, b: Builder, frame: Pointer) -> tuple[Pointer, Int]:
        """The kernel's inputs and outputs, and how long its helpers linger.

        One float after the inputs, and the last result, only order the calls. With a workspace, two arguments
        of integers follow: addresses, and a table of the buffers' count, the linger, and each buffer's place.
        """

        def part(name: str, number: Int, which: str = "data") -> Pointer:
            listed = field(frame, ffi.CallFrame, f"{name}.{name}").pointer().of(POINTER)
            return field((listed + number).pointer(), ffi.Buffer, which)

        last, outputs = (field(frame, ffi.CallFrame, f"{name}.size").ints() - 1 for name in ("args", "rets"))
        has_workspace = part("args", last, "dtype").ints().equals(ffi.S32)
        inputs = has_workspace.select(last - 2, last)
        given = b.on_stack(POINTER, inputs + outputs)
        for name, count, first in (("args", inputs, b.index(0)), ("rets", outputs, inputs)):
            with b.loop(0, count) as n:
                (given + first + n).store(part(name, n).pointer())
        buffers, linger = b.variable(given), b.variable(b.index(LINGER))
        with b.when(has_workspace):
            bases, table = part("args", last - 1).pointer().of(POINTER), part("args", last).pointer().of(I64)
            addresses, next_given = b.on_stack(POINTER, table.ints()), b.variable(given)
            with b.loop(0, table.ints()) as n:
                base, offset = ((table + (2 * n + side)).ints() for side in (2, 3))
                (addresses + n).store((bases + base.most(0)).pointer() + offset)
                with b.when(base.equals(FROM_XLA)):
                    (addresses + n).store(next_given.value.pointer())
                    next_given.value += 1
            buffers.value, linger.value = addresses, (table + 1).ints()
        return buffers.value, linger.value


@dataclass(frozen=True)
class Handler(Routine):
    """What XLA calls."""

    kernel: Kernel
    at_load: bool = False
    """Whether it works on weights alone."""
    one_run: bool = False
    """As for a check. The register tiles that it calls are optimised even so."""
    parameters = (Pointer,)
    result = Pointer

    @property
    def is_hot(self) -> bool:
        return not (self.at_load or self.one_run)

    def write(self, b: Builder) -> Pointer:
        kernel = b.helper(self.kernel.parameters, self.kernel.write)
        error: Pointer = b.call(Run(self.isa), *b.arguments, kernel, self.kernel.tasks)
        return error

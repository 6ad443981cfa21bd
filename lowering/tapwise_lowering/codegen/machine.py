"""Compiles routines to object code, and loads object code into this process."""

import ctypes
import importlib
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from tapwise_lowering.codegen.builder import Module, Routine
from tapwise_lowering.codegen.cores import core_count
from tapwise_lowering.codegen.isa import InstructionSet
from tapwise_lowering.codegen.values import Float, Int, Pointer

_C_TYPES: dict[Any, Any] = {Int: ctypes.c_int64, Float: ctypes.c_float, Pointer: ctypes.c_void_p, None: None}
_MOST_THREADS = 4
"""Python cannot write routines quickly enough for more."""


class ObjectFile(NamedTuple):
    data: bytes
    needs: tuple[str, ...]
    """The names of the routines that it calls."""


Library: TypeAlias = Mapping[str, ObjectFile]
"""By name, with all that they need."""

_lock = threading.Lock()
_known: dict[str, ObjectFile | Future[ObjectFile]] = {}
_addresses: dict[str, int] = {}
_threads = ContextVar[ThreadPoolExecutor | None]("threads", default=None)
_idle_targets: dict[tuple[InstructionSet, bool], list[Any]] = {}


def _llvm() -> Any:
    """It takes 50 MiB, which a process that uses only an accelerator is spared."""
    return importlib.import_module("llvmlite.binding")


@contextmanager
def _target(isa: InstructionSet, is_hot: bool) -> Iterator[Any]:
    """One that no other thread is using."""
    idle, llvm = _idle_targets.setdefault((isa, is_hot), []), _llvm()
    try:
        found = idle.pop()
    except IndexError:
        llvm.initialize_all_targets()  # 9 MiB more than a process needs that only loads code
        llvm.initialize_all_asmprinters()
        features = "-prefer-256-bit" if isa.architecture == "x86_64" else ""
        target = llvm.Target.from_triple(f"{isa.architecture}-unknown-linux-gnu")
        found = target.create_target_machine(isa.cpu, features, int(is_hot), reloc="pic", codemodel="small")
    yield found
    idle.append(found)


def _emit(target: Any, module: Any) -> bytes:
    """`target.emit_object`, without the lock that llvmlite holds for its shared context. Ours are our own."""
    ffi = _llvm().ffi
    with ffi.OutputString() as error:
        if not (buffer := ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(target, module, 1, error)):
            raise RuntimeError(str(error))
    code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def _object_code(text: str, isa: InstructionSet, is_hot: bool) -> bytes:
    llvm = _llvm()
    with (
        _target(isa, is_hot) as target,
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        module.triple, module.data_layout = target.triple, str(target.target_data)
        # The generators have vectorised and unrolled already. LLVM's whole pipeline would double the time.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        if is_hot:
            passes.add_instruction_combine_pass()
            passes.add_loop_rotate_pass()
        passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
        return _emit(target, module)


@contextmanager
def compiling() -> Iterator[None]:
    """In the block, LLVM compiles each routine that is begun on other threads, while Python goes on."""
    if _threads.get():
        yield
        return
    with ThreadPoolExecutor(min(core_count(), _MOST_THREADS)) as threads:
        outside = _threads.set(threads)
        try:
            yield
        finally:
            _threads.reset(outside)


def begin(routine: Routine) -> None:
    """Only while `compiling`, since a trace may never be compiled. No routine is made twice in a process."""
    if (threads := _threads.get()) and routine.name not in _known:
        module = Module(routine)
        for needed in module.needs.values():
            begin(needed)
        text, needs = str(module.llvm), tuple(module.needs)
        _known[routine.name] = threads.submit(
            lambda: ObjectFile(_object_code(text, routine.isa, routine.is_hot), needs)
        )


def compile(routines: Iterable[Routine]) -> Library:
    """For any instruction set."""
    routines = list(routines)
    with compiling():
        for routine in routines:
            begin(routine)
        return known(routine.name for routine in routines)


def known(names: Iterable[str]) -> Library:
    """Of routines that this process has begun or loaded."""
    library: dict[str, ObjectFile] = {}
    left = sorted(names)
    while left:
        if (name := left.pop()) not in library:
            library[name] = found.result() if isinstance(found := _known[name], Future) else found
            left += library[name].needs
    return library


@cache
def _linker() -> Any:
    llvm = _llvm()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


def load(library: Library) -> dict[str, int]:
    """The address of each routine. It stays for the life of the process."""

    def address(name: str) -> int:
        if name not in _addresses:
            unit = _llvm().JITLibraryBuilder().add_object_img(library[name].data).add_current_process()
            for needed in library[name].needs:
                unit.import_symbol(needed, address(needed))
            linked = unit.export_symbol(name).link(_linker(), name)
            # Never freed, since a thread may still be in the code when Python exits.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((linked, _linker())))
            _known[name], _addresses[name] = library[name], linked[name]
        return _addresses[name]

    with _lock:
        return {name: address(name) for name in library}


def function(routine: Routine) -> Any:
    """To call from Python, which releases the GIL meanwhile. A pointer is an address."""
    kind = ctypes.CFUNCTYPE(_C_TYPES[routine.result], *(_C_TYPES[each] for each in routine.parameters))
    return kind(load(compile([routine]))[routine.name])

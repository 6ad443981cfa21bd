"""Compiles routines to object code, and loads object code into this process."""

import ctypes
import threading
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import llvmlite.binding as llvm

from tapwise_lowering.codegen.builder import Module, Routine
from tapwise_lowering.codegen.isa import InstructionSet
from tapwise_lowering.codegen.values import Float, Int, Pointer

_C_TYPES: dict[Any, Any] = {Int: ctypes.c_int64, Float: ctypes.c_float, Pointer: ctypes.c_void_p, None: None}


class ObjectFile(NamedTuple):
    data: bytes
    needs: tuple[str, ...]
    """The names of the routines that it calls."""


Library: TypeAlias = Mapping[str, ObjectFile]
"""By name, with all that they need."""

_lock = threading.RLock()
_known: dict[str, ObjectFile] = {}
_addresses: dict[str, int] = {}


@cache
def _target(isa: InstructionSet) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = "-prefer-256-bit" if isa.architecture == "x86_64" else ""
    target = llvm.Target.from_triple(f"{isa.architecture}-unknown-linux-gnu")
    return target.create_target_machine(isa.cpu, features, opt=2, reloc="pic", codemodel="small")


def _object_file(module: Module) -> ObjectFile:
    target, context = _target(module.isa), llvm.create_context()  # its constants go when it does
    with llvm.parse_assembly(str(module.llvm), context) as parsed:
        parsed.triple, parsed.data_layout = target.triple, str(target.target_data)
        # The generators have vectorised and unrolled already.
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
        with llvm.create_pass_builder(target, tuning) as passes:
            passes.getModulePassManager().run(parsed, passes)
        return ObjectFile(target.emit_object(parsed), tuple(module.needs))


def compile(routines: Iterable[Routine]) -> Library:
    """For any instruction set. What this process has compiled or loaded before is not made again."""
    library: dict[str, ObjectFile] = {}

    def make(routine: Routine) -> None:
        if routine.name not in _known:
            module = Module(routine)
            for needed in module.needs.values():
                make(needed)
            _known[routine.name] = _object_file(module)

    def collect(name: str) -> None:
        if name not in library:
            library[name] = _known[name]
            for needed in library[name].needs:
                collect(needed)

    with _lock:
        for routine in routines:
            make(routine)
            collect(routine.name)
    return library


@cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


def load(library: Library) -> dict[str, int]:
    """The address of each routine. It stays for the life of the process."""

    def address(name: str) -> int:
        if name not in _addresses:
            unit = llvm.JITLibraryBuilder().add_object_img(library[name].data).add_current_process()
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

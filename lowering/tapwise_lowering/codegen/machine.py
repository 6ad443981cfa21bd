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
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple().create_target_machine()
    # This memory manager keeps an object's sections together, as its 32-bit offsets need.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target, use_lmm=True)
    # Never freed, since a thread may still be in its code when Python exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


def load(library: Library) -> dict[str, int]:
    """The address of each routine. It stays for the life of the process."""
    with _lock:
        if new := [name for name in library if name not in _addresses]:
            _known.update(library)
            for name in new:
                _engine().add_object_file(llvm.ObjectFileRef.from_data(library[name].data))
            _engine().finalize_object()
            _addresses.update({name: _engine().get_function_address(name) for name in new})
        return {name: _addresses[name] for name in library}


def function(routine: Routine) -> Any:
    """To call from Python, which releases the GIL meanwhile. A pointer is an address."""
    kind = ctypes.CFUNCTYPE(_C_TYPES[routine.result], *(_C_TYPES[each] for each in routine.parameters))
    return kind(load(compile([routine]))[routine.name])

"""Compiles routines to object code, and loads object code into this process."""

import ctypes
import importlib
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple, TypeAlias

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

_lock = threading.Lock()
_known: dict[str, ObjectFile] = {}
_addresses: dict[str, int] = {}


def _llvm() -> Any:
    """It takes 50 MiB, which a process that uses only an accelerator is spared."""
    return importlib.import_module("llvmlite.binding")


@cache
def _target(isa: InstructionSet, is_hot: bool) -> Any:
    llvm = _llvm()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = "-prefer-256-bit" if isa.architecture == "x86_64" else ""
    target = llvm.Target.from_triple(f"{isa.architecture}-unknown-linux-gnu")
    return target.create_target_machine(isa.cpu, features, int(is_hot), reloc="pic", codemodel="small")


def _object_code(text: str, isa: InstructionSet, is_hot: bool) -> bytes:
    llvm, target = _llvm(), _target(isa, is_hot)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(target.target_data)
        # The generators have vectorised and unrolled already. LLVM's whole pipeline would double the time.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        if is_hot:
            passes.add_instruction_combine_pass()
            passes.add_loop_rotate_pass()
        passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
        return bytes(target.emit_object(module))


def compile(routines: Iterable[Routine]) -> Library:
    """For any instruction set. What this process has compiled or loaded before is not made again."""
    begun: dict[str, tuple[Future[bytes], tuple[str, ...]]] = {}

    def begin(routine: Routine) -> None:
        if routine.name not in _known and routine.name not in begun:
            module = Module(routine)
            code = compiler.submit(_object_code, str(module.llvm), routine.isa, routine.is_hot)
            begun[routine.name] = code, tuple(module.needs)
            for needed in module.needs.values():
                begin(needed)

    routines = list(routines)
    with ThreadPoolExecutor(1) as compiler:  # LLVM compiles one while Python writes the next
        for routine in routines:
            begin(routine)
    _known.update({name: ObjectFile(code.result(), needs) for name, (code, needs) in begun.items()})
    return known(routine.name for routine in routines)


def known(names: Iterable[str]) -> Library:
    """Of routines that this process has compiled or loaded."""
    library: dict[str, ObjectFile] = {}
    left = sorted(names)
    while left:
        if (name := left.pop()) not in library:
            library[name] = _known[name]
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

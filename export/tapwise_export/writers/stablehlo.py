"""The StableHLO files: one portable artifact for each platform and direction."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax

from tapwise_export.compiler.local import run_once
from tapwise_export.compiler.program import Program
from tapwise_export.errors import summary
from tapwise_export.format.manifest import GRAD, StableHloFile
from tapwise_export.format.storage import Arrays
from tapwise_export.hardware.targets import PLATFORMS
from tapwise_export.writers.symbolic_sizes import symbolic_sizes
from tapwise_lowering import boundary
from tapwise_lowering.compat import is_not_differentiable, read_module, without_paths, without_repeats
from tapwise_lowering.ir.signature import shape_at
from tapwise_lowering.ir.sizes import is_symbolic

DIRECTIONS = ("forward", "backward")
NO_GRADIENT = "no float output depends on a float input or a parameter"
OPEN_LOOP = "the model has a loop whose number of turns depends on the data, and that cannot be run backwards"


@dataclass(frozen=True)
class Modules:
    """One program, lowered for every platform."""

    program: Program
    sizes: Mapping[str, Any]
    exported: Mapping[str, jax.export.Exported]
    concrete_because: str = ""

    def run_on_cpu(self, values: Arrays) -> Arrays:
        """Run the very bytes that `write` stores."""
        results = run_once(self.exported["cpu"].call, *(values[spec.name] for spec in self.program.arguments))
        return dict(zip(self.program.results, results, strict=True))

    def write(self, folder: Path) -> list[StableHloFile]:
        direction, prefix = self.program.direction, GRAD if self.program.gradients else ""
        shapes = {
            spec.name: [size if isinstance(size, int) else str(size) for size in shape_at(spec, self.sizes)]
            for spec in self.program.graph.inputs
        }
        arguments = [spec.name for spec in self.program.arguments]
        results = [prefix + name for name in self.program.results]
        (folder / "stablehlo").mkdir(exist_ok=True)
        files = []
        for platform, exported in self.exported.items():
            path = f"stablehlo/{platform}-{direction}.mlirbc"
            (folder / path).write_bytes(exported.mlir_module_serialized)
            files.append(
                StableHloFile(path, platform, direction, arguments, results, shapes, self.concrete_because)
            )
        return files


def lower(program: Program, sizes: Mapping[str, Any], platform: str, function: Any = None) -> Any:
    # One platform a module: with several, it gains an argument that only JAX knows how to fill.
    export = jax.export.export(function or program.jit(), platforms=[platform])
    with without_paths():
        exported = boundary.call(export, *program.signature.arguments(program.graph, sizes))
    if not any(map(is_symbolic, sizes.values())):
        return exported
    return replace(exported, mlir_module_serialized=without_repeats(exported.mlir_module_serialized))


def lower_all(program: Program, sample: Mapping[str, int], concrete_because: str = "") -> Modules:
    """Symbolic where that is exact, and otherwise at the sample's sizes, with the reason."""

    def at(sizes: Mapping[str, Any], reason: str = "") -> Modules:
        function = program.jit()  # shared, so that it is traced once
        return Modules(program, sizes, {p: lower(program, sizes, p, function) for p in PLATFORMS}, reason)

    if concrete_because or not program.graph.axes:
        return at(sample, concrete_because)
    try:
        return at(symbolic_sizes(program.graph, sample))
    except Exception as error:  # JAX reports a size that it cannot prove with errors of many types
        return at(sample, summary(error, lines=1))


def lower_backward(program: Program, sample: Mapping[str, int], concrete_because: str = "") -> Modules | str:
    """The modules, or why the model has none. What kept the forward pass concrete is not tried again."""
    if not (program.gradients and program.gradients.of and program.gradients.wrt):
        return NO_GRADIENT
    try:
        return lower_all(program, sample, concrete_because)
    except ValueError as error:
        if not is_not_differentiable(error):
            raise
        return OPEN_LOOP


def to_text(artifact: bytes) -> str:
    with read_module(artifact) as module:
        return str(module.get_asm(enable_debug_info=False))

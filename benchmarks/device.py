"""Runs cross-compiled and native executables on the attached device: `python -m benchmarks.device cuda`.

It needs torch and JAX, but no web stack. It exports the demo model unless it is given a bundle.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import jax
import numpy as np

from tapwise_export.bundle import Bundle
from tapwise_export.compiling import checks, devices, executable, hardware
from tapwise_export.compiling.builder import Builder
from tapwise_export.compiling.devices import Device
from tapwise_export.compiling.keys import executable_key
from tapwise_export.compiling.ownership import owned
from tapwise_export.compiling.report import Report
from tapwise_export.compiling.shelf import FolderShelf
from tapwise_export.compiling.targets import NAMES, Target
from tapwise_export.program import Gradients, Program
from tapwise_lowering.dtypes import full_width
from tapwise_lowering.signature import shape_at


def prepare(folder: Path, bundle: Path, target: Target) -> None:
    """Export and cross-compile, in a process that sees no device."""
    if not bundle.exists():
        import torch

        from tapwise import export
        from tapwise.demo.model import UNet

        export(UNet().eval(), (torch.randn(2, 3, 64, 64),), bundle, formats=["stablehlo"])
    if target.name not in NAMES:
        print(f"Cross-compiling is left out: {target.name} is not among the named targets.")
        return
    opened = Bundle(bundle)
    Builder(opened, devices.without_hardware(target), FolderShelf(folder)).build_all(
        [opened.sample_sizes], True, lambda *_: None
    )


def measure(bundle: Bundle, program: Program, payload: bytes, report: Report, device: Device) -> None:
    loaded, sizes = executable.load(payload, report, device), bundle.sample_sizes
    verdict = checks.check(bundle, program, sizes, loaded)
    with full_width():
        ones = [np.ones(shape_at(spec, sizes), spec.dtype) for spec in program.arguments]
        arguments = jax.device_put(ones, device.handle)
    run, given = loaded.bound(arguments[: loaded.weights], {}), arguments[loaded.weights :]
    seconds = min(timeit.repeat(lambda: run(*given), number=1, repeat=30))
    made = "cross-compiled" if report.cross_compiled else "native"
    print(f"{device.handle.device_kind}, {report.direction}, {made}: {seconds * 1e3:.3f} ms, {verdict}")


def compare(folder: Path, bundle: Bundle, device: Device) -> None:
    shelf, graph, weights = FolderShelf(folder), bundle.graph, bundle.manifest.weights
    for gradients in (None, Gradients.everything(graph, weights)):
        program = Program(graph, weights, gradients)
        if device.target.name in NAMES:
            stored = shelf.find(executable_key(program, bundle.sample_sizes, device.target))
            assert stored is not None
            measure(bundle, program, shelf.read(stored), stored, device)
        measure(bundle, program, *executable.compile_program(program, bundle.sample_sizes, device), device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", choices=["cpu", "cuda", "tpu"])
    parser.add_argument("--bundle", type=Path)
    parser.add_argument("--prepare", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.prepare:
        prepare(Path(options.prepare[0]), options.bundle, Target(options.prepare[1]))
        return
    accelerator = None if options.platform == "cpu" else hardware.require_attached(options.platform)
    with tempfile.TemporaryDirectory() as folder:
        bundle = options.bundle or Path(folder) / "unet"
        target = accelerator.target.name if accelerator else "cpu"
        command = [sys.executable, "-m", "benchmarks.device", "cpu", "--bundle", str(bundle)]
        environment = {**os.environ, "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run([*command, "--prepare", folder, target], env=environment, check=True)
        if accelerator is None:
            compare(Path(folder), Bundle(bundle), devices.CPU)
            return
        with owned(accelerator, "the device benchmark"):
            compare(Path(folder), Bundle(bundle), devices.open_accelerator(accelerator))


if __name__ == "__main__":
    main()

"""Runs every stage on one kind of device, and writes one JSON report. This process opens no device."""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.device_check import models, ops, timings
from benchmarks.device_check.report import Figures, Report
from benchmarks.device_check.service import Service
from benchmarks.processes import LOG, in_new_process, new_process
from tapwise_export.hardware import gpus, machine
from tapwise_export.hardware.targets import PLATFORMS
from tapwise_lowering.codegen.cores import core_count
from tapwise_lowering.errors import TapwiseError

_ROW_BYTES = 6 << 30
"""What one row of the models' timings takes, of the host's memory and of a card's."""


def _about(platform: str, devices: int) -> Figures:
    card = machine.cpu_id()
    if platform != "cpu":
        target = machine.require_attached(platform).target
        card = gpus.GPUS[target.model].name if target.model in gpus.GPUS else target.name
    versions = {name: machine.version_of(name) for name in ("tapwise", "jax", "torch")}
    return {"device": platform, "card": card, "devices": devices, "cores": core_count(), "versions": versions}


def _row_count(platform: str) -> int:
    """As many as can be compiled side by side, which keeps the check short on any machine."""
    memories = [psutil.virtual_memory().total, *(card.memory for card in machine.all_attached(platform))]
    return max(1, min(core_count() * 3 // 4, min(memories) // _ROW_BYTES))


def check(platform: str, devices: int, short: bool, folder: Path, report: Report, held: ExitStack) -> None:
    # With cores to spare, work that needs no server starts at once. A TPU admits one process at a time.
    overlaps = core_count() >= 8 and platform != "tpu"

    def spawn() -> ProcessPoolExecutor:
        return held.enter_context(new_process())

    def apart(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        if overlaps:
            return spawn().submit(function, *arguments).result
        return partial(in_new_process, function, *arguments)

    names = list(models.MODELS)[: 1 if short else None]
    exports = {name: apart(models.export, name, folder) for name in names}
    kernels = {
        f"{rank}-d family": apart(ops.whole_family, platform, rank, 12 if short else 1)
        for rank in ((2,) if short else (1, 2, 3))
    }
    kernels["reported cases"] = apart(ops.reported_cases, platform, folder)
    timer = None if short else timings.Timings(platform, folder / "timings", _row_count(platform), spawn)
    if timer and overlaps:
        timer.start()

    report.stage("export", lambda: {name: done() for name, done in exports.items()})
    service = Service(platform, devices, folder, names)
    held.callback(service.stop)
    stages = [service.serve, service.backward, service.train, service.restart]
    for stage in stages if short else [*stages, service.share, service.half_precision, service.command]:
        report.stage(stage.__name__.replace("_", " "), stage)
    service.stop()
    for name, done in kernels.items():
        report.stage(name, done)
    if timer:
        report.stage("kernel timings", timer.kernels)
        report.stage("model timings", timer.models)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=PLATFORMS)
    parser.add_argument("--short", action="store_true", help="one model, a few resizes, and no timings")
    parser.add_argument("--report", type=Path, default=Path("device-check.json"))
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("TAPWISE_") and name != "TAPWISE_LOCK_DIR"]:
        del os.environ[name]  # they may name a real database or server
    devices = 2 if options.device == "cpu" else min(2, len(machine.all_attached(options.device)))
    try:
        about = _about(options.device, devices)
    except TapwiseError as error:
        sys.exit(f"error: {error}")
    print(f"Checking {about['card']}, {devices} of them. The report is {options.report}.", flush=True)
    report = Report(options.report, about)
    with tempfile.TemporaryDirectory(prefix="tapwise-check-") as folder, ExitStack() as held:
        check(options.device, devices, options.short, Path(folder), report, held)
        if not report.passed and (log := Path(folder) / LOG).exists():
            print(f"The server's log is {shutil.copy(log, options.report.with_suffix('.log'))}.")
    sys.exit(not report.passed)


if __name__ == "__main__":
    main()

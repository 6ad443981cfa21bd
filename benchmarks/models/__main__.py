"""Whole models beside ONNX Runtime and PyTorch: `python -m benchmarks.models`.

Each contender has a process of its own, with all cores and the same allocator settings, and they take
turns. Memory is what the running model adds to that process, compiling apart.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.models import files, seat, tables
from benchmarks.models.contenders import (
    COMPILED,
    CONTENDERS,
    EAGER,
    ONNX_RUNTIME,
    OPENVINO,
    TAPWISE,
    Task,
    compile_forward,
)
from benchmarks.models.tables import MODELS, Figures, Row
from benchmarks.processes import in_new_process, new_process

TOLERANCES = {"inference": 1e-4, "training": 2e-2}
"""Of the outputs, and of the losses before and after a step. Adam's first step magnifies rounding."""
_PAUSE_SECONDS = 0.15
"""So that one contender's threads are asleep when the next starts."""


def _row(mode: str, task: Task, processes: dict[str, ProcessPoolExecutor], rounds: int) -> Row:
    elsewhere = {TAPWISE: in_new_process(compile_forward, task)} if mode == "inference" else {}
    started, empty = {}, {}
    for name, process in processes.items():
        try:
            empty[name] = process.submit(seat.empty, name).result()
            started[name] = process.submit(seat.start, CONTENDERS[mode][name], task).result()
        except ModuleNotFoundError as missing:
            if name == TAPWISE:
                raise
            print(f"{name} is left out: {missing}", file=sys.stderr)
    times: dict[str, list[float]] = {name: [] for name in started}
    for _ in range(rounds):
        for name in started:
            time.sleep(_PAUSE_SECONDS)
            times[name] += processes[name].submit(seat.timed, 0.3).result()
    expected = np.array([task.data("expected")] * 2 if mode == "inference" else started[EAGER][0])
    figures = {}
    for name, (results, compile_seconds) in started.items():
        error = float(np.abs(np.array(results) - expected).max() / max(1, np.abs(expected).max()))
        if not error <= TOLERANCES[mode]:
            raise SystemExit(f"{name} is {error:.1e} from eager PyTorch in {mode} of {task.model}")
        peak = processes[name].submit(seat.peak).result() - empty[name]
        figures[name] = Figures(
            statistics.median(times[name]), elsewhere.get(name, compile_seconds), peak, error
        )
    return Row(mode, task.model, task.batch, figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=MODELS)
    parser.add_argument("--mode", action="append", choices=list(CONTENDERS))
    parser.add_argument(
        "--without", action="append", default=[], choices=[ONNX_RUNTIME, OPENVINO, COMPILED, EAGER]
    )
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="Keep the bundles here, and use those that it has.")
    parser.add_argument("--batch", type=int, action="append", help="Only these of a model's batch sizes.")
    options, rows = parser.parse_args(), []
    if EAGER in options.without and options.mode != ["inference"]:
        parser.error(f"{EAGER} is the reference for training")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = scratch  # so that every compile is cold
        for model in options.model or MODELS:
            folder = (options.folder or Path(scratch)) / model
            try:
                batches = in_new_process(files.write, model, folder)
            except ModuleNotFoundError as missing:
                print(f"{model} is left out: {missing}", file=sys.stderr)
                continue
            chosen = [batch for batch in batches if batch in (options.batch or batches)]
            for mode, batch in itertools.product(options.mode or CONTENDERS, chosen):
                if (model, mode, batch) == ("DeepLabV3", "training", 1):
                    continue  # its pooled branch has a batch norm, which no contender can train on one row
                with ExitStack() as stack:
                    names = [name for name in CONTENDERS[mode] if name not in options.without]
                    processes = {name: stack.enter_context(new_process()) for name in names}
                    rows.append(
                        _row(mode, Task(model, batch, folder, options.device), processes, options.rounds)
                    )
                print(list(tables.lines(rows[-1:]))[2], file=sys.stderr, flush=True)
    for mode in dict.fromkeys(row.mode for row in rows):
        print("\n".join(tables.lines([row for row in rows if row.mode == mode])))


if __name__ == "__main__":
    main()

"""A job's events on standard error: a bar on a terminal, and otherwise a line now and then."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from tapwise.cli.stages import LINE_SECONDS
from tapwise.cli.tables import size


@contextmanager
def shown(job: str) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = (BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
    told, spoke = None, -float("inf")

    def show(event: Mapping[str, Any]) -> None:
        nonlocal told, spoke
        progress = event["progress"]
        status = _training(progress) if "loss" in progress else progress.get("stage", event["state"])
        bar.update(task, completed=progress["step"], total=progress["total"], description=status)
        if (news := event.get("waiting") or event.get("note")) not in (None, told):
            console.print(f"Job {job}: {(told := news)}")
        step = f"Step {progress['step']}/{progress['total']}"
        if event["state"] == "running" and "validation" in progress:
            console.print(f"{step}: validation {_figures(progress['validation'])}")
        is_predicting = progress.get("stage") in ("predicting", "evaluating")
        is_due = not console.is_terminal and time.monotonic() - spoke > LINE_SECONDS
        if is_due and ("loss" in progress or is_predicting):
            spoke = time.monotonic()
            console.print(
                f"Files: {progress['step']}/{progress['total']}" if is_predicting else f"{step}: {status}"
            )

    with Progress(*columns, console=console, disable=not console.is_terminal, transient=True) as bar:
        task = bar.add_task(f"Job {job}", total=None)
        yield show


def outcome(result: Mapping[str, Any]) -> str:
    """Of a training job."""
    if "fits" in result:
        needs = f", with {size(peak)}" if (peak := result["peak_memory_bytes"]) else ""
        has = f" of its {size(memory)}" if (memory := result["device_memory_bytes"]) and needs else ""
        return f"A step of {result['rows']} rows fits {result['target']}{needs}{has}. It was not run."
    version = f"{result['model']}@{result['version']}"
    measured = f"; validation {_figures(result['validation'])}" if result["validation"] else ""
    lines = [f"Stopped early, after step {result['last_step']}."] if result.get("stopped_early") else []
    lines.append(
        f"Published {version}, from step {result['step']}: loss {result['loss']:.4g}{measured}. "
        f"It is {result['check']['state']}: {result['check']['reason']}."
    )
    if fresh := result.get("new_weights"):
        lines.append(f"Weights that were made afresh: {', '.join(fresh)}.")
    if before := result.get("parent_validation"):
        lines.append(f"Its parent {result['model']}@{result['parent']} had validation {_figures(before)}.")
    if result.get("candidate"):
        lines.append(f"It is a candidate. `tapwise models promote {version}` makes the bare name mean it.")
    return "\n".join(lines)


def _training(progress: Mapping[str, Any]) -> str:
    left = timedelta(seconds=round(progress["seconds_left"]))
    speed = f"{progress['samples_per_second']:,.1f} rows/s"
    return f"loss {progress['loss']:.4g}, lr {progress['lr']:.3g}, {speed}, {left} left"


def _figures(measured: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in measured.items())

"""Exports real models, each in a new process, and prints the tables of docs/models.md.

python -m benchmarks.export [MODEL ...]
python -m benchmarks.export --against-onnx [MODEL ...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import tapwise
from benchmarks.processes import peak_memory

_FORMS = ("xla", "onnx", "stablehlo/cpu-forward", "stablehlo/cpu-backward")


def _case(name: str) -> Any:
    import_module("torch").manual_seed(0)
    return import_module("tests.support.real_models").MODELS[name]()


def _peak_mb() -> float:
    return peak_memory("self") / 2**20


def _row(name: str, folder: Path) -> dict[str, Any]:
    """In CPU seconds, which other load on the machine changes less than it does the clock's."""
    model, kwargs, dynamic, _ = case = _case(name)
    bundle = tapwise.export(model, (), folder / "bundle", kwargs=kwargs, dynamic=dynamic)
    import_module("jax").clear_caches()
    calls = []
    for _ in range(2):
        started = time.process_time()
        bundle.run(bundle.sample_inputs)
        calls.append(time.process_time() - started)
    import_module("tests.support.real_models").assert_exported(case, bundle)
    statuses = bundle.manifest.formats
    return {
        "compile": calls[0] - calls[1],
        "errors": [max(check.error for check in statuses[form].checks) for form in _FORMS],
        "float64": "float64" in statuses[_FORMS[-1]].reason,
    }


def _save(name: str, folder: Path) -> None:
    """So that PyTorch's exporter can be measured in a process that has imported nothing of Tapwise's."""
    case = _case(name)
    for part in case.model.modules():
        # transformers' hooks cannot be pickled, and it installs them again at the first call.
        if vars(part).pop("_output_capturing_hooks_installed", False):
            for inner in part.modules():
                inner._forward_hooks.clear()
    import_module("torch").save(tuple(case), folder / "case.pt")


def _saved(folder: Path) -> Any:
    torch = import_module("torch")
    case = torch.load(folder / "case.pt", weights_only=False)
    for part in case[0].modules():
        # transformers notes which outputs a class has only when one is constructed.
        if hasattr(part, "can_record_outputs"):
            with torch.device("meta"):
                type(part)(part.config)
    return case


def _with_tapwise(_: str, folder: Path, quick: bool = False) -> dict[str, Any]:
    model, kwargs, dynamic, _ = _saved(folder)
    path, started = folder / ("quick" if quick else "bundle"), time.perf_counter()
    tapwise.export(model, (), path, kwargs=kwargs, dynamic=dynamic, quick=quick)
    return {"seconds": time.perf_counter() - started, "peak MB": _peak_mb()}


def _with_torch_alone(_: str, folder: Path) -> dict[str, Any]:
    torch, (model, given, dynamic, _) = import_module("torch"), _saved(folder)
    kwargs = {name: torch.as_tensor(x) if hasattr(x, "shape") else x for name, x in given.items()}
    shapes = {name: dict.fromkeys(dynamic.get(name, ()), torch.export.Dim.DYNAMIC) or None for name in kwargs}
    started = time.perf_counter()
    torch.onnx.export(
        model.eval(), (), folder / "model.onnx", kwargs=kwargs, dynamic_shapes=shapes, verbose=False
    )
    return {"seconds": time.perf_counter() - started, "peak MB": _peak_mb()}


_JOBS: dict[str, Callable[[str, Path], Any]] = {
    "row": _row,
    "save": _save,
    "tapwise": _with_tapwise,
    "quick": partial(_with_tapwise, quick=True),
    "torch": _with_torch_alone,
}


def _in_new_processes(name: str, *jobs: str) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        commands = ([sys.executable, "-m", __spec__.name, "--child", job, name, folder] for job in jobs)
        return [json.loads(subprocess.check_output(c, text=True).splitlines()[-1]) for c in commands]


def _print_table(names: list[str]) -> None:
    print("| Model | XLA | ONNX | StableHLO | Gradient | Compile |\n|---|---|---|---|---|---|")
    for name in names:
        (row,) = _in_new_processes(name, "row")
        errors = " | ".join(f"{error:.0e}" for error in row["errors"]) + " (float64)" * row["float64"]
        print(f"| `{name}` | {errors} | {row['compile']:.1f} s |", flush=True)


def _print_comparison(names: list[str]) -> None:
    print(
        "| Model | `torch.onnx.export` | Tapwise | With `--quick` | Its memory | Tapwise's | With `--quick` |"
    )
    print("|---" * 7 + "|")
    for name in names:
        _, theirs, *ours = _in_new_processes(name, "save", "torch", "tapwise", "quick")
        cells = []
        for key, form in (("seconds", "{:.1f} s"), ("peak MB", "{:,.0f} MB")):
            cells.append(form.format(theirs[key]))
            cells += (f"{form.format(run[key])} ({run[key] / theirs[key]:.1f}×)" for run in ours)
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument(
        "--against-onnx", action="store_true", help="time and memory beside torch.onnx.export's"
    )
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        job, name, folder = options.child
        print(json.dumps(_JOBS[job](name, Path(folder))))
        return
    known = list(import_module("tests.support.real_models").MODELS)
    if unknown := {*options.models} - {*known}:
        parser.error(f"no model is named {min(unknown)}; choose from {', '.join(known)}")
    (_print_comparison if options.against_onnx else _print_table)(options.models or known)


if __name__ == "__main__":
    main()

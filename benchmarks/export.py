"""Exports real models, each in a new process, and prints the table of docs/models.md.

python -m benchmarks.export [MODEL ...]
python -m benchmarks.export --against-onnx resnet50
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import tapwise
from tapwise.cli.stages import Stages

_FORMS = ("xla", "onnx", "stablehlo/cpu-forward", "stablehlo/cpu-backward")


def _models() -> Any:
    return import_module("tests.real_models").MODELS


def _with_tapwise(case: Any, folder: Path) -> dict[str, Any]:
    stages = Stages("Starting")
    bundle = tapwise.export(
        case.model, (), folder / "bundle", kwargs=case.kwargs, dynamic=case.dynamic, progress=stages
    )
    stages.stop()
    figures = {"seconds": sum(stages.seconds.values()), "stages": stages.seconds, "peak_mb": _peak_mb()}
    import_module("jax").clear_caches()
    inputs = {spec.name: case.kwargs[spec.name] for spec in bundle.graph.inputs}
    calls = []
    for _ in range(2):
        started = time.perf_counter()
        bundle.run(inputs)
        calls.append(time.perf_counter() - started)
    statuses = {form: bundle.manifest.formats[form] for form in (*_FORMS, "training")}
    return {
        **figures,
        "compile": calls[0] - calls[1],
        "errors": [max(check.error for check in statuses[form].checks) for form in _FORMS],
        "notes": {
            form: f"{status.state}: {status.reason}" for form, status in statuses.items() if status.reason
        },
    }


def _with_torch_alone(case: Any, folder: Path) -> dict[str, Any]:
    torch = import_module("torch")
    kwargs = {name: torch.as_tensor(x) if hasattr(x, "shape") else x for name, x in case.kwargs.items()}
    shapes = {
        name: dict.fromkeys(case.dynamic.get(name, ()), torch.export.Dim.DYNAMIC) or None for name in kwargs
    }
    started = time.perf_counter()
    torch.onnx.export(
        case.model.eval(), (), folder / "model.onnx", kwargs=kwargs, dynamic_shapes=shapes, verbose=False
    )
    return {"seconds": time.perf_counter() - started, "peak_mb": _peak_mb()}


def _peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


_EXPORTERS = {"tapwise": _with_tapwise, "torch": _with_torch_alone}


def _measured(exporter: str, name: str) -> Any:
    output = subprocess.check_output(
        [sys.executable, "-m", __spec__.name, "--child", exporter, name], text=True
    )
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--against-onnx", action="store_true", help="also time torch.onnx.export alone")
    parser.add_argument("--child", choices=_EXPORTERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        import_module("torch").manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(_EXPORTERS[options.child](_models()[options.models[0]](), Path(folder))))
        return
    print("| Model | XLA | ONNX | StableHLO | Gradient | Export | Compile |\n|---|---|---|---|---|---|---|")
    for name in options.models or _models():
        ours = _measured("tapwise", name)
        errors = " | ".join(f"{error:.0e}" for error in ours["errors"])
        print(f"| {name} | {errors} | {ours['seconds']:.0f} s | {ours['compile']:.1f} s |", flush=True)
        notes = [f"{form} is {note}" for form, note in ours["notes"].items()]
        if options.against_onnx:
            theirs = _measured("torch", name)
            notes += [f"{seconds:.1f} s: {stage}" for stage, seconds in ours["stages"].items()]
            notes += [
                f"{key}: {ours[key]:.1f} against {theirs[key]:.1f}, or {ours[key] / theirs[key]:.2f}×"
                for key in ("seconds", "peak_mb")
            ]
        print("".join(f"  {note}\n" for note in notes), end="", file=sys.stderr)


if __name__ == "__main__":
    main()

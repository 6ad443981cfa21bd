"""Each contender, made ready in a process of its own. Those that need no torch never import it."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

RATE = 1e-4
"""Of AdamW, on the mean squared error from random targets."""


class Task(NamedTuple):
    model: str
    batch: int
    folder: Path
    """It holds the model's bundle, ONNX file and data."""
    device: str

    def data(self, name: str) -> Any:
        return np.array(np.load(self.folder / f"{name}.npy", mmap_mode="r")[: self.batch])


class Ready(NamedTuple):
    call: Callable[[], Any]
    """Returns once it is done, with the output on the host, or the step's loss."""
    compile_seconds: float | None = None
    """If that was spent elsewhere. Otherwise it is the time of the first call."""


def _xla_device(task: Task) -> Any:
    from tapwise_export.compiling import devices, hardware

    return (
        devices.CPU
        if task.device == "cpu"
        else devices.open_accelerator(hardware.require_attached(task.device))
    )


def compile_forward(task: Task) -> None:
    """As a worker does."""
    from tapwise_export.bundle import Bundle
    from tapwise_export.compiling.builder import Builder
    from tapwise_export.compiling.shelf import FolderShelf
    from tapwise_export.program import Program

    device, bundle = _xla_device(task), Bundle(task.folder / "bundle")
    program = Program(bundle.graph, bundle.manifest.weights)
    Builder(bundle, device, FolderShelf(task.folder / "compiled")).build(program, {"batch": task.batch})


def tapwise_inference(task: Task) -> Ready:
    """As a server does: it loads what `compile_forward` made."""
    import jax

    from tapwise_export.bundle import Bundle
    from tapwise_export.compiling import executable, keys
    from tapwise_export.compiling.shelf import FolderShelf
    from tapwise_export.program import Program

    device, bundle = _xla_device(task), Bundle(task.folder / "bundle")
    shelf = FolderShelf(task.folder / "compiled")
    program, x = Program(bundle.graph, bundle.manifest.weights), task.data("x")
    report = shelf.find(keys.executable_key(program, {"batch": task.batch}, device.target))
    assert report is not None
    weights = jax.device_put([bundle.weights[name] for name in program.weight_names], device.handle)
    run = executable.load(shelf.read(report), report, device).bound(weights, {})
    return Ready(lambda: run(x)[0], report.compile_seconds)


def tapwise_training(task: Task) -> Ready:
    """A job's step. It also computes the gradient's norm, which the others do not."""
    from benchmarks.steps import loaded
    from tapwise_export.bundle import Bundle

    device, bundle = _xla_device(task), Bundle(task.folder / "bundle")
    columns = {"x": task.data("x"), "y": task.data("target")}
    np.savez(path := task.folder / "rows.npz", **columns)
    fields = {"steps": 1, "loss": "mse", "optimizer": "adamw", "batch_size": task.batch}
    learner, likes = loaded(bundle, path, fields, device)
    batch = dict(zip(likes, columns.values(), strict=True))
    return Ready(lambda: np.asarray(learner.advance(batch, RATE, 1, 0, 0, True))[0])


def onnx_runtime(task: Task) -> Ready:
    import tapwise_export  # noqa: F401  turns its telemetry off

    import onnxruntime  # isort: skip

    provider = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}[task.device]
    if provider not in onnxruntime.get_available_providers():
        raise ModuleNotFoundError(f"ONNX Runtime has no {provider}")
    started, x = time.perf_counter(), task.data("x")
    session = onnxruntime.InferenceSession(task.folder / "model.onnx", providers=[provider])
    return Ready(lambda: session.run(None, {"x": x})[0], time.perf_counter() - started)


def _in_torch(task: Task, training: bool, channels_last: bool, compiled: bool = False) -> Ready:
    import torch

    from benchmarks.models.suite import build

    torch.backends.cudnn.allow_tf32 = False  # full precision, as Tapwise's
    x, target = (torch.tensor(task.data(name)) for name in ("x", "target"))
    last = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    layout = last if channels_last else torch.contiguous_format
    model: Any = build(task.model)
    model = model.to(task.device, memory_format=layout).train(training)
    optimizer, x = torch.optim.AdamW(model.parameters(), RATE), x.contiguous(memory_format=layout)
    if compiled:
        torch.compiler.reset()
        model = torch.compile(model, dynamic=False, options={"freezing": not training})

    def step() -> float:
        optimizer.zero_grad()
        loss: Any = torch.nn.functional.mse_loss(model(x.to(task.device)), target.to(task.device))
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return Ready(step if training else torch.no_grad()(lambda: model(x.to(task.device)).cpu().numpy()))


def eager(task: Task, training: bool) -> Ready:
    """In the layout that a few calls show to be the better."""

    def seconds(channels_last: bool) -> float:
        call, times = _in_torch(task, training, channels_last).call, []
        for _ in range(3):
            started = time.perf_counter()
            call()
            times.append(time.perf_counter() - started)
        return min(times)

    return _in_torch(task, training, min(False, True, key=seconds))._replace(compile_seconds=0.0)


TAPWISE, ONNX_RUNTIME, EAGER, COMPILED = "Tapwise", "ONNX Runtime", "Eager PyTorch", "torch.compile"
CONTENDERS: dict[str, dict[str, Callable[[Task], Ready]]] = {
    "inference": {
        TAPWISE: tapwise_inference,
        ONNX_RUNTIME: onnx_runtime,
        EAGER: partial(eager, training=False),
        COMPILED: partial(_in_torch, training=False, channels_last=True, compiled=True),
    },
    "training": {
        TAPWISE: tapwise_training,
        EAGER: partial(eager, training=True),
        COMPILED: partial(_in_torch, training=True, channels_last=True, compiled=True),
    },
}

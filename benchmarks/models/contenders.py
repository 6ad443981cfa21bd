"""Each contender, made ready in a process of its own. Those that need no torch never import it."""

import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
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
    precision: str = "full"

    def data(self, name: str) -> Any:
        return np.array(np.load(self.folder / f"{name}.npy", mmap_mode="r")[: self.batch])


class Ready(NamedTuple):
    call: Callable[[], Any]
    """Returns once it is done, with the output on the host, or the step's loss."""
    compile_seconds: float | None = None
    """If that was spent elsewhere. Otherwise it is the time of the first call."""


def _xla_device(task: Task) -> Any:
    from tapwise_export.hardware import devices

    return devices.named(task.device)


def _bundle(task: Task) -> Any:
    import tapwise

    cache = task.folder / "compiled"
    return tapwise.load(task.folder / "bundle", device=task.device, precision=task.precision, cache=cache)


def compile_forward(task: Task) -> float:
    """As a worker does. Gives the seconds that the compile took."""
    from tapwise_export.compiler.builder import Builder
    from tapwise_export.compiler.cache import FolderCache
    from tapwise_export.compiler.program import Program

    bundle = _bundle(task)
    program = Program(bundle.graph, bundle.manifest.weights, precision=task.precision)
    builder = Builder(bundle, _xla_device(task), FolderCache(task.folder / "compiled"))
    return builder.build(program, {"batch": task.batch}).compile_seconds


def tapwise_inference(task: Task) -> Ready:
    """As a server does: it loads what `compile_forward` made."""
    bundle, inputs = _bundle(task), {"x": task.data("x")}
    return Ready(lambda: bundle.run(inputs)["output"])


def tapwise_training(task: Task) -> Ready:
    """A job's step. It also computes the gradient's norm, which the others do not."""
    from benchmarks.steps import loaded
    from tapwise_export.bundle import Bundle

    device, bundle = _xla_device(task), Bundle(task.folder / "bundle")
    columns = {"x": task.data("x"), "y": task.data("target")}
    np.savez(path := task.folder / f"rows-{task.precision}.npz", **columns)
    fields = {
        "steps": 1,
        "loss": "mse",
        "optimizer": "adamw",
        "batch_size": task.batch,
        "precision": task.precision,
    }
    trainer, likes = loaded(bundle, path, fields, device)
    batch = dict(zip(likes, columns.values(), strict=True))
    return Ready(lambda: np.asarray(trainer.advance(batch, RATE, 1, 0, 0, True))[0])


def onnx_runtime(task: Task) -> Ready:
    import tapwise_export  # noqa: F401  turns its telemetry off

    import onnxruntime  # isort: skip

    provider = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}[task.device]
    if provider not in onnxruntime.get_available_providers():
        raise ModuleNotFoundError(f"ONNX Runtime has no {provider}")
    started, x = time.perf_counter(), task.data("x")
    session = onnxruntime.InferenceSession(task.folder / "model.onnx", providers=[provider])
    return Ready(lambda: session.run(None, {"x": x})[0], time.perf_counter() - started)


def openvino(task: Task) -> Ready:
    """In float32, at the task's shape. Install it with `pip install --no-deps openvino`."""
    if find_spec("openvino_telemetry"):
        raise ModuleNotFoundError("OpenVINO is not run while openvino-telemetry is installed")
    if task.device != "cpu":
        raise ModuleNotFoundError(f"OpenVINO has no {task.device} device")
    core, started, x = import_module("openvino").Core(), time.perf_counter(), task.data("x")
    model = core.read_model(task.folder / "model.onnx")
    model.reshape(list(x.shape))
    request = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
    seconds = time.perf_counter() - started
    return Ready(lambda: request.infer([x], share_inputs=True, share_outputs=True)[0], seconds)


def _in_torch(task: Task, training: bool, channels_last: bool, compiled: bool = False) -> Ready:
    import torch

    from benchmarks.models.suite import build

    torch.backends.cudnn.allow_tf32 = False  # full precision, as Tapwise's
    torch.backends.cudnn.benchmark = True  # autotuned, as Tapwise's
    device = "cuda" if task.device == "cuda" else "cpu"  # PyTorch has no TPU of its own
    autocast = partial(torch.autocast, device, torch.bfloat16, task.precision == "bf16")
    x, target = (torch.tensor(task.data(name)) for name in ("x", "target"))
    last = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    layout = last if channels_last else torch.contiguous_format
    model: Any = build(task.model)
    model = model.to(device, memory_format=layout).train(training)
    optimizer, x = torch.optim.AdamW(model.parameters(), RATE), x.contiguous(memory_format=layout)
    if compiled:
        torch.compiler.reset()
        model = torch.compile(model, dynamic=False, options={"freezing": not training})

    def step() -> float:
        optimizer.zero_grad()
        with autocast():
            loss: Any = torch.nn.functional.mse_loss(model(x.to(device)), target.to(device))
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    def infer() -> Any:
        with torch.no_grad(), autocast():
            return model(x.to(device)).float().cpu().numpy()

    return Ready(step if training else infer)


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
OPENVINO = "OpenVINO"
CONTENDERS: dict[str, dict[str, Callable[[Task], Ready]]] = {
    "inference": {
        TAPWISE: tapwise_inference,
        ONNX_RUNTIME: onnx_runtime,
        OPENVINO: openvino,
        EAGER: partial(eager, training=False),
        COMPILED: partial(_in_torch, training=False, channels_last=True, compiled=True),
    },
    "training": {
        TAPWISE: tapwise_training,
        EAGER: partial(eager, training=True),
        COMPILED: partial(_in_torch, training=True, channels_last=True, compiled=True),
    },
}


def start_runtime(name: str) -> None:
    """Imports a contender's libraries, so that what a model adds to its memory can be told apart."""
    import tapwise_export  # noqa: F401  turns ONNX Runtime's telemetry off

    if name == TAPWISE:
        for module in ("tapwise.library", "tapwise_export.compiler.cached", "llvmlite.binding"):
            import_module(module)
        import_module("jax").devices()
    elif name != OPENVINO or not find_spec("openvino_telemetry"):
        import_module({ONNX_RUNTIME: "onnxruntime", OPENVINO: "openvino"}.get(name, "torch"))

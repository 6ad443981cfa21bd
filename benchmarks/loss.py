"""Resize and cross-entropy, forward and backward, beside PyTorch: `python -m benchmarks.loss`.

Each contender has a process of its own. Memory is the peak that a call adds once the inputs are there.
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.models.seat import repeated
from benchmarks.processes import in_new_process, peak_memory
from tapwise_export.allocator import give_back

IGNORED = 255


def _tapwise(logits: Any, ids: Any) -> Callable[[], Any]:
    import jax

    from tapwise_export.compiler.steps import StepCompiler
    from tapwise_export.hardware import devices
    from tapwise_lowering import boundary, lower
    from tapwise_lowering.options import Options
    from tapwise_server.datasets.keys import LABEL
    from tapwise_server.training import losses
    from tapwise_server.training.recipe import Loss

    term = losses.Term(Loss("cross_entropy", ignore_index=IGNORED), "y", "ids", class_axis=-1, resizes=True)

    def step(logits: Any, ids: Any) -> Any:
        def loss_of(y: Any) -> tuple[Any, None]:
            return losses.total([term], {"y": y}, {f"{LABEL}ids": ids}), None

        return lower.value_and_grad(loss_of, logits, Options(platform="cpu"))

    device = devices.named("cpu")
    compiled = StepCompiler(device)(boundary.trace(step, logits, ids))
    given = boundary.device_put((logits, ids), device.handles[0])
    return lambda: jax.block_until_ready(boundary.call(compiled, *given))[2]


def _pytorch(logits: Any, ids: Any, channels_last: bool) -> Callable[[], Any]:
    import torch
    from torch.nn import functional

    x, labels = torch.from_numpy(logits).movedim(-1, 1), torch.from_numpy(ids)
    x = (x if channels_last else x.contiguous()).requires_grad_()

    def call() -> Any:
        resized = functional.interpolate(x, labels.shape[1:], mode="bilinear")
        loss = functional.cross_entropy(resized, labels, ignore_index=IGNORED)
        return torch.autograd.grad(loss, x)[0].movedim(1, -1)

    return call


def measure(name: str, batch: int, classes: int, small: int, large: int) -> tuple[float, int, Any]:
    """Seconds, bytes and the gradient."""
    random = np.random.default_rng(0)
    logits = random.standard_normal((batch, small, small, classes), np.float32)
    ids = random.integers(0, classes, (batch, large, large))
    ids[:, ::16] = IGNORED
    call = _tapwise(logits, ids) if name == "Tapwise" else _pytorch(logits, ids, "last" in name)
    give_back()
    Path("/proc/self/clear_refs").write_text("5")
    before = psutil.Process().memory_info().rss
    call()
    added = peak_memory("self") - before
    return statistics.median(repeated(call, 5)), added, np.asarray(call())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"batch": 2, "classes": 150, "small": 128, "large": 512}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes, expected = vars(parser.parse_args()).values(), None
    print("| | ms | MiB added | Gradient's error |\n|---|---|---|---|")
    for name in ("PyTorch", "PyTorch, channels last", "Tapwise"):
        seconds, added, gradient = in_new_process(measure, name, *sizes)
        expected = gradient if expected is None else expected
        error = np.abs(gradient - expected).max() / np.abs(expected).max()
        print(f"| {name} | {seconds * 1e3:.0f} | {added >> 20} | {error:.1e} |", flush=True)


if __name__ == "__main__":
    main()

"""Whether reading and augmenting keep up with the training step: `python -m benchmarks.augment`.

The photos are JPEG files with PNG masks, and the model is the demonstration's small U-Net.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import tapwise
from benchmarks.steps import loaded
from tapwise.demo.model import UNet
from tapwise.demo.pictures import discs
from tapwise_export.allocator import keep_freed_memory
from tapwise_export.format.validation import validate
from tapwise_export.hardware import devices
from tapwise_server.datasets import batches, contents
from tapwise_server.training import plan
from tapwise_server.training.recipe import Recipe

BATCH, WIDTH = 8, 16
AUGMENTS: dict[str, dict[str, Any]] = {
    "None": {},
    "Scale and flip": {"scale": [0.5, 2.0], "flip": True},
    "Scale, flip, rotation and colour": {"scale": [0.5, 2.0], "flip": True, "rotate": 15, "color": 0.2},
}


def _write_photos(folder: Path, count: int, size: int) -> None:
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for number, (x, y) in enumerate(zip(*discs(count, size), strict=True)):
        pixels = (255 * x.clip(0, 1)).byte().permute(1, 2, 0).numpy()
        Image.fromarray(pixels).save(folder / f"images/{number}.jpg", quality=90)
        Image.fromarray(y.byte().numpy()).save(folder / f"masks/{number}.png")


def _timed(work: Callable[[], object], count: int) -> str:
    """Milliseconds for each of `count` batches: on the clock, and of all cores together."""
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    spent = (time.perf_counter() - wall, time.process_time() - cpu)
    return " | ".join(f"{seconds / count * 1e3:.1f}" for seconds in spent)


def _epochs(bundle: tapwise.Bundle, photos: Path, augment: dict[str, Any]) -> list[str]:
    """The first epoch decodes every file. The second finds the decoded rows in memory."""
    fields = {"model": "", "dataset": "", "epochs": 2, "batch_size": BATCH, "augment": augment}
    made = plan.make(validate(Recipe, fields), plan.Subject.of(bundle), contents.of(photos))
    part, steps = made.parts.training, range(made.steps_an_epoch)

    def epoch() -> None:
        for _ in batches.for_training(part, read, made.recipe, steps):
            pass

    with part.feed.opened(photos, photos) as read:
        epoch()  # generates the resampler's kernels
    with part.feed.opened(photos, photos) as read:
        return [_timed(epoch, len(steps)) for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--batches", type=int, default=16)
    options = parser.parse_args()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as name:
        _write_photos(photos := Path(name) / "photos", BATCH * options.batches, options.size)
        sample, processing = torch.rand(BATCH, 3, options.size, options.size), {"output": {"kind": "classes"}}
        bundle = tapwise.export(
            UNet(WIDTH).eval(), (sample,), Path(name) / "unet", formats=[], processing=processing
        )
        print(
            f"| Milliseconds for a batch of {BATCH} at {options.size}² | Clock | All cores |\n|---|---|---|"
        )
        for title, augment in AUGMENTS.items():
            first, later = _epochs(bundle, photos, augment)
            print(f"| {title}, from files | {first} |\n| {title}, from memory | {later} |")
        trainer, likes = loaded(bundle, photos, {"steps": 1, "batch_size": BATCH}, devices.CPU)
        batch = {key: np.ones(like.shape, like.dtype) for key, like in likes.items()}

        def step() -> object:
            return np.asarray(trainer.advance(batch, 1e-3, 1, 0, 0, True))

        step()
        print(f"| The training step | {_timed(lambda: [step() for _ in range(5)], 5)} |")


if __name__ == "__main__":
    main()

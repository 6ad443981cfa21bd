"""A predict job over small photos, against decoding and the model alone: `python -m benchmarks.predict`.

Each of those two has all the cores to itself, and the job must share them between both.
"""

import argparse
import io
import os
import tempfile
import time
import zipfile
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import tapwise
from benchmarks.processes import in_new_process, peak_memory, serving, working
from tapwise_export.media.batching import MAX_ROWS
from tapwise_export.media.preprocess import preprocess

SIDE, PHOTO = 96, (160, 120)
_SAMPLE = 4096


def photos(count: int) -> list[bytes]:
    random, made = np.random.default_rng(0), []
    for _ in range(min(count, 256)):
        coarse = Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8))
        coarse.resize(PHOTO, Image.Resampling.BICUBIC).save(file := io.BytesIO(), "jpeg", quality=90)
        made.append(file.getvalue())
    return [made[number % len(made)] for number in range(count)]


def classifier(path: Path, width: int) -> Path:
    import torch
    from torch import nn

    widths = (3, width, 2 * width, 4 * width, 8 * width)
    layers = [m for a, b in pairwise(widths) for m in (nn.Conv2d(a, b, 3, 2, 1), nn.ReLU())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)).eval()
    processing = {"input": {"fit": "resize"}, "output": {"kind": "classes"}}
    sample, dynamic = (torch.rand(2, 3, SIDE, SIDE),), {"input": {0: "batch"}}
    return tapwise.export(model, sample, path, dynamic=dynamic, formats=[], processing=processing).path


def alone(path: Path, count: int) -> list[float]:
    """Seconds a photo: of decoding on all the cores, of decoding on one, and of the model."""
    bundle, files = tapwise.load(path), photos(count)
    spec = bundle.processing_spec
    assert spec is not None
    batch = {"input": preprocess(spec, files[0], "photo").inputs["input"].repeat(MAX_ROWS, 0)}
    bundle.run(batch)
    seconds = []
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for each in (threads.map, map):
            started = time.perf_counter()
            sum(each(lambda data: len(preprocess(spec, data, "photo").inputs), files))
            seconds.append((time.perf_counter() - started) / count)
    started, runs = time.perf_counter(), max(1, count // MAX_ROWS)
    for _ in range(runs):
        bundle.run(batch)
    return [*seconds, (time.perf_counter() - started) / (runs * MAX_ROWS)]


def job(
    client: tapwise.Client, workers: Collection[psutil.Process], folder: Path, count: int
) -> tuple[float, int]:
    """Photos a second from its start to its end, and the peak memory of its largest process."""
    with zipfile.ZipFile(path := folder / "photos.zip", "w") as archive:
        for number, data in enumerate(photos(count)):
            archive.writestr(f"{number:06}.jpg", data)
    submitted, peak = client.predict_dataset("classifier", client.upload_dataset(path)), 0
    while submitted.refresh().state in ("queued", "running"):
        with suppress(psutil.Error, OSError, IndexError):  # it has just ended
            helpers = [helper for worker in workers for helper in worker.children()]
            peak = max([peak, *(peak_memory(p.pid) for helper in helpers for p in helper.children())])
        time.sleep(0.25)
    if submitted.wait()["written"] != count:
        raise SystemExit(f"some photos failed: {submitted.data['result']}")
    return count / (submitted.data["finished_at"] - submitted.data["started_at"]), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=20_000)
    parser.add_argument("--width", type=int, default=32, help="Of the model's first layer.")
    parser.add_argument("--workers", type=int, default=1)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        bundle = in_new_process(classifier, (folder := Path(name)) / "classifier", given.width)
        time_alone = partial(in_new_process, alone, bundle, min(given.photos, _SAMPLE))
        with (
            serving(folder, "--no-worker") as (_, url),
            working(folder, given.workers, "--target=cpu") as workers,
        ):
            (client := tapwise.Client(url)).push(bundle, wait=True)
            job(client, workers.values(), folder, MAX_ROWS)  # which compiles
            print("| Photos | Decoding | On one thread | The model | The job | Of the slower | Peak MiB |")
            print("|---|---|---|---|---|---|---|")
            after = time_alone()
            for count in (given.photos // 10, given.photos):
                speed, peak = job(client, workers.values(), folder, count)
                before, after = after, time_alone()  # a shared machine's speed drifts
                decoding, on_one, model = 1 / np.mean([before, after], axis=0)
                speeds = " | ".join(f"{each:,.0f}" for each in (count, decoding, on_one, model, speed))
                print(f"| {speeds} | {speed / min(decoding, model):.0%} | {peak >> 20} |")


if __name__ == "__main__":
    main()

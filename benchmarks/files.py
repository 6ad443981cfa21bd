"""Times whole files, from their bytes to those of the result: `python -m benchmarks.files`.

A 12 MP JPEG becomes a full-size PNG mask, and a CT volume a label volume. The models have random weights.
"""

import argparse
import io
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import psutil
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import tapwise
from benchmarks.tiling import segmenter
from tapwise_export.allocator import give_back, keep_freed_memory
from tapwise_export.reference import onnx_session  # noqa: F401 (it turns ONNX Runtime's telemetry off)

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
CLASSES_AT_ONCE = 8
"""The usual script would hold 7 GB of logits for 150 classes, so it resizes a few at a time."""
MOST_DIFFERENT = 1e-3

Contenders = Mapping[str, Callable[[], bytes]]


def jpeg(height: int, width: int) -> bytes:
    """Shapes with grain, which is about as large and as slow to decode as a phone's photo."""
    random = np.random.default_rng(0)
    shapes = Image.fromarray(random.integers(0, 256, (9, 12, 3), np.uint8))
    smooth = np.asarray(shapes.resize((width, height), Image.Resampling.BICUBIC))
    pixels = smooth + random.normal(0, 4, (height, width, 1))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer := io.BytesIO(), "jpeg", quality=92)
    return buffer.getvalue()


def png(mask: Image.Image) -> bytes:
    mask.save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def added_memory(call: Callable[[], bytes]) -> tuple[bytes, int]:
    give_back()
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            sizes.append(process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    result = call()
    done.set()
    watcher.join()
    return result, max(*sizes, process.memory_info().rss) - sizes[0]


def race(name: str, contenders: Contenders, read: Callable[[bytes], Any], rounds: int) -> None:
    """The first is Tapwise, whose labels the others must give too."""
    next(iter(contenders.values()))()  # it compiles
    results, added = zip(*map(added_memory, contenders.values()), strict=True)
    if (share := max(np.mean(read(each) != read(results[0])) for each in results)) > MOST_DIFFERENT:
        raise SystemExit(f"{name}: {share:.2%} of the labels differ")
    times: dict[str, list[float]] = {contender: [] for contender in contenders}
    for _ in range(rounds):
        for contender, call in contenders.items():
            start = time.perf_counter()
            call()
            times[contender].append(time.perf_counter() - start)
    ours, theirs = medians = [statistics.median(each) for each in times.values()]
    cells = [f"{c} {s:.3f} s, +{m / 1e6:.0f} MB" for c, s, m in zip(contenders, medians, added, strict=True)]
    print(
        name, *cells, f"{ours / theirs:.2f}× the time, {theirs / ours:.2f}× the speed", sep=" | ", flush=True
    )


def mask_of(data: bytes) -> Any:
    return np.asarray(Image.open(io.BytesIO(data)))


def tiny(folder: Path, data: bytes, side: int, rounds: int) -> None:
    processing = {"input": IMAGENET, "output": {"kind": "classes"}}
    sample = (torch.randn(1, 3, side, side),)
    bundle = tapwise.export(
        nn.Conv2d(3, 150, 4, 4), sample, folder / "tiny", formats=[], processing=processing
    )
    mask = Image.open(io.BytesIO(bundle.predict(data).encode())).copy()

    def pillow() -> bytes:
        Image.open(io.BytesIO(data)).load()
        return png(mask)

    contenders = {"Tapwise": lambda: bundle.predict(data).encode(), "Pillow's decode and encode": pillow}
    race("A tiny model, 150 classes", contenders, mask_of, 3 * rounds)


def segformer(folder: Path, data: bytes, side: int, rounds: int, classes: int) -> None:
    import onnxruntime
    import transformers

    config = transformers.SegformerConfig.from_dict({"id2label": {n: str(n) for n in range(classes)}})
    model, path = (
        transformers.SegformerForSemanticSegmentation(config).eval(),
        folder / f"segformer-{classes}",
    )
    processing = {"input": IMAGENET, "output": {"kind": "classes"}}
    bundle = tapwise.export(
        model, (torch.randn(1, 3, side, side),), path, formats=["onnx"], processing=processing
    )
    processor: Any = transformers.SegformerImageProcessorPil(size={"height": side, "width": side})
    session = onnxruntime.InferenceSession(path / "model.onnx")

    def script() -> bytes:
        image = Image.open(io.BytesIO(data))
        logits = torch.from_numpy(session.run(None, dict(processor(image, return_tensors="np")))[0])
        best, ids = torch.full(image.size[::-1], -torch.inf), torch.zeros(image.size[::-1], dtype=torch.uint8)
        for first in range(0, classes, CLASSES_AT_ONCE):
            some = logits[:, first : first + CLASSES_AT_ONCE].contiguous(memory_format=torch.channels_last)
            values, found = F.interpolate(some, image.size[::-1], mode="bilinear")[0].max(0)
            best, ids = torch.maximum(best, values), torch.where(values > best, found.byte() + first, ids)
        return png(Image.fromarray(ids.numpy()))

    contenders = {"Tapwise": lambda: bundle.predict(data).encode(), "The usual script": script}
    race(f"SegFormer-B0, {classes} classes", contenders, mask_of, rounds)


def ct(folder: Path, sides: tuple[int, int, int], tile: int, rounds: int) -> None:
    from monai.inferers.utils import sliding_window_inference
    from monai.transforms import compose, intensity, io, spatial

    spacing, window, model = (1.5, 1.5, 2.0), (-175, 250), segmenter().eval()
    body = (
        F.interpolate(torch.randn(1, 1, 12, 12, 8) * 300, sides, mode="trilinear") + torch.randn(sides) * 15
    )
    path, result = folder / "ct.nii.gz", folder / "labels.nii.gz"
    nibabel.save(nibabel.Nifti1Image(body[0, 0].short().numpy(), np.diag([-0.8, -0.8, 2.5, 1])), path)
    options = {"fit": "tile", "blend": "gaussian", "orientation": "RAS", "spacing": spacing, "window": window}
    processing = {"input": options, "output": {"kind": "classes"}}
    sample = (torch.randn(2, 1, tile, tile, tile),)
    bundle = tapwise.export(model, sample, folder / "ct", formats=[], processing=processing)
    load = io.array.LoadImage(ensure_channel_first=True)
    steps = compose.Compose(
        [
            spatial.array.Orientation("RAS", labels=None),
            spatial.array.Spacing(spacing, dtype=np.float32),
            intensity.array.ScaleIntensityRange(*window, 0, 1, clip=True),
        ]
    )

    def monai() -> bytes:
        x: Any = steps(load(path))
        with torch.inference_mode():
            y: Any = sliding_window_inference(x[None], (tile,) * 3, 2, model, mode="gaussian")
        logits: Any = steps.inverse(y[0].copy_meta_from(x))
        labels = logits.as_tensor().max(0).indices.byte().numpy()
        nibabel.save(nibabel.Nifti1Image(labels, logits.affine.numpy()), result)
        return result.read_bytes()

    def labels_of(data: bytes) -> Any:
        result.write_bytes(data)
        return np.asarray(nibabel.Nifti1Image.from_filename(result).dataobj)

    contenders = {"Tapwise": lambda: bundle.predict(path).encode(), "MONAI": monai}
    race(f"A CT of {'×'.join(map(str, sides))}", contenders, labels_of, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=["tiny", "segformer-21", "segformer-150", "ct"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="Only to see that it runs.")
    given = parser.parse_args()
    keep_freed_memory()
    data, side = (jpeg(300, 400), 64) if given.small else (jpeg(3024, 4032), 512)
    for case in given.case or ["tiny", "segformer-21", "segformer-150", "ct"]:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as name:
            if case == "tiny":
                tiny(Path(name), data, side, given.rounds)
            elif case == "ct":
                sides, tile = ((60, 60, 20), 16) if given.small else ((512, 512, 100), 96)
                ct(Path(name), sides, tile, given.rounds)
            else:
                segformer(Path(name), data, side, given.rounds, int(case.partition("-")[2]))


if __name__ == "__main__":
    main()

"""What a shape costs the first time that it comes: `python -m benchmarks.new_shapes`.

- `photos`: JPEGs that all differ in size become PNG masks, on a server and in a script around ONNX Runtime.
  Then one size recurs until Tapwise's own kernels answer it.
- `jobs`: what a compile job takes beside the compile itself.
- `push`: the first requests after `push --wait`.

The models have random weights.
"""

import argparse
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import httpx
import numpy as np
import torch
from PIL import Image

import tapwise
from benchmarks.files import IMAGENET, MOST_DIFFERENT, jpeg, mask_of, png
from benchmarks.models.suite import UNet, build
from benchmarks.processes import serving
from tapwise.demo.model import UNet as SmallUNet
from tapwise.http.jobs import Job
from tapwise.http.remote import Remote
from tapwise_export.allocator import keep_freed_memory
from tapwise_export.bundle import Bundle

T = TypeVar("T")
MODELS: dict[str, Callable[[], torch.nn.Module]] = {
    "small": SmallUNet,
    "unet": UNet,
    "resnet": lambda: build("ResNet-50"),
}
MULTIPLE = 8
"""Of the sides that the U-Nets take."""
_MOST_SECONDS = 300


def timed(call: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    started = time.perf_counter()
    return call(*arguments), time.perf_counter() - started


def exported(name: str, folder: Path) -> Bundle:
    if (folder / name).exists():
        return tapwise.load(folder / name)
    torch.manual_seed(0)
    return tapwise.export(
        MODELS[name]().eval(),
        (torch.randn(1, 3, 224, 256),),
        folder / name,
        dynamic={"x": {2: "height", 3: "width"}},
        limits={axis: {"min": 64, "multiple": MULTIPLE} for axis in ("height", "width")},
        formats=["onnx"],
        quick=True,
        processing={"input": {"fit": "none", **IMAGENET}, "output": {"kind": "classes"}},
    )


def by_hand(bundle: Bundle) -> Callable[[bytes], tuple[bytes, float]]:
    """Gives the mask, and the seconds of ONNX Runtime's run. It opens its session at the first photo too."""
    import onnxruntime

    sessions: list[Any] = []
    mean, std = (np.array(IMAGENET[name], np.float32) for name in ("mean", "std"))

    def predict(data: bytes) -> tuple[bytes, float]:
        if not sessions:
            sessions.append(onnxruntime.InferenceSession(bundle.path / "model.onnx"))
        pixels = (np.asarray(Image.open(io.BytesIO(data)), np.float32) / 255 - mean) / std
        (logits,), seconds = timed(sessions[0].run, None, {"x": pixels.transpose(2, 0, 1)[None].copy()})
        return png(Image.fromarray(logits[0].argmax(0).astype(np.uint8))), seconds

    return predict


def photos(bundle: Bundle, folder: Path, count: int, largest: int) -> None:
    sides = range(largest // 2 // MULTIPLE * MULTIPLE, largest + 1, MULTIPLE)
    sizes = np.random.default_rng(0).permutation(
        [(h, w) for h in sides for w in sides if (h, w) != (224, 256)]
    )
    files = [jpeg(height, width) for height, width in sizes[:count]]
    with serving(folder, bundle.path) as (_, url), httpx.Client(base_url=url, timeout=None) as http:

        def ask(data: bytes) -> httpx.Response:
            return http.post(f"/v2/models/{bundle.path.name}/infer", content=data).raise_for_status()

        finish_jobs(url)
        ours = [timed(ask, data) for data in files]
        started, repeats = time.perf_counter(), [timed(ask, files[0])]
        while repeats[-1][0].headers["tapwise-engine"] != "xla":
            if time.perf_counter() - started > _MOST_SECONDS:
                raise SystemExit(f"a size that came {len(repeats)} times is still not compiled")
            repeats.append(timed(ask, files[0]))
        waited, compiled = time.perf_counter() - started, [timed(ask, files[0])[1] for _ in range(10)]
    predict = by_hand(bundle)
    theirs = [timed(predict, data) for data in files]
    for (answer, _), ((mask, _), _) in zip([*ours, repeats[-1]], [*theirs, theirs[0]], strict=True):
        if (share := np.mean(mask_of(answer.content) != mask_of(mask))) > MOST_DIFFERENT:
            raise SystemExit(f"{share:.2%} of a mask's labels differ")
    engines = sorted({answer.headers["tapwise-engine"] for answer, _ in ours})
    print(f"{len(files)} photos of {len(files)} sizes up to {largest}, answered by {' and '.join(engines)}:")
    times = {
        "Tapwise, over HTTP": [seconds for _, seconds in ours],
        "a script around ONNX Runtime": [seconds for _, seconds in theirs],
        "ONNX Runtime's runs alone": [seconds for (_, seconds), _ in theirs],
    }
    slow = {name: np.percentile(each, 99) for name, each in times.items()}
    for name, each in times.items():
        print(
            f"  {name}: first {each[0] * 1e3:.0f} ms, median {statistics.median(each) * 1e3:.0f} ms, "
            f"p99 {slow[name] * 1e3:.0f} ms; Tapwise's p99 is {slow['Tapwise, over HTTP'] / slow[name]:.2f}×"
        )
    print(
        f"One size again and again: on XLA after {len(repeats)} requests and {waited:.1f} s; "
        f"{repeats[0][1] * 1e3:.0f} ms before, {statistics.median(compiled) * 1e3:.0f} ms after"
    )


def finish_jobs(url: str) -> None:
    with tapwise.Client(url) as client:
        for job in list(client.jobs()):
            job.wait()


def jobs(bundle: Bundle, folder: Path, count: int) -> None:
    """From a job's submission to its end, by the database's clock."""
    compiles, overheads = [], []
    with serving(folder, bundle.path) as (_, url):
        finish_jobs(url)
        for number in range(count):
            shape = f"x=1,3,{160 + MULTIPLE * number},320"
            request = {"kind": "compile", "model": bundle.path.name, "shapes": [shape], "backward": False}
            (report,) = (job := Job.submit(Remote(url, None), request)).wait()["executables"]
            compiles.append(report["compile_seconds"])
            overheads.append(job.data["finished_at"] - job.data["created_at"] - compiles[-1])
    print(
        f"{count} compile jobs: the compile {statistics.median(compiles):.2f} s, and all else "
        f"{statistics.median(overheads):.2f} s, at most {max(overheads):.2f} s"
    )


def push(bundle: Bundle, folder: Path) -> None:
    with serving(folder) as (_, url), tapwise.Client(url) as client:
        for kind, call, given in (
            ("tensor", client.infer, bundle.sample_inputs),
            ("photo", client.predict, jpeg(224, 256)),
        ):
            _, seconds = timed(lambda name: client.push(bundle, name, wait=True), kind)
            answers = ", ".join(f"{timed(call, kind, given)[1] * 1e3:.0f}" for _ in range(3))
            print(f"`push --wait` takes {seconds:.1f} s. A {kind} is then answered in {answers} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["photos", "jobs", "push"])
    parser.add_argument("--model", choices=MODELS, default="unet", help="`photos` needs a U-Net.")
    parser.add_argument("--photos", type=int, default=200)
    parser.add_argument("--largest", type=int, default=512, help="Of a photo's sides.")
    parser.add_argument("--jobs", type=int, default=7)
    parser.add_argument("--folder", type=Path, help="Keeps the bundles between runs.")
    options = parser.parse_args()
    if (options.part, options.model) == ("photos", "resnet"):
        parser.error("`photos` compares masks, which a classifier does not give")
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as name:
        bundle = exported(options.model, options.folder or Path(name))
        if options.part == "photos":
            photos(bundle, Path(name), options.photos, options.largest)
        elif options.part == "jobs":
            jobs(bundle, Path(name), options.jobs)
        else:
            push(bundle, Path(name))


if __name__ == "__main__":
    main()

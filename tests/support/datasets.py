"""Small models with any processing, and the batches that a job reads for them."""

import io
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel
import numpy as np
from PIL import Image

import tapwise
from tapwise_export.media.processing import Processing
from tapwise_export.media.spec import ProcessingSpec
from tapwise_server.datasets import batches
from tapwise_server.training.plan import Subject
from tests.support.models import Net
from tests.support.pictures import AFFINE, photo, saved
from tests.support.references import noise

IDS = np.random.default_rng(0).integers(0, 3, (8, 8), np.uint8)
PHOTO, MASK = saved(photo(8, 8)), saved(Image.fromarray(IDS))
PAIR = {"images/a.png": PHOTO, "masks/a.png": MASK}


class Classifier(Net):
    def forward(self, x):
        return super().forward(x).mean((2, 3))


class Stereo(Net):
    def forward(self, left, right):
        return super().forward(left - right)


@cache
def _exported(name):
    rank, channels = {"volume": (3, 1), "modalities": (3, 2)}.get(name, (2, 3))
    kind = {"classifier": Classifier, "stereo": Stereo}.get(name, Net)
    inputs = ("left", "right") if name == "stereo" else ("x",)
    with TemporaryDirectory() as folder:
        bundle = tapwise.export(
            kind(channels, rank=rank, scale=2 if name == "scaler" else 1),
            tuple(noise(2, channels, *[8] * rank) for _ in inputs),
            Path(folder) / name,
            formats=[],
            dynamic={each: {0: "batch", 2: "height", 3: "width"} for each in inputs},
        )
        return Subject.of(bundle), bundle.sample_sizes


def model(name="plain", kind="labels", output=None, **fields):
    """By name. `fields` are those of its processing's input."""
    subject, sizes = _exported(name)
    processing = Processing.from_json({"input": fields, "output": {"kind": kind, **(output or {})}})
    return subject._replace(processing_spec=ProcessingSpec.of(processing, subject.graph, sizes))


def batches_of(job, steps=None, **options):
    with ExitStack() as held:
        part, steps = job.plan.parts.training, steps or range(job.plan.steps)
        part.check(job.path, job.folder)
        for _, batch in batches.for_training(part, job.opened(held, part), job.plan.recipe, steps, **options):
            yield batch


def paletted(indices, palette, kind="png"):
    image = Image.fromarray(np.uint8(indices)).convert("P")
    image.putpalette(palette)
    return saved(image, kind, optimize=False)


def volume(values, affine=AFFINE):
    return nibabel.Nifti1Image(values, affine).to_bytes()


def npz(save=np.savez, **columns):
    save(buffer := io.BytesIO(), **columns)
    return buffer.getvalue()

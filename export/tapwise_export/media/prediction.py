"""A model's finished result, and its file."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_export.format.storage import write_bytes
from tapwise_export.media import drawing, formats
from tapwise_export.media.codecs import npy, photos
from tapwise_export.media.formats import View
from tapwise_export.media.picture import Picture
from tapwise_export.media.processing import Output
from tapwise_export.media.tasks import TASKS


@dataclass(frozen=True)
class Prediction:
    array: NDArray[Any]
    """Class ids, 0 or 1, depth or pixels, as [*spatial] or [*spatial, channels]. For boxes, a row of
    x0, y0, x1, y1, score and class for each. Otherwise the raw output."""
    labels: list[dict[str, Any]] | None
    """For a whole picture: the likeliest classes, each with `index`, `label` and `score`."""
    spec: Output
    formats: list[str]
    source_format: str
    nifti: Any = None
    boxes: list[dict[str, Any]] | None = None
    """The best first: `box` as [x0, y0, x1, y1] in the photo's pixels, `index`, `label` and `score`."""
    picture: Picture | None = field(default=None, repr=False, compare=False)
    """The first input, for an overlay."""

    def save(self, path: str | os.PathLike[str], *, overlay: bool = False, colormap: bool = False) -> None:
        """In the format that the name's suffix means."""
        path = Path(path).expanduser()
        write_bytes(path, self.encode(formats.of_output(path.name), formats.view(overlay, colormap)))

    def draw(self, view: View = "overlay") -> NDArray[np.uint8]:
        """As RGB with a legend: on the photo, or for `colormap` alone."""
        assert self.picture is not None
        formats.offered(self.formats, view, self.spec.kind, len(self.picture.sides))
        if self.boxes is not None:
            return drawing.with_boxes(self.picture, self.boxes)
        if self.labels is not None:
            return drawing.with_labels(self.picture, self.labels)
        layer = TASKS[self.spec.kind].draw(self.array, self.spec)
        return drawing.with_layer(self.picture if view == "overlay" else None, layer)

    def encode(self, format: str | None = None, view: View | None = None) -> bytes:
        wanted, task = format and formats.named(format), TASKS[self.spec.kind]
        if view:
            kind, pixels = formats.choose(list(formats.VIEWS), wanted, None), self.draw(view)
            return npy.write(pixels) if kind == "npy" else photos.write_pixels(pixels, kind)
        kind = formats.choose(self.formats, wanted, self.source_format)
        if kind == "json":
            return json.dumps(
                {"labels": self.labels} if self.boxes is None else {"boxes": self.boxes}
            ).encode()
        if kind in formats.VOLUMES:
            from tapwise_export.media.codecs import volumes  # nibabel is slow to import

            return volumes.write(self.array, self.nifti, task.is_discrete, compress=kind == "nii.gz")
        return npy.write(self.array) if kind == "npy" else task.encode(self.array, self.spec, kind)

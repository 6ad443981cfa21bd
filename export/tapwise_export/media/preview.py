"""A result with all that a viewer needs to show it: the decoded input, the colours and the legend.

A browser reads no TIFF, DICOM or NIfTI, so the console asks for this and gets the same for every format.
It is one line of JSON, followed by the parts that the JSON lists. `file` is the result as it would be
saved. The other parts are deflated bytes of the shape [slices, rows, columns, channels].
"""

import json
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tapwise_export.media import drawing
from tapwise_export.media.formats import FORMATS
from tapwise_export.media.picture import Picture
from tapwise_export.media.prediction import Prediction
from tapwise_export.media.processing import Input
from tapwise_export.media.tasks import TASKS

MEDIA_TYPE = "application/x-tapwise-preview"
LONGEST_SIDE = {2: 1600, 3: 256}
"""Of a picture, and of a volume. Shares are counted before anything is made smaller."""
_AS_READ = "IPL"
"""Fixing each axis in turn then gives an axial, a coronal and a sagittal slice, as radiologists read them."""
_PERCENTILES = (0.5, 99.5)

Bytes = NDArray[np.uint8]


def encode(prediction: Prediction, format: str, options: Input) -> list[bytes]:
    """`options` are those of the first input, which is the one that is shown."""
    picture, kind = prediction.picture, prediction.spec.kind
    assert picture is not None
    rank = len(picture.sides)
    is_scan = rank == 3 and picture.nifti is not None
    about: dict[str, Any] = {"suffix": FORMATS[format].suffixes[0], "labels": prediction.labels}
    about |= {"sides": (*picture.nifti.shape, 1)[:3] if is_scan else picture.sides, "is_scan": is_scan}
    arrays: dict[str, Bytes] = {}
    if rank == 2:
        arrays["input"], about["extent"] = _photo(picture), (1, *picture.sides)
    else:
        values, about["extent"] = _upright(picture.values, picture, options.orientation)
        arrays["input"] = _grey(values, options)
    if prediction.boxes is not None:
        about["boxes"] = [box | {"color": drawing.color(box["index"] + 1)} for box in prediction.boxes]
    elif kind == "image":
        arrays["result"] = _image(prediction.array, picture)
    elif prediction.labels is None and not TASKS[kind].is_raw:
        layer = TASKS[kind].draw(_flattened(prediction.array, rank), prediction.spec)
        codes = layer.codes.reshape(*prediction.array.shape[:rank], 1)
        arrays["codes"] = _upright(codes, picture)[0] if rank == 3 else _thinned(codes)[None]
        about |= {"colors": layer.colors.tolist(), "clear": layer.clear, "span": layer.span}
        about["classes"] = [share._asdict() for share in layer.shares]
    parts = {name: zlib.compress(array.tobytes(), 1) for name, array in arrays.items()}
    parts["file"] = prediction.encode(format)
    about["parts"] = [
        {"name": name, "size": len(data), "shape": arrays[name].shape if name in arrays else None}
        for name, data in parts.items()
    ]
    return [json.dumps(about).encode() + b"\n", *parts.values()]


def _flattened(result: NDArray[Any], rank: int) -> NDArray[Any]:
    """A volume's slices one under the other, since tasks draw in two dimensions."""
    return result.reshape(-1, *result.shape[rank - 1 :])


def _photo(picture: Picture) -> Bytes:
    image = drawing.photo(picture)
    image.thumbnail((LONGEST_SIDE[2],) * 2, Image.Resampling.BILINEAR)
    return np.asarray(image)[None]


def _image(result: NDArray[Any], source: Picture) -> Bytes:
    values = result if result.ndim > len(source.sides) else result[..., None]
    if len(source.sides) == 3:
        return _grey(_upright(values, source)[0], Input())
    return _photo(Picture(values, np.iinfo(values.dtype).max if values.dtype.kind == "u" else 1, ""))


def _upright(
    values: NDArray[Any], picture: Picture, orientation: str | None = None
) -> tuple[NDArray[Any], list[float]]:
    """A volume of a viewer's size, and the length of each axis. It came in `orientation`, or as stored."""
    if picture.nifti is None:
        return _thinned(values), list(picture.sides)
    from tapwise_export.media.codecs import volumes  # nibabel is slow to import

    stored = volumes.as_stored(values, picture.nifti, orientation) if orientation else values
    turned = volumes.picture_of(stored, picture.nifti, picture.format, _AS_READ)
    return _thinned(turned.values), np.multiply(turned.sides, turned.spacing or 1).tolist()


def _thinned(values: NDArray[Any]) -> NDArray[Any]:
    """Evenly spaced values of [*spatial, channels], which keeps class ids whole."""
    sides, most = values.shape[:-1], LONGEST_SIDE[values.ndim - 1]
    kept = (((np.arange(min(side, most)) + 0.5) * side / min(side, most)).astype(int) for side in sides)
    return values[np.ix_(*kept)]


def _grey(values: NDArray[Any], options: Input) -> Bytes:
    """The first channel through the model's own window, if it has one in the scan's units."""
    plane, window = values[..., :1].astype(np.float32), next(iter(options.windows), ("", ""))
    if any(isinstance(end, str) for end in window):
        low, high = np.percentile(plane, _PERCENTILES)
    else:
        low, high = map(float, window)
    return np.asarray(np.rint((plane - low) * (255 / ((high - low) or 1))).clip(0, 255), np.uint8)

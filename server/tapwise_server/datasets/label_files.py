"""Masks and depth maps, read for their numbers: no colour conversion, and a palette stays a palette."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ImageOps

from tapwise_export.media import formats
from tapwise_export.media.codecs import npy, photos
from tapwise_export.media.codecs.decoding import reporting_damage
from tapwise_export.media.picture import check_size
from tapwise_lowering.errors import InputError


class LabelFile(NamedTuple):
    values: NDArray[Any]
    """[*spatial, 1 or 3]."""
    format: str
    palette: NDArray[Any] | None = None
    affine: NDArray[Any] | None = None


def read(data: bytes, rank: int | None, orientation: str | None, limit: int) -> LabelFile:
    with reporting_damage():
        found = _read(data, rank or 2, orientation, limit)
    if found.values.ndim != (rank or 2) + 1 or found.values.shape[-1] not in (1, 3):
        raise InputError(f"its shape is {list(found.values.shape)}; expected {rank} axes and one channel")
    return found


def _read(data: bytes, rank: int, orientation: str | None, limit: int) -> LabelFile:
    kind = formats.sniff(data)
    if kind == "npy":
        values = npy.read(data)
        check_size(values.shape, limit)
        if values.dtype.kind not in "buif":
            raise InputError(f"its values are {values.dtype}, and not plain numbers")
        values = values[0] if values.ndim == rank + 1 and len(values) == 1 else values
        return LabelFile(values[..., None] if values.ndim == rank else values, kind)
    if kind in formats.VOLUMES:
        from tapwise_export.media.codecs import volumes  # nibabel is slow to import

        volume = volumes.read(data, kind, orientation, limit)
        return LabelFile(volume.values, kind, affine=volume.nifti.affine)
    if kind not in formats.PICTURES:
        raise InputError(f"it is {kind or 'of an unknown format'}; a label is a picture, NIfTI or .npy")
    image = photos.open_within(data, kind, limit)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "P":
        palette = np.zeros((256, 3), np.uint8)
        listed = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
        palette[: len(listed)] = listed
        return LabelFile(np.asarray(image)[..., None], kind, palette)
    if len(image.getbands()) == 1:
        values = np.asarray(image)
        return LabelFile((values != 0 if image.mode == "1" else values)[..., None], kind)
    colors = np.asarray(image.convert("RGB"))
    if "A" in image.getbands() and colors.min() == colors.max() and len(set(image.getextrema()[-1])) > 1:
        raise InputError("its content is in its transparency alone; save it as a grey picture")
    return LabelFile(colors[..., :1] if (colors == colors[..., :1]).all() else colors, kind)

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

COLOR = 1 << 32
"""Added to a packed colour, to keep it apart from a plain value."""


class LabelFile(NamedTuple):
    values: NDArray[Any]
    """[*spatial, 1 or 3]."""
    is_lossy: bool = False
    palette: NDArray[Any] | None = None
    """[entries, 3], with an entry for every value."""
    is_one_bit: bool = False
    """Then black is 0 and white is 1."""
    nifti: Any = None

    @property
    def holds_whole_numbers(self) -> bool:
        values = self.values
        return values.dtype.kind != "f" or bool(
            (abs(values) < 2**31).all() and (values == values.round()).all()
        )

    @property
    def codes(self) -> NDArray[Any]:
        """[*spatial]: each pixel's value, or its packed colour."""
        if not self.holds_whole_numbers:
            raise InputError("it holds values that are not whole numbers, so they are no class ids")
        if self.values.shape[-1] == 3:
            return packed(self.values)
        plane = self.values[..., 0]
        if plane.dtype.kind == "u":
            return plane
        return plane.astype(np.uint8 if plane.min() >= 0 and plane.max() < 256 else np.int64)


def packed(colors: NDArray[Any]) -> NDArray[np.int64]:
    red, green, blue = np.moveaxis(colors, -1, 0).astype(np.int64)
    return np.asarray(COLOR | red << 16 | green << 8 | blue)


def unpacked(code: int) -> tuple[int, ...]:
    return tuple((code - COLOR).to_bytes(3)) if COLOR <= code < COLOR + (1 << 24) else (code,)


def as_color(code: int) -> int:
    """A grey level's colour. Any other code stays."""
    return COLOR + code * 0x010101 if 0 <= code < 256 else code


def shown(code: int) -> str:
    """As a job's `classes` takes it."""
    return f"#{code - COLOR:06x}" if len(unpacked(code)) == 3 else str(code)


def counted(codes: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The distinct codes in order, and each one's pixels. A mask is mostly runs, so only those are sorted."""
    flat = codes.ravel("K")
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    present, places = np.unique(flat[starts], return_inverse=True)
    return present, np.bincount(places, np.diff(starts, append=len(flat))).astype(np.int64)


def read(data: bytes, rank: int | None, orientation: str | None, limit: int) -> LabelFile:
    """With no `rank`, it is whatever the file holds."""
    with reporting_damage():
        found = _read(data, rank, orientation, limit)
    *sides, channels = found.values.shape
    is_color = channels == 3 and len(sides) == 2 and found.values.dtype == np.uint8
    if len(sides) not in ([rank] if rank else [2, 3]) or not (channels == 1 or is_color):
        raise InputError(
            f"its shape is {[*sides, channels]}; expected {rank or '2 or 3'} axes and one channel"
        )
    return found


def _read(data: bytes, rank: int | None, orientation: str | None, limit: int) -> LabelFile:
    kind = formats.sniff(data)
    if kind == "npy":
        return LabelFile(_array(npy.read(data), rank, limit))
    if kind in formats.VOLUMES:
        from tapwise_export.media.codecs import volumes  # nibabel is slow to import

        volume = volumes.read(data, kind, orientation, limit)
        return LabelFile(volume.values, nifti=volume.nifti)
    if kind not in formats.PICTURES:
        raise InputError(f"it is {kind or 'of an unknown format'}; a label is a picture, NIfTI or .npy")
    image = photos.open_within(data, kind, limit)
    is_lossy = _is_lossy(image, kind, data)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "P":
        indices, listed = np.asarray(image), np.array(image.getpalette() or (), np.uint8).reshape(-1, 3)
        unlisted = max(0, int(indices.max()) + 1 - len(listed))
        return LabelFile(indices[..., None], palette=np.pad(listed, [(0, unlisted), (0, 0)]))
    if image.mode == "1":
        return LabelFile((np.asarray(image) != 0).view(np.uint8)[..., None], is_one_bit=True)
    if len(image.getbands()) == 1:
        return LabelFile(np.asarray(image)[..., None], is_lossy)
    colors = np.asarray(image.convert("RGB"))
    if "A" in image.getbands() and colors.min() == colors.max() and len(set(image.getextrema()[-1])) > 1:
        raise InputError("its content is in its transparency alone; save it as a grey picture")
    return LabelFile(colors[..., :1] if (colors == colors[..., :1]).all() else colors, is_lossy)


def _array(values: NDArray[Any], rank: int | None, limit: int) -> NDArray[Any]:
    check_size(values.shape, limit)
    if values.dtype.kind not in "buif":
        raise InputError(f"its values are {values.dtype}, and not plain numbers")
    rank = rank or (3 if values.ndim > 3 or (values.ndim == 3 and min(values.shape) > 4) else 2)
    values = values[0] if values.ndim == rank + 1 and len(values) == 1 else values
    return values[..., None] if values.ndim == rank else values


def _is_lossy(image: Any, kind: str, data: bytes) -> bool:
    if kind == "tiff":
        return "jpeg" in image.info.get("compression", "")
    if kind == "webp":  # its first picture chunk says, whatever metadata comes before
        return b"VP8L" not in data.partition(b"VP8 ")[0]
    return kind in ("jpeg", "heif", "avif")

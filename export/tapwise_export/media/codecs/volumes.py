"""Reads and writes NIfTI, through nibabel."""

import gzip
import io
import logging
import zlib
from contextlib import suppress
from typing import Any

import nibabel
import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from tapwise_export.media.picture import Header, Picture, check_size
from tapwise_lowering.errors import InputError

_MAX_HEADER = 16 << 20

logging.getLogger("nibabel.global").setLevel(logging.ERROR)  # it prints each header field that it mends


def header(data: bytes, kind: str, orientation: str | None, limit: int) -> Header:
    image, shape, _ = _open(data, kind, limit)
    return header_of(image, shape[3], orientation)


def read(data: bytes, kind: str, orientation: str | None, limit: int) -> Picture:
    image, shape, stream = _open(data, kind, limit)
    values = np.asarray(image.dataobj, np.float32).reshape(shape)
    stream.read(1 << 16)  # gzip checks its sum at the end
    return picture_of(values, image, kind, orientation)


def channels_in(head: bytes) -> int | None:
    """From a file's first kilobytes, if they hold a NIfTI header."""
    try:
        head = zlib.decompressobj(wbits=31).decompress(head, 540) if head[:1] == b"\x1f" else head
        family = _family(head).header_class
        return int(np.prod(family(head[: family.sizeof_hdr], check=False).get_data_shape()[3:]))
    except (zlib.error, InputError, nibabel.wrapstruct.WrapStructError):
        return None  # reading the file will say what is wrong with it


def geometry(sides: tuple[int, ...], affine: NDArray[Any]) -> Any:
    """An image with no voxels, for a scan that did not come as NIfTI."""
    image = nibabel.Nifti1Image(np.broadcast_to(np.uint8(0), sides), affine)
    image.set_qform(affine, "scanner")
    image.set_sform(affine, "scanner")
    image.header.set_xyzt_units("mm")
    return image


def header_of(image: Any, channels: int, orientation: str | None) -> Header:
    stored, axes = (*image.shape, 1, 1), _axes(image, orientation)
    # The stored values, their scaling in float64, and the result.
    return Header(tuple(stored[a] for a in axes), channels, 12 * channels, _spacing(image, orientation))


def picture_of(values: NDArray[Any], image: Any, kind: str, orientation: str | None) -> Picture:
    if orientation:
        values = orientations.apply_orientation(values, _turn(image, orientation))
    return Picture(values, 1, kind, image, _spacing(image, orientation))


def oriented_affine(image: Any, orientation: str | None) -> NDArray[Any]:
    """Of the voxels as `picture_of` turns them."""
    turn = orientations.inv_ornt_aff(_turn(image, orientation), (*image.shape, 1, 1)) if orientation else None
    return np.asarray(image.affine if turn is None else image.affine @ turn)


def _axes(image: Any, orientation: str | None) -> list[int]:
    """The stored axis that each of the model's axes is."""
    return np.argsort(_turn(image, orientation)[:, 0]).tolist() if orientation else [0, 1, 2]


def _spacing(image: Any, orientation: str | None) -> tuple[float, ...]:
    return tuple(nibabel.affines.voxel_sizes(image.affine)[_axes(image, orientation)].tolist())


def _family(head: bytes) -> Any:
    if not (head.startswith(b"n+2", 4) or head.startswith(b"n+1", 344)):
        raise InputError("it is gzip, but what it holds is not a single-file NIfTI")
    return nibabel.Nifti2Image if head.startswith(b"n+2", 4) else nibabel.Nifti1Image


def _open(data: bytes, kind: str, limit: int) -> tuple[Any, tuple[int, ...], Any]:
    """The image, its shape with channels last, and its stream. No voxel is read yet."""
    stream: Any = gzip.GzipFile(fileobj=io.BytesIO(data)) if kind == "nii.gz" else io.BytesIO(data)
    family = _family(head := stream.read(540))
    if family.header_class(head[: family.header_class.sizeof_hdr], check=False)["vox_offset"] > _MAX_HEADER:
        raise InputError(f"its header is over the limit of {_MAX_HEADER} bytes")
    stream.seek(0)
    image = family.from_stream(stream)
    shape = (*image.shape, 1, 1)
    channels = int(np.prod(shape[3:], dtype=object))
    check_size(shape[:3], limit, channels)
    if image.get_data_dtype().kind not in "iuf":
        raise InputError(f"its voxels are {image.get_data_dtype()}, and not plain numbers")
    return image, (*shape[:3], channels), stream


def as_stored(values: NDArray[Any], source: Any, orientation: str) -> NDArray[Any]:
    """Back from the model's orientation to the file's."""
    turned: NDArray[Any] = orientations.apply_orientation(values, _turn(source, orientation, back=True))
    return turned


def _turn(image: Any, orientation: str, back: bool = False) -> Any:
    ends = orientations.io_orientation(image.affine), orientations.axcodes2ornt(orientation)
    return orientations.ornt_transform(*(ends[::-1] if back else ends))


def write(values: NDArray[Any], source: Any, is_labels: bool, compress: bool) -> bytes:
    """With the source's geometry. At another size, the voxels cover the same space."""
    image = (type(source) if source else nibabel.Nifti1Image)(values, None if source else np.eye(4))
    if source:
        steps = np.divide((*source.shape, 1, 1)[:3], values.shape[:3])
        rescale = nibabel.affines.from_matvec(np.diag(steps), (steps - 1) / 2)
        image.header.set_zooms((*(steps * source.header["pixdim"][1:4]), *[1] * (values.ndim - 3)))
        image.header["xyzt_units"] = source.header["xyzt_units"] & 7  # of space, and not of time
        for form in ("qform", "sform"):
            with suppress(ValueError):  # a broken quaternion, which the sform then stands in for
                affine, code = getattr(source, f"get_{form}")(coded=True)
                if code:
                    getattr(image, f"set_{form}")(affine @ rescale, int(code))
    if is_labels:
        image.header.set_intent("label")
    data: bytes = image.to_bytes()
    return gzip.compress(data, compresslevel=1, mtime=0) if compress else data

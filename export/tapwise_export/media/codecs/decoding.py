"""Any supported file, several that make one case, or an array, as a `Picture` with the model's channels."""

import io
import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tapwise_export.errors import TooLargeError, naming, summary
from tapwise_export.media import formats
from tapwise_export.media.codecs import npy, photos
from tapwise_export.media.picture import Header, Picture, check_size
from tapwise_export.media.processing import Input
from tapwise_lowering.errors import InputError

File: TypeAlias = bytes | NDArray[Any]
Files: TypeAlias = File | Sequence[File]
"""Several are the slices of a DICOM series, or else one for each channel."""

MAX_SLICES = 10_000
AFFINE_TOLERANCE = 1e-2
"""Millimetres. Tools round a header's numbers differently."""
_ZIP_SLACK = 64 << 20
"""For the headers of a series."""


def decode(source: Files, name: str, options: Input, channels: int, limit: int) -> Picture:
    """`options` is completed. An error starts with the name."""
    with naming(name), reporting_damage():
        parts = _parts(source, options, channels, limit)
        if len(parts) == 1:
            picture = _decode(parts[0], options, channels, limit)
        else:
            picture = _stacked([_channel(part, _of_one_channel(options), limit) for part in parts], limit)
        if picture.values.shape[-1] == 1 and len(options.windows) == channels:  # one scan in several windows
            picture = replace(picture, values=np.broadcast_to(picture.values, (*picture.sides, channels)))
        if picture.values.shape[-1] != channels:
            raise InputError(f"it has {picture.values.shape[-1]} channels, and the model takes {channels}")
        if picture.white == 1 and picture.values.dtype.kind in "iu" and not _in_units(options):
            raise InputError(
                f"its values are {picture.values.dtype}, which says nothing of what white is. Save it as "
                "uint8, uint16 or float, or give the processing a window."
            )
        if picture.values.dtype.kind == "f" and not np.isfinite(picture.values).all():
            raise InputError("it holds NaN or infinite values; replace them first")
        if options.spacing and not (picture.spacing and min(picture.spacing) > 0):
            raise InputError("the processing has a spacing, and it gives none of its own; use NIfTI or DICOM")
    return picture


def measure(source: Files, name: str, options: Input, channels: int, limit: int) -> Header:
    """Without decoding. The errors are those that `decode` would find in a header."""
    with naming(name), reporting_damage():
        if isinstance(source, bytes) and formats.sniff(source) == "zip":
            # Its headers are compressed too, so its size stands for them. A voxel mostly takes two bytes.
            size = sum(member.file_size for member in _members(zipfile.ZipFile(io.BytesIO(source)), limit))
            rank = len(options.size or ())
            return Header((math.ceil((size / 2 + 1) ** (1 / rank)),) * rank, channels, 12)
        parts = _parts(source, options, channels, limit)
        if len(parts) == 1:
            return _measure(parts[0], options, channels, limit)
        headers = [_measure(part, _of_one_channel(options), 1, limit) for part in parts]
        largest = max(headers, key=lambda header: np.prod(header.sides, dtype=float))
        return largest._replace(channels=channels, decoding_bytes=largest.decoding_bytes + 8 * channels)


@contextmanager
def reporting_damage() -> Iterator[None]:
    """A decoder reports damage with errors of many types."""
    try:
        yield
    except (InputError, TooLargeError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"it is damaged or cut short ({summary(error, lines=1)})") from None


def lie_together(first: Picture, second: Picture) -> bool:
    """For two of the same sides: whether their voxels are in the same places, as far as their files say."""
    if first.nifti is None or second.nifti is None:
        return True
    return bool(np.allclose(first.nifti.affine, second.nifti.affine, rtol=0, atol=AFFINE_TOLERANCE))


def _kind(file: File) -> str | None:
    return formats.sniff(file) if isinstance(file, bytes) else "npy"


def _in_units(options: Input) -> bool:
    """Whether the processing takes values as they are, and needs no white."""
    return bool(options.window or options.normalize)


def _of_one_channel(options: Input) -> Input:
    return replace(options, color="gray" if len(options.size or ()) == 2 else None)


def _parts(source: Files, options: Input, channels: int, limit: int) -> list[Sequence[Any]]:
    """The files of each picture that is to be decoded: one, or those of a series."""
    files = [source] if isinstance(source, bytes | np.ndarray) else list(source)
    if len(files) == 1 and isinstance(files[0], bytes) and _kind(files[0]) == "zip":
        files = list(_unzipped(files[0], limit))
    if not files:
        raise InputError(f"it holds no {formats.READABLE} file")
    is_one_each = len(files) == channels and len(options.size or ()) == 2
    if len(files) == 1 or (all(_kind(file) == "dicom" for file in files) and not is_one_each):
        return [files]
    if len(files) != channels:
        raise InputError(f"it is {len(files)} files, one for each channel, and the model takes {channels}")
    return [_unzipped(f, limit) or [f] if isinstance(f, bytes) and _kind(f) == "zip" else [f] for f in files]


def _members(archive: zipfile.ZipFile, limit: int) -> list[zipfile.ZipInfo]:
    members = [each for each in archive.infolist() if not (each.is_dir() or formats.is_hidden(each.filename))]
    most = 4 * limit + _ZIP_SLACK
    if len(members) > MAX_SLICES or sum(member.file_size for member in members) > most:
        raise TooLargeError(
            f"it holds over {MAX_SLICES:,} files or {most:,} bytes; --max-pixels sets the size"
        )
    return sorted(members, key=lambda member: member.filename)


def _unzipped(data: bytes, limit: int) -> list[bytes]:
    """Its DICOM files, or else its other pictures by name. A series often comes with previews."""
    archive, files = zipfile.ZipFile(io.BytesIO(data)), list[bytes]()
    for member in _members(archive, limit):
        try:
            with archive.open(member) as stream:
                files.append(stream.read(member.file_size + 1))
        except Exception as error:  # without its message, which has the file's name and so maybe a patient's
            raise InputError(f"a file in it is damaged or encrypted ({type(error).__name__})") from None
    others = (*formats.PICTURES, *formats.VOLUMES, "npy")
    return [f for f in files if _kind(f) == "dicom"] or [f for f in files if _kind(f) in others]


def _channel(files: Sequence[Any], options: Input, limit: int) -> Picture:
    if _kind(files[0]) in formats.PICTURES and _measure(files, options, 1, limit).channels > 2:
        raise InputError("several files make one case only as its channels, and these are colour pictures")
    return _decode(files, options, 1, limit)


def _stacked(pictures: list[Picture], limit: int) -> Picture:
    first = pictures[0]
    for number, other in enumerate(pictures):
        if other.sides != first.sides:
            sizes = ["×".join(map(str, each.sides)) for each in (other, first)]
            raise InputError(f"its channel {number} has the size {sizes[0]}, and channel 0 has {sizes[1]}")
        if not lie_together(first, other):
            raise InputError(f"its channel {number} has another affine than channel 0; register them first")
        if other.white != first.white:
            raise InputError(f"its channel {number} has another bit depth than channel 0")
    check_size(first.sides, limit, len(pictures))
    return replace(first, values=np.moveaxis(np.stack([each.values[..., 0] for each in pictures]), 0, -1))


def _checked_kind(files: Sequence[Any], options: Input, channels: int) -> str:
    kind, rank = _kind(files[0]), len(options.size or ())
    if kind in formats.PICTURES and (rank == 3 or options.color is None):
        raise InputError(f"it is a picture, and the model takes {rank}-d arrays of {channels} channels")
    if kind in formats.VOLUMES and rank == 2:
        raise InputError("it is a volume, and the model takes 2-d pictures")
    if kind == "video":
        raise InputError(
            "it is a video, which `tapwise run`, `tapwise infer` and `predict_files` take by name"
        )
    if kind is None or kind == "zip":
        found = "of an unknown format" if any(files) else "empty"
        raise InputError(f"it is {found}; expected {formats.READABLE}")
    return kind


def _decode(files: Sequence[Any], options: Input, channels: int, limit: int) -> Picture:
    kind = _checked_kind(files, options, channels)
    if kind == "npy":
        return _array(_channels_last(files[0], options, channels, limit), options)
    if kind in formats.PICTURES:
        return photos.read(files[0], kind, str(options.color), limit)
    from tapwise_export.media.codecs import dicom, volumes  # nibabel is slow to import

    if kind in formats.VOLUMES:
        return volumes.read(files[0], kind, options.orientation, limit)
    if len(options.size or ()) == 3:
        return dicom.read_volume(files, options.orientation, limit)
    return dicom.read_picture(files, options.color, _in_units(options), limit)


def _measure(files: Sequence[Any], options: Input, channels: int, limit: int) -> Header:
    kind = _checked_kind(files, options, channels)
    if kind == "npy":
        return Header(_channels_last(files[0], options, channels, limit).shape[:-1], channels, 8 * channels)
    if kind in formats.PICTURES:
        return photos.header(files[0], kind, str(options.color), limit)
    from tapwise_export.media.codecs import dicom, volumes

    if kind in formats.VOLUMES:
        return volumes.header(files[0], kind, options.orientation, limit)
    return dicom.header(files, len(options.size or ()), options.orientation, limit)


def _channels_last(file: File, options: Input, channels: int, limit: int) -> NDArray[Any]:
    """A view of an array, or of a .npy file."""
    values = npy.read(file) if isinstance(file, bytes) else file
    rank, shape = len(options.size or ()), list(values.shape)
    if values.dtype.kind not in "buif":
        raise InputError(f"its values are {values.dtype}, and not plain numbers")
    if values.ndim == rank + 2 and shape[0] == 1:
        values = values[0]
    counts = (1, 3, 4) if options.color and rank == 2 else (channels,)
    if values.ndim == rank:
        values = values[..., None]
    elif values.ndim != rank + 1 or (values.shape[0] in counts) == (values.shape[-1] in counts):
        raise InputError(
            f"its shape is {shape}; expected {rank} spatial axes, with {channels} channels first or last"
        )
    elif values.shape[0] in counts:
        values = np.moveaxis(values, 0, -1)
    check_size(values.shape[:-1], limit, values.shape[-1])
    return values


def _array(values: NDArray[Any], options: Input) -> Picture:
    is_flat = values.ndim == 3
    white = {"uint8": 255, "uint16": 65535}.get(values.dtype.name, 1) if is_flat else 1
    values = values.astype(
        values.dtype.name if is_flat and values.dtype.kind in "iu" else np.float32, copy=False
    )
    if options.color and is_flat:
        values = photos.recolored(values, options.color, white)
    return Picture(values, white, "npy")

"""Reads a DICOM image or series, through pydicom.

Only the tags of pixels and geometry are parsed, so the patient's record reaches no result, message or log.
Messages count slices rather than name their files, since a file may be named after its patient.
"""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapwise_export.media.codecs import extras, photos, volumes
from tapwise_export.media.picture import Header, Picture, check_size
from tapwise_lowering.errors import InputError

_PIXEL_TAGS = """Rows Columns NumberOfFrames SamplesPerPixel PhotometricInterpretation PlanarConfiguration
    BitsAllocated BitsStored PixelRepresentation RescaleSlope RescaleIntercept ModalityLUTSequence
    ExtendedOffsetTable ExtendedOffsetTableLengths PixelData FloatPixelData DoubleFloatPixelData"""
_GEOMETRY_TAGS = """SeriesInstanceUID ImagePositionPatient ImageOrientationPatient PixelSpacing
    ImagerPixelSpacing SliceThickness SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence"""
_PALETTE_TAGS = [
    f"{c}PaletteColorLookupTable{p}" for c in ("Red", "Green", "Blue") for p in ("Descriptor", "Data")
]
_TAGS = [*_PIXEL_TAGS.split(), *_GEOMETRY_TAGS.split(), *_PALETTE_TAGS]
_GROUPS = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
}
"""Where a file of many frames keeps each tag."""
_DEFLATED = b"1.2.840.10008.1.2.1.99"
_SLACK = 0.05
"""How far a slice may lie from its place on an even grid, as a share of the step. Scanners round."""
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_CONVERT = "Resample it to an even grid and save it as NIfTI, as dcm2niix does."


class _Slice(NamedTuple):
    file: Any
    frame: int

    def get(self, keyword: str) -> NDArray[Any] | None:
        own = self.file.get("PerFrameFunctionalGroupsSequence", [])[self.frame : self.frame + 1]
        groups = [*own, *self.file.get("SharedFunctionalGroupsSequence", [])]
        places = [
            *(item for group in groups for item in group.get(_GROUPS.get(keyword, keyword), [])),
            self.file,
        ]
        found = next(
            (place[keyword] for place in places if keyword in place and not place[keyword].is_empty), None
        )
        return None if found is None else np.array(found.value, np.float64)

    def need(self, keyword: str) -> NDArray[Any]:
        if (found := self.get(keyword)) is None:
            raise InputError(f"a slice has no {keyword}, so its place in the volume is unknown")
        return found


def header(files: Sequence[bytes], rank: int, orientation: str | None, limit: int) -> Header:
    slices = _slices(files, rank, limit)
    if rank == 3:
        return volumes.header_of(_ordered(slices)[1], 1, orientation)
    first = slices[0].file
    return Header((first.Rows, first.Columns), first.SamplesPerPixel, 24, _pixel_spacing(slices[0]))


def read_volume(files: Sequence[bytes], orientation: str | None, limit: int) -> Picture:
    """[columns, rows, slices, 1], as ITK and NIfTI converters order it."""
    slices, image = _ordered(_slices(files, 3, limit))
    if slices[0].file.PhotometricInterpretation not in ("MONOCHROME1", "MONOCHROME2"):
        raise InputError("its slices are in colour, and a volume must be grey")
    values = np.empty(image.shape[::-1], np.float32)
    for plane, each in zip(values, slices, strict=True):
        plane[:] = _rescaled(_stored(each), each)
    return volumes.picture_of(values.T[..., None], image, "dicom", orientation)


def read_picture(files: Sequence[bytes], color: str | None, in_units: bool, limit: int) -> Picture:
    """With `in_units`, grey values are the modality's own. Otherwise the stored bits span black to white."""
    from pydicom.pixels.processing import apply_color_lut

    (only,) = _slices(files, 2, limit)
    values, white = _stored(only), 2 ** only.file.get("BitsStored", 1) - 1
    if only.file.PhotometricInterpretation == "PALETTE COLOR":
        values = apply_color_lut(values, only.file)
        white = np.iinfo(values.dtype).max
    elif values.ndim == 2:
        rescaled = _rescaled(values, only).astype(np.float32)
        if values.dtype.kind != "u" or values.itemsize > 2 or not np.array_equal(rescaled, values):
            if not in_units:
                raise InputError(
                    "its values are signed or rescaled, as CT's are, which says nothing of what white is. "
                    "Give the processing a window, or normalize: zscore."
                )
            values, white = rescaled, 1
        values = values[..., None]
    values = photos.recolored(values, color, white) if color else values
    return Picture(values, white, "dicom", spacing=_pixel_spacing(only))


def _slices(files: Sequence[bytes], rank: int, limit: int) -> list[_Slice]:
    extras.require("pydicom", "medical", "DICOM")
    opened = list(map(_open, files))
    # An export also holds an index and reports, which have no image.
    if not (images := [file for file in opened if "Rows" in file]):
        raise InputError("it is DICOM, but holds no image")
    if (count := len({_series(file) for file in images})) > 1:
        raise InputError(f"it mixes {count} DICOM series; give each a folder or a zip of its own")
    if len({(file.Rows, file.Columns) for file in images}) > 1:
        raise InputError("its slices are of different sizes; leave out any scout or localizer image")
    frames = [int(file.get("NumberOfFrames") or 1) for file in images]
    check_size((images[0].Rows, images[0].Columns, sum(frames))[: 2 + (sum(frames) > 1)], limit)
    if rank == 2 and sum(frames) > 1:
        raise InputError(f"it is a volume of {sum(frames)} slices, and the model takes 2-d pictures")
    return [_Slice(file, frame) for file, count in zip(images, frames, strict=True) for frame in range(count)]


def _open(data: bytes) -> Any:
    import pydicom

    if _DEFLATED in data[:1024]:  # pydicom would inflate all of it, whatever its size, to reach the header
        raise InputError("it is deflated DICOM, which is not read; save it uncompressed or as JPEG-LS")
    file = pydicom.dcmread(io.BytesIO(data), specific_tags=_TAGS, force=True)
    if "TransferSyntaxUID" not in file.file_meta:  # an old file, with no preamble
        is_implicit = file.original_encoding[0]
        syntaxes = pydicom.uid.ExplicitVRLittleEndian, pydicom.uid.ImplicitVRLittleEndian
        file.file_meta.TransferSyntaxUID = syntaxes[bool(is_implicit)]
    return file


def _series(file: Any) -> bytes:
    """Unparsed, since pydicom quotes in a warning any id that breaks the standard, as many do."""
    return bytes(getattr(file.get_item("SeriesInstanceUID"), "value", None) or b"").rstrip(b"\0 ")


def _pixel_spacing(only: _Slice) -> tuple[float, ...] | None:
    found = only.get("PixelSpacing")
    found = only.file.get("ImagerPixelSpacing") if found is None else found
    return None if found is None else tuple(map(float, found))


def _ordered(slices: list[_Slice]) -> tuple[list[_Slice], Any]:
    """By position along their normal, and the geometry of the volume that they make."""
    for keyword in ("ImageOrientationPatient", "PixelSpacing"):
        if np.ptp([each.need(keyword) for each in slices], axis=0).max() > 1e-3:
            raise InputError(f"its slices differ in {keyword}; leave out any scout or localizer image")
    first = slices[0]
    across, down = first.need("ImageOrientationPatient").reshape(2, 3)
    normal, (row_step, column_step) = np.cross(across, down), first.need("PixelSpacing")
    slices = sorted(slices, key=lambda each: float(each.need("ImagePositionPatient") @ normal))
    positions = np.array([each.need("ImagePositionPatient") for each in slices])
    if len(slices) > 1:
        step = _even_step(positions - positions[0], normal, min(row_step, column_step))
    else:
        step = float(first.get("SliceThickness") or 1)
    affine = np.eye(4)
    affine[:3] = np.stack([across * column_step, down * row_step, normal * step, positions[0]], 1)
    return slices, volumes.geometry((first.file.Columns, first.file.Rows, len(slices)), _LPS_TO_RAS @ affine)


def _even_step(offsets: NDArray[Any], normal: NDArray[Any], pixel: float) -> float:
    heights = offsets @ normal
    steps, step = np.diff(heights), float(heights[-1] / (len(heights) - 1))
    if steps.min() < 1e-3:
        raise InputError(
            f"{np.count_nonzero(steps < 1e-3)} of its {len(heights)} slices lie where another does, as with "
            "copies, echoes or time points; keep one slice for each position"
        )
    if np.abs(heights - step * np.arange(len(heights))).max() > _SLACK * step:
        odd = int(np.abs(steps - np.median(steps)).argmax())
        raise InputError(
            f"its slices are unevenly spaced: there is a gap of {steps[odd]:.3g} mm after slice {odd + 1}, "
            f"where most are {np.median(steps):.3g} mm apart. Is a slice missing? {_CONVERT}"
        )
    if (sideways := np.linalg.norm(offsets - np.outer(heights, normal), axis=1).max()) > pixel / 2:
        tilt = np.degrees(np.arctan2(sideways, heights[-1]))
        raise InputError(f"its slices are sheared, as by a gantry tilt of {tilt:.1f}°. {_CONVERT}")
    return step


def _stored(each: _Slice) -> NDArray[Any]:
    """With black lowest, and colour as RGB."""
    from pydicom.pixels.utils import pixel_array

    values: NDArray[Any] = pixel_array(each.file, index=each.frame)
    if each.file.PhotometricInterpretation == "MONOCHROME1":  # mirrored within the stored bits, as ITK does
        values = (2**each.file.BitsStored - 1 if values.dtype.kind == "u" else -1) - values
    return values


def _rescaled(values: NDArray[Any], each: _Slice) -> NDArray[Any]:
    from pydicom.pixels.processing import apply_modality_lut

    if each.file.get("ModalityLUTSequence"):
        return apply_modality_lut(values, each.file)
    slope, intercept = each.get("RescaleSlope"), each.get("RescaleIntercept")
    return np.asarray(values * float(slope or 1) + float(intercept or 0))

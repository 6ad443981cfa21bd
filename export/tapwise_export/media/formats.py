"""The kinds of file that go in and come out."""

from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from tapwise_lowering.errors import InputError

MAX_PIXELS = 160_000_000
"""Pixels or voxels of one input, by default."""

NO_PROCESSING = (
    "this model has no processing, so it takes tensors and not files. Export it again with --processing FILE "
    '(processing=), where FILE holds, say, {"input": {"fit": "resize"}, "output": {"kind": "classes"}}.'
)


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    media_type: str


FORMATS = {
    "png": Format((".png",), "image/png"),
    "jpeg": Format((".jpg", ".jpeg", ".jpe", ".jfif"), "image/jpeg"),
    "webp": Format((".webp",), "image/webp"),
    "tiff": Format((".tif", ".tiff"), "image/tiff"),
    "npy": Format((".npy",), "application/x-npy"),
    "nii.gz": Format((".nii.gz",), "application/gzip"),
    "nii": Format((".nii",), "application/x-nifti"),
    "json": Format((".json",), "application/json"),
}
"""What a result can be written as."""
PICTURES = ("png", "jpeg", "webp", "tiff", "heif", "avif", "bmp", "gif")
VOLUMES = ("nii.gz", "nii")
READABLE = "JPEG, PNG, WebP, TIFF, HEIC, AVIF, BMP, GIF, NIfTI, DICOM or .npy"
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
VIEWS = ("png", "jpeg", "webp", "tiff", "npy")
"""What an overlay or a colour map can be written as."""
View = Literal["overlay", "colormap"]
"""A result drawn to be looked at: on its photo, or alone."""

_SUFFIXES = {name: known.suffixes for name, known in FORMATS.items()} | {
    "heif": (".heic", ".heif", ".hif"),
    "avif": (".avif",),
    "bmp": (".bmp",),
    "gif": (".gif",),
    "dicom": (".dcm", ".dicom", ".ima"),
}
_MAGIC = {
    # First, since its preamble may be another format's header. An old file starts with its first tag.
    "dicom": ((128, b"DICM"), (0, b"\x08\0\0\0"), (0, b"\x08\0\x05\0"), (0, b"\x08\0\x08\0")),
    "png": ((0, b"\x89PNG"),),
    "jpeg": ((0, b"\xff\xd8\xff"),),
    "webp": ((8, b"WEBP"),),
    "tiff": ((0, b"II*\0"), (0, b"MM\0*"), (0, b"II+\0"), (0, b"MM\0+")),
    "npy": ((0, b"\x93NUMPY"),),
    "nii.gz": ((0, b"\x1f\x8b"),),
    "nii": ((344, b"n+1\0"), (4, b"n+2\0")),
    "zip": ((0, b"PK\x03\x04"),),
    "video": ((0, b"\x1a\x45\xdf\xa3"), (8, b"AVI "), (4, b"moov"), (4, b"mdat"), (4, b"wide")),
    "gif": ((0, b"GIF8"),),
    "bmp": ((0, b"BM"),),
}
# HEIC, AVIF and MP4 share one container. The brands in its first box tell them apart.
_BRANDS = {"avif": (b"avif", b"avis"), "heif": (b"heic", b"heix", b"hevc", b"mif1", b"msf1")}


def sniff(data: bytes) -> str | None:
    """By content, since names and Content-Types are often wrong."""
    if data[:1] in (b"{", b"["):
        return None
    marked = (name for name, marks in _MAGIC.items() if any(data.startswith(m, at) for at, m in marks))
    if (found := next(marked, None)) is None and data.startswith(b"ftyp", 4):
        brands = data[8 : min(int.from_bytes(data[:4]), 256)]
        return next((name for name, own in _BRANDS.items() if any(b in brands for b in own)), "video")
    return found


def split(filename: str) -> tuple[str, str | None]:
    """A file's name without its suffix, and the format that the suffix means."""
    for name, suffixes in _SUFFIXES.items():
        for suffix in suffixes:
            if filename.lower().endswith(suffix):
                return filename[: -len(suffix)], name
    return filename, None


def is_picture(filename: str) -> bool:
    """By its name, a picture or a volume."""
    return split(filename)[1] not in (None, "json")


def is_video(filename: str) -> bool:
    return filename.lower().endswith(VIDEO_SUFFIXES)


def view(overlay: bool, colormap: bool) -> View | None:
    if overlay and colormap:
        raise InputError("ask for an overlay or for a colormap, and not both")
    return "overlay" if overlay else "colormap" if colormap else None


def offered(usual: list[str], view: View | None, kind: str, rank: int) -> list[str]:
    """The formats of a result, or of its view."""
    if view is None:
        return usual
    if rank != 2:
        raise InputError(f"a volume has no {view}; open the result on its scan in a viewer such as 3D Slicer")
    if kind in ("image", "tensor") or (view == "colormap" and usual == ["json"]):
        raise InputError(f"this model's result, of the kind {kind}, has no {view}")
    return list(VIEWS)


def named(text: str) -> str:
    stem, found = split("." + text.strip().removeprefix("."))
    if stem or found is None or found not in FORMATS:
        raise InputError(f"unknown format {text[:40]!r}; expected {', '.join(FORMATS)}")
    return found


def choose(offered: list[str], wanted: str | None, source: str | None) -> str:
    """By default the first on offer, but an array for an array."""
    if wanted is None:
        return "npy" if source == "npy" and offered[0] != "json" else offered[0]
    if wanted not in offered:
        hint = ". An overlay draws it on the photo" * (offered == ["json"] and wanted in PICTURES)
        raise InputError(
            f"this model's result cannot be written as {wanted}; expected {', '.join(offered)}{hint}"
        )
    return wanted


def of_output(filename: str) -> str:
    if (found := split(filename)[1]) is None or found not in FORMATS:
        suffixes = ", ".join(known.suffixes[0] for known in FORMATS.values())
        raise InputError(f"{filename}: the name of a result must end in one of {suffixes}")
    return found


def is_hidden(path: str) -> bool:
    """For a relative path: whether it is an operating system's own, such as macOS adds to a zip."""
    return any(part.startswith(".") or part == "__MACOSX" for part in PurePosixPath(path).parts)

"""Reads and writes pictures, through Pillow."""

import io
import sys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import png
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError

from tapwise_export.errors import TooLargeError
from tapwise_export.media.codecs import tiff
from tapwise_export.media.picture import Header, Picture, check_size, over_limit
from tapwise_lowering.errors import InputError

_IN_PLACE = {"L": "L", "RGB": "RGBX", "RGBA": "RGBA"}
"""Pillow's modes that it can decode into an array of ours, and how it lays each out."""
_END_OF_JPEG = b"\xff\xd9"
# By EXIF orientation: whether the axes are swapped, and then the steps along rows and columns.
_UPRIGHT = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1)}
_UPRIGHT[8] = (1, -1, 1)
_OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}
_LONGEST_SIDE = {"jpeg": 65500, "webp": 16383}
# Higher levels of deflate take four times as long for a tenth less.
_PIXEL_OPTIONS: dict[str, Any] = {
    "png": {"compress_level": 1},
    "jpeg": {"quality": 95},
    "webp": {"lossless": True},
}


def header(data: bytes, kind: str, color: str, limit: int) -> Header:
    image = open_within(data, kind, limit)
    stored = 1 if image.mode in ("1", "L", "P") else 4
    if _is_in_place(image, kind, color):
        peak = stored + 6 * bool(image.info.get("progressive"))  # libjpeg then keeps every coefficient
    else:  # the decoder's own copy, a turned and a converted one, and NumPy's two
        peak = 32 if _is_deep_color(image) else 2 * stored + (4 if image.mode in ("1", "L") else 12)
    return Header(image.size[::-1], len(image.getbands()), peak)


def read(data: bytes, kind: str, color: str, limit: int) -> Picture:
    try:
        return _read(data, kind, color, limit)
    except OSError:
        if kind != "jpeg" or data.endswith(_END_OF_JPEG):
            raise
        # If the marker alone is missing, what stands in its place changes no pixel. libjpeg makes up grey.
        ended, other = (_read(data + fill + _END_OF_JPEG, kind, color, limit) for fill in (b"", b"\xa7" * 64))
        corners = ended.values[:: ended.sides[0] - 1 or 1, :: ended.sides[1] - 1 or 1]
        has_restarts = b"\xff\xdd\x00\x04" in data
        if not np.array_equal(ended.values, other.values) or (
            has_restarts and (corners == 128).all(-1).any()
        ):
            raise
        return ended


def _read(data: bytes, kind: str, color: str, limit: int) -> Picture:
    image = open_within(data, kind, limit)
    if _is_deep_color(image):
        return Picture(
            recolored(_deep_color(image, open_within(data, kind, limit)), color, 65535), 65535, kind
        )
    if _is_in_place(image, kind, color):
        pixels = _decoded_in_place(image)
        words = pixels if pixels.shape[-1] == 4 and color != "rgba" else None
        return Picture(recolored(pixels, color, 255), 255, kind, words=words)
    stored = tiff.Samples.of(image) if kind == "tiff" else None
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")) or (stored and stored.is_signed):
        values = np.asarray(image)
        values = values.astype(values.dtype.name)  # in this machine's byte order
        values, white = stored.meant(values) if stored else (values, 65535 if values.itemsize == 2 else 1)
        return Picture(recolored(values[..., None], color, white), white, kind)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        profile, screen = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, profile, screen, outputMode="RGB")
    if image.mode == "P":
        image = image.convert("RGBA")
    is_grey = color == "gray" or (image.mode in ("1", "L") and color != "rgba")
    mode = "L" if is_grey else "RGBA" if color == "rgba" else "RGB"
    values = np.asarray(image if image.mode == mode else image.convert(mode))
    return Picture(recolored(values.reshape(*values.shape[:2], -1), color, 255), 255, kind)


def _is_in_place(image: Any, kind: str, color: str) -> bool:
    unconverted = {"gray": ("L",), "rgba": ("RGBA",)}.get(color, _IN_PLACE)
    return kind in ("jpeg", "png") and image.mode in unconverted and not _is_deep_color(image)


def _decoded_in_place(image: Any) -> NDArray[Any]:
    """Upright, and with no copy: handing pixels from Pillow to NumPy costs as much as decoding them."""
    layout = _IN_PLACE[image.mode]
    pixels = np.zeros((image.height, image.width, len(layout)), np.uint8)
    image.im = Image.frombuffer(layout, image.size, pixels, "raw", layout, 0, 1).im
    image.load()
    swaps, down, across = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation), (0, 1, 1))
    return (pixels.swapaxes(0, 1) if swaps else pixels)[::down, ::across]


def recolored(values: NDArray[Any], color: str, white: float) -> NDArray[Any]:
    """Grey, RGB or RGBA as another of them, in Pillow's way."""
    has_alpha = values.shape[-1] == 4
    if color == "gray":
        if values.shape[-1] == 1:
            return values
        luma = values[..., :3] @ np.array([[0.299], [0.587], [0.114]], np.float32)
        return np.asarray(luma if values.dtype.kind == "f" else luma.round(), values.dtype)
    rgb = np.broadcast_to(values[..., :3], (*values.shape[:-1], 3))
    if color != "rgba":
        return rgb
    return values if has_alpha else np.concatenate([rgb, np.full_like(rgb[..., :1], white)], -1)


def open_within(data: bytes, kind: str, limit: int) -> Any:
    """The file's one picture, not yet decoded."""
    if kind == "heif":
        import pillow_heif  # slow to import

        pillow_heif.register_heif_opener()
    try:
        image = Image.open(io.BytesIO(data), formats=[kind.upper()])
    except Image.DecompressionBombError:
        most = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        which = over_limit(limit) if limit <= most else f"Pillow's limit of {most:,} pixels; send it as .npy"
        raise TooLargeError(f"it is over {which}") from None
    except UnidentifiedImageError:
        raise ValueError("its header is damaged, or its kind of pixel is not supported") from None
    if kind == "tiff":
        count = tiff.select_page(image)
    else:  # a phone's photo holds extras, such as a depth map
        count = 1 if kind in ("jpeg", "heif") else getattr(image, "n_frames", 1)
    if count > 1:
        raise InputError(f"it has {count} frames or pages; save each as a file of its own")
    check_size(image.size, limit)
    return image


def _is_deep_color(image: Any) -> bool:
    is_color = image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA")
    return is_color and ";16" in _raw_mode(image.tile[0])


def _raw_mode(tile: Any) -> str:
    return str(tile.args if isinstance(tile.args, str) else tile.args[0])


def _deep_color(high: Any, low: Any) -> Any:
    """Pillow keeps the high byte of 16-bit colour. Told the opposite byte order, it keeps the low one."""
    bands, _, order = _raw_mode(low.tile[0]).partition(";")
    other = "RGBA" if bands == "LA" else f"{bands};{_OTHER_BYTE[order]}"
    low.tile = [t._replace(args=other if isinstance(t.args, str) else (other, *t.args[1:])) for t in low.tile]
    upper, lower = (np.asarray(ImageOps.exif_transpose(image)) for image in (high, low))
    return np.bitwise_or(upper.astype(np.uint16) << 8, lower[..., [1, 1, 1, 3]] if bands == "LA" else lower)


def write_map(
    values: NDArray[Any], kind: str, text: Mapping[str, str], palette: Sequence[int] | None = None
) -> bytes:
    """One channel of ids or numbers, with no loss. Only a PNG keeps the text. Runs are what a map repeats."""
    image, info = Image.fromarray(values), PngImagePlugin.PngInfo()
    if palette:
        image.putpalette(palette)
    for key, value in text.items():
        info.add_text(key, value)
    image.save(
        buffer := io.BytesIO(), kind, pnginfo=info, compress_type=zlib.Z_RLE, compression="tiff_adobe_deflate"
    )
    return buffer.getvalue()


def write_pixels(pixels: NDArray[Any], kind: str) -> bytes:
    """Grey, RGB or RGBA. A format that would lose their bit depth is refused."""
    if max(pixels.shape[:2]) > _LONGEST_SIDE.get(kind, 2**31):
        raise InputError(f"{kind} holds at most {_LONGEST_SIDE[kind]} pixels a side; use PNG or TIFF")
    buffer, is_grey, is_deep = io.BytesIO(), pixels.ndim == 2, pixels.dtype == np.uint16
    if is_deep and not is_grey and kind == "png":  # Pillow writes no 16-bit colour
        height, width, channels = pixels.shape
        writer = png.Writer(width, height, greyscale=False, alpha=channels == 4, bitdepth=16, compression=1)
        writer.write_packed(buffer, (row.astype(">u2").tobytes() for row in pixels))
    elif pixels.dtype == np.uint8 or (is_grey and kind == "tiff") or (is_deep and kind == "png"):
        image = Image.fromarray(pixels)
        image = image.convert("RGB") if (kind, image.mode) == ("jpeg", "RGBA") else image
        image.save(buffer, kind, **_PIXEL_OPTIONS.get(kind, {}))
    else:
        better = "PNG or .npy" if is_deep else "TIFF or .npy" if is_grey else ".npy"
        raise InputError(
            f"the result is {pixels.dtype} like its input, which this {kind} would lose; use {better}"
        )
    return buffer.getvalue()

"""Results drawn to be looked at: colours on the photo, boxes, and a legend."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from tapwise_export.media.picture import Picture

# PASCAL VOC's colours: the bits of an id go to red, green and blue in turn, from the top down.
PALETTE = np.array(
    [
        [sum((n >> (3 * place + band) & 1) << (7 - place) for place in range(3)) for band in range(3)]
        for n in range(256)
    ],
    np.uint8,
)
# From dark violet through red to pale yellow, ever lighter, so that it also reads in grey.
_STOPS = np.array([[10, 5, 40], [85, 20, 110], [185, 55, 85], [248, 140, 15], [250, 250, 165]])
_SCALE = np.stack([np.interp(np.linspace(0, 4, 255), range(5), band) for band in _STOPS.T], 1).astype(
    np.uint8
)
_OPACITY = 128
_BACKGROUNDS = ("background", "__background__", "_background_", "bg")
_LONGEST_NAME = 32

Color = tuple[int, ...]
Legend = list[tuple[Color, str]]


class Share(NamedTuple):
    code: int
    name: str
    share: float
    """Of the pixels that have a class."""


class Layer(NamedTuple):
    codes: NDArray[np.uint8]
    colors: NDArray[np.uint8]
    """[256, 3], by code."""
    clear: Sequence[int]
    """The codes through which the photo shows unchanged."""
    legend: Legend
    shares: Sequence[Share] = ()
    """Of each class that occurs, the largest first."""
    span: tuple[float, float] | None = None
    """The numbers that the first and the last colour stand for."""


def of_classes(ids: NDArray[Any], names: Sequence[str] | None) -> Layer:
    """The legend has the classes that occur, the largest first."""
    outside = np.iinfo(ids.dtype).max
    counts: Any = sum(np.bincount(rows.ravel(), minlength=outside + 1) for rows in np.array_split(ids, 64))
    has_background = not names or names[0].lower() in _BACKGROUNDS
    codes = np.append(_code(np.arange(outside)), 255).astype(np.uint8)
    counted = int(counts[:-1].sum())
    shares = [
        Share(int(codes[n]), names[n] if names and n < len(names) else str(n), int(counts[n]) / counted)
        for n in np.argsort(-counts[:-1], kind="stable").tolist()
        if counts[n]
    ]
    clear = [255, *[0] * has_background]
    legend = [(color(each.code), each.name) for each in shares if each.code not in clear]
    return Layer(ids if ids.dtype == np.uint8 else codes[ids], PALETTE, clear, legend, shares)


def of_numbers(values: NDArray[Any]) -> Layer:
    """The picture's own lowest to its highest. NaN stays clear."""
    lowest, highest = float(np.nanmin(values)), float(np.nanmax(values))
    scaled = (values - lowest) * (254 / ((highest - lowest) or 1))
    codes = np.nan_to_num(np.rint(scaled, out=scaled), copy=False, nan=255).astype(np.uint8)
    marks = [(254 * step // 4, lowest + (highest - lowest) * step / 4) for step in range(4, -1, -1)]
    legend: Legend = [(tuple(_SCALE[code].tolist()), f"{value:.4g}") for code, value in marks]
    return Layer(codes, np.vstack([_SCALE, PALETTE[:1]]), [255], legend, span=(lowest, highest))


def with_layer(picture: Picture | None, layer: Layer) -> NDArray[np.uint8]:
    codes = Image.fromarray(layer.codes)
    opacity = codes.point([_OPACITY * (code not in layer.clear) for code in range(256)])
    codes.putpalette(layer.colors.tobytes())
    image = codes.convert("RGB")
    return _with_legend(
        image if picture is None else Image.composite(image, photo(picture), opacity), layer.legend
    )


def with_boxes(picture: Picture, boxes: Sequence[dict[str, Any]]) -> NDArray[np.uint8]:
    image = photo(picture)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(size := _text_size(image))
    for each in reversed(boxes):  # the best on top
        (left, right), (top, bottom), ink = (
            sorted(each["box"][::2]),
            sorted(each["box"][1::2]),
            color(each["index"] + 1),
        )
        pen.rectangle((left, top, right, bottom), outline=ink, width=max(2, size // 6))
        corner, text = (
            (max(left, 0) + 2, max(top - size - 2, 0)),
            f"{_short(each['label'])} {each['score']:.2f}",
        )
        pen.rectangle(pen.textbbox(corner, text, font, stroke_width=2), ink)
        pen.text(corner, text, "black" if sum(ink) > 400 else "white", font)
    return _with_legend(
        image, list(dict.fromkeys((color(each["index"] + 1), each["label"]) for each in boxes))
    )


def with_labels(picture: Picture, labels: Sequence[dict[str, Any]]) -> NDArray[np.uint8]:
    texts = [
        _short(each["label"]) + ("" if each["score"] is None else f" {each['score']:.2f}") for each in labels
    ]
    return _with_legend(photo(picture), [(color(place), text) for place, text in enumerate(texts, 1)], False)


def _code(index: Any) -> Any:
    """Ids past the palette take its colours again, but for those of the background and of no class."""
    return np.where(index < 255, index, 1 + index % 254)


def color(index: int) -> Color:
    return tuple(PALETTE[_code(index)].tolist())


def _short(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."


def _text_size(image: Image.Image) -> int:
    return max(10, min(image.size) // 40)


def photo(picture: Picture) -> Image.Image:
    """In 8-bit RGB. Values with no white of their own, as CT's, span their lowest to their highest."""
    values = picture.values[..., :3] if picture.values.shape[-1] >= 3 else picture.values[..., :1]
    if picture.white != 255 or values.dtype != np.uint8:
        low, high = min(float(values.min()), 0), max(float(values.max()), picture.white)
        values = ((values.astype(np.float32) - low) * (255 / (high - low)) + 0.5).astype(np.uint8)
    elif picture.words is not None:
        values = picture.words
    return Image.fromarray(values[..., 0] if values.shape[-1] == 1 else values).convert("RGB")


def _with_legend(image: Image.Image, legend: Legend, shortens: bool = True) -> NDArray[np.uint8]:
    """At the bottom left, clear of boxes' captions, in at most half of the height. A thumbnail gets none."""
    pen, font = ImageDraw.Draw(image, "RGBA"), ImageFont.load_default(size := _text_size(image))
    line, gap = size * 3 // 2, size // 2
    room = (image.height // 2 - gap) // line
    legend = [(ink, _short(name) if shortens else name) for ink, name in legend]
    if len(legend) > room > 1:
        legend = [*legend[: room - 1], ((0, 0, 0, 0), f"and {len(legend) - room + 1} more")]
    if legend and len(legend) <= room:
        width = size + 3 * gap + max(pen.textlength(name, font) for _, name in legend)
        start = image.height - len(legend) * line - gap
        pen.rectangle((0, start, width, image.height), (255, 255, 255, 215))
        for number, (ink, name) in enumerate(legend):
            top = start + gap + number * line
            pen.rectangle((gap, top, gap + size, top + size), ink)
            pen.text((size + 2 * gap, top), name, "black", font)
    return np.asarray(image)

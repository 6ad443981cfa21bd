"""What a TIFF's tags say of its pages and its numbers, where Pillow leaves that to its caller."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ImageSequence
from PIL import TiffImagePlugin as tags

from tapwise_lowering.errors import InputError

_SUBFILE_TYPE, _REDUCED_OR_MASK = 254, 0b101
_WHITE_IS_ZERO, _BLACK_IS_ZERO = 0, 1
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
_SEPARATE_PLANES = 2

# Pillow has a decoder for these, but lists it for only one byte order or one polarity.
for _order, _deep in ((tags.II, "I;16"), (tags.MM, "I;16B")):
    for _polarity in (_WHITE_IS_ZERO, _BLACK_IS_ZERO):
        tags.OPEN_INFO.setdefault((_order, _polarity, (_UNSIGNED,), 1, (12,), ()), ("I;16", "I;12"))
        tags.OPEN_INFO.setdefault((_order, _polarity, (_UNSIGNED,), 1, (16,), ()), (_deep, _deep))


def select_page(image: Any) -> int:
    """Go to the main page, and count the pages that are no thumbnail of it."""
    pages = [(image.size, image.tag_v2.get(_SUBFILE_TYPE, 0)) for _ in ImageSequence.Iterator(image)]
    width, height = max(size for size, _ in pages)
    main = [
        number
        for number, (size, kind) in enumerate(pages)
        if not kind & _REDUCED_OR_MASK and (2 * size[0] > width + 1 or 2 * size[1] > height + 1)
    ] or [0]
    image.seek(main[0])
    found = image.tag_v2
    if found.get(tags.PLANAR_CONFIGURATION) == _SEPARATE_PLANES:
        if len(image.getbands()) == 1:
            _read_as_one_plane(image)
        elif max(found[tags.BITSPERSAMPLE]) > 8:
            raise InputError("its 16-bit colours are in separate planes; save it interleaved, or as PNG")
    return len(main)


def _read_as_one_plane(image: Any) -> None:
    """For a plane, Pillow keeps one letter of the raw mode, and so loses the bit depth and the polarity."""
    found = image.tag_v2
    polarity, order = found.get(tags.PHOTOMETRIC_INTERPRETATION, 0), found.get(tags.FILLORDER, 1)
    number = found.get(tags.SAMPLEFORMAT, (_UNSIGNED,))
    _, raw_mode = tags.OPEN_INFO[
        found.prefix, polarity, number, order, found.get(tags.BITSPERSAMPLE, (1,)), ()
    ]
    image.tile = [
        t._replace(args=(raw_mode, *t.args[1:])) if t.codec_name == "raw" else t for t in image.tile
    ]


class Samples(NamedTuple):
    bits: int
    number: int
    is_inverted: bool
    is_swapped: bool
    """libtiff gives this machine's byte order, which Pillow allows for only in unsigned 16 bits."""

    @classmethod
    def of(cls, image: Any) -> "Samples":
        """Before the image is decoded."""
        found, tile = image.tag_v2, image.tile[0]
        return cls(
            found.get(tags.BITSPERSAMPLE, (1,))[0],
            found.get(tags.SAMPLEFORMAT, (_UNSIGNED,))[0],
            found.get(tags.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO,
            tile.codec_name == "libtiff" and tile.args[0] in ("I;16BS", "I;32BS", "F;32BF"),
        )

    @property
    def is_signed(self) -> bool:
        return self.number == _SIGNED

    def meant(self, values: NDArray[Any]) -> tuple[NDArray[Any], int]:
        """Pillow's grey values of over 8 bits, or signed ones, with black lowest; and what white is."""
        letter = {_UNSIGNED: "u", _SIGNED: "i", _FLOAT: "f"}[self.number]
        values = values.astype(f"{letter}{-(-self.bits // 8)}", copy=False)
        values = values.byteswap() if self.is_swapped else values
        white = 2**self.bits - 1 if values.dtype == np.uint16 else 1
        return (white - values if self.is_inverted else values), white

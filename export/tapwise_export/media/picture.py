"""A decoded input, and the checks that every reader shares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tapwise_export.errors import TooLargeError
from tapwise_lowering.errors import InputError


@dataclass(frozen=True)
class Picture:
    values: NDArray[Any]
    """[*spatial, channels], upright, with colour as RGB."""
    white: float
    """The value of full intensity: the largest that a picture's bits can hold, and otherwise 1."""
    format: str
    nifti: Any = None
    """The image that it was read from, whose geometry the result takes."""
    spacing: tuple[float, ...] | None = None
    """The distance between two values along each axis, if the file says."""
    words: NDArray[Any] | None = None
    """For RGB in bytes: the same memory, with the unused fourth byte that lets a pixel be read at once."""

    @property
    def sides(self) -> tuple[int, ...]:
        return self.values.shape[:-1]


class Header(NamedTuple):
    """What a file says of itself before it is decoded."""

    sides: tuple[int, ...]
    channels: int
    decoding_bytes: int
    """For each pixel or voxel, at the decoder's peak."""
    spacing: tuple[float, ...] | None = None


def check_size(sides: Sequence[int], limit: int, channels: int = 1) -> None:
    """From the header, before anything is decoded."""
    if min(sides, default=0) < 1 or channels < 1:
        raise InputError(f"it is empty: its size is {'×'.join(map(str, sides))}")
    if math.prod(sides) * -(-channels // 4) > limit:
        raise TooLargeError(f"its size of {'×'.join(map(str, sides))} is over {over_limit(limit)}")


def over_limit(limit: int) -> str:
    return f"the limit of {limit:,} pixels; --max-pixels sets it"

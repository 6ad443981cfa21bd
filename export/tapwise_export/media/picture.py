"""A decoded input, and the checks that every reader shares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from tapwise_export.errors import TooLargeError
from tapwise_lowering.errors import InputError


@dataclass(frozen=True)
class Picture:
    values: NDArray[Any]
    """[*spatial, channels], upright, with colour as RGB."""
    white: float
    """The value of full intensity: 255 or 65535 for a picture's integers, and otherwise 1."""
    format: str
    nifti: Any = None
    """The image that it was read from, whose geometry the result takes."""

    @property
    def sides(self) -> tuple[int, ...]:
        return self.values.shape[:-1]


def check_size(sides: Sequence[int], limit: int, channels: int = 1) -> None:
    """From the header, before anything is decoded."""
    if min(sides, default=0) < 1 or channels < 1:
        raise InputError(f"it is empty: its size is {'×'.join(map(str, sides))}")
    if math.prod(sides) * -(-channels // 4) > limit:
        raise TooLargeError(f"its size of {'×'.join(map(str, sides))} is over {over_limit(limit)}")


def over_limit(limit: int) -> str:
    return f"the limit of {limit:,} pixels; --max-pixels sets it"

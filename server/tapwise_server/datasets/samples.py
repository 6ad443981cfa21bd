"""What a few of a dataset's files hold, noted at its upload: enough to tell a mask from a photo."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tapwise_lowering.errors import TapwiseError
from tapwise_server.datasets import label_files, patterns
from tapwise_server.datasets.label_files import LabelFile
from tapwise_server.datasets.splits import File

_A_FAMILY, _MOST, _MAX_VALUES = 3, 64, 64
_MAX_BYTES, _MAX_PIXELS, _ALL_PIXELS = 32 << 20, 1 << 24, 1 << 27


@dataclass(frozen=True)
class Sample:
    sides: Sequence[int]
    channels: int
    is_lossy: bool
    values: Sequence[Sequence[int]] | None
    """Each distinct pixel, if they are few. Of a lossy file, the darkest and the brightest value."""
    palette: Sequence[Sequence[int]] | None
    is_one_bit: bool

    @property
    def is_mask_like(self) -> bool:
        return not self.is_lossy and self.values is not None and 4 * len(self.values) <= math.prod(self.sides)

    def as_label(self) -> LabelFile | None:
        """A mask with one pixel of each of its values."""
        palette = None if self.palette is None else np.array(self.palette, np.uint8)
        if self.values is None:
            return None
        return LabelFile(np.array([self.values]), self.is_lossy, palette, self.is_one_bit)


def take(splits: Iterable[Sequence[File]], read: Callable[[str, int], bytes]) -> dict[str, Sample]:
    """The first files of the largest families, for as long as the budget lasts."""
    families = sorted((f for files in splits for f in patterns.families(files)), key=lambda f: -len(f.files))
    names = [file.name for n in range(_A_FAMILY) for family in families for file in family.files[n : n + 1]]
    found, room = {}, _ALL_PIXELS
    for name in list(dict.fromkeys(names))[:_MOST]:
        with suppress(TapwiseError):  # a job that uses the file says what is wrong with it
            file = label_files.read(read(name, _MAX_BYTES), None, None, min(room, _MAX_PIXELS))
            *sides, channels = file.values.shape
            palette = None if file.palette is None else file.palette.tolist()
            found[name] = Sample(sides, channels, file.is_lossy, _values(file), palette, file.is_one_bit)
            room -= math.prod(sides)
    return found


def _values(file: LabelFile) -> list[list[int]] | None:
    if file.is_lossy:
        return [[int(file.values.min())], [int(file.values.max())]]
    coarse = file._replace(values=file.values[::8, ::8])  # a photo shows in a few of its pixels
    for each in (coarse, file):
        if not each.holds_whole_numbers or len(codes := label_files.counted(each.codes)[0]) > _MAX_VALUES:
            return None
    return [list(label_files.unpacked(code)) for code in codes.tolist()]

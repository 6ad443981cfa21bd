"""What a few of a dataset's files hold, noted at its upload: enough to tell a mask from a photo."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tapwise_lowering.errors import TapwiseError
from tapwise_server.datasets import label_files, patterns
from tapwise_server.datasets.label_files import LabelFile
from tapwise_server.datasets.splits import File

_A_FAMILY, _MOST, _MAX_BYTES, _MAX_PIXELS, _MAX_VALUES = 3, 64, 16 << 20, 1 << 24, 64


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
        return not self.is_lossy and self.values is not None and 4 * len(self.values) <= np.prod(self.sides)

    def as_label(self) -> LabelFile | None:
        """A mask with one pixel of each of its values."""
        palette = None if self.palette is None else np.array(self.palette, np.uint8)
        if self.values is None:
            return None
        return LabelFile(np.array([self.values]), self.is_lossy, palette, self.is_one_bit)


def take(splits: Iterable[Sequence[File]], read: Callable[[str, int], bytes]) -> dict[str, Sample]:
    families = [family for files in splits for family in patterns.families(files)]
    names = [file.name for n in range(_A_FAMILY) for family in families for file in family.files[n : n + 1]]
    found = {}
    for name in list(dict.fromkeys(names))[:_MOST]:
        with suppress(TapwiseError):  # a job that uses the file says what is wrong with it
            found[name] = _sample(label_files.read(read(name, _MAX_BYTES), None, None, _MAX_PIXELS))
    return found


def _sample(file: LabelFile) -> Sample:
    *sides, channels = file.values.shape
    values = None
    if file.is_lossy:
        values = [[int(file.values.min())], [int(file.values.max())]]
    elif file.holds_whole_numbers and len(codes := label_files.counted(file.codes)[0]) <= _MAX_VALUES:
        values = [list(label_files.unpacked(code)) for code in codes.tolist()]
    palette = None if file.palette is None else file.palette.tolist()
    return Sample(sides, channels, file.is_lossy, values, palette, file.is_one_bit)

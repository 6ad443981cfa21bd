"""Random windows and tiles of a row: the same for an input and for every map that belongs to it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
from jax import ShapeDtypeStruct
from numpy.typing import NDArray

from tapwise_export.format.storage import Arrays
from tapwise_lowering.errors import InputError
from tapwise_server.datasets.jitter import Jitter, Shades
from tapwise_server.datasets.keys import LABEL, VALID
from tapwise_server.datasets.options import Augment
from tapwise_server.datasets.warping import View, Warp

_FLIPS = {"horizontal": -1, "vertical": -2, "depth": -3}


def looks_channels_last(row: Sequence[int]) -> bool:
    """Grounds for asking, and never for deciding."""
    return len(row) in (3, 4) and row[-1] <= 4 < row[0]


@dataclass(frozen=True)
class Windows:
    lead: str
    """The input whose sides the others are whole multiples of."""
    size: tuple[int, ...]
    channels_last: bool
    augment: Augment = field(default_factory=Augment)
    images: Mapping[str, Shades | None] = field(default_factory=dict)
    """The arrays that are interpolated, with their shades if those may change. Others keep exact values."""
    mask: str | None = None
    """The column of class ids, if the labels are a map of them."""
    ignored: int | None = None

    def row(self, whole: Mapping[str, ShapeDtypeStruct]) -> dict[str, ShapeDtypeStruct]:
        """What a window of such a row is. Refuses one that cannot be cut."""
        sides = self._sides(whole[self.lead].shape)
        if any(not 1 <= kept <= side for kept, side in zip(self.size, sides, strict=True)):
            raise InputError(f"augment.crop: {list(self.size)} does not fit within the inputs, {list(sides)}")
        if len(self.size) < 3 and "depth" in self.augment.flip:
            raise InputError("augment.flip: only a volume has a depth")
        for name, like in whole.items():
            own = self._sides(like.shape)
            if (self.augment.flip or self.augment.warps or sides != self.size) and any(
                a % b for a, b in zip(own, sides, strict=False)
            ):
                raise InputError(
                    f"augment: {name!r} has the size {list(own)}, which is no multiple of {list(sides)}"
                )
        views = {name: np.broadcast_to(np.zeros((), a.dtype), a.shape) for name, a in whole.items()}
        cut = self._cut(views, [0] * len(sides))
        if self.augment.warps:
            cut |= {name: np.broadcast_to(True, self._sides(cut[of].shape)) for name, of in self._valid(cut)}
        return {name: ShapeDtypeStruct(array.shape, array.dtype) for name, array in cut.items()}

    def random(self, row: Arrays, random: np.random.Generator) -> Arrays:
        """`row` is left as it is. The order of the draws is fixed, since checkpoints depend on it."""
        sides, augment = self._sides(row[self.lead].shape), self.augment
        starts = random.integers(0, (room := np.subtract(sides, self.size)) + 1)
        turned = [_FLIPS[flip] for flip in augment.flip if random.random() < 0.5]
        jitter = Jitter.random(augment, random)
        centre = self._foreground(row, random) if random.random() < augment.foreground else None
        if augment.warps:
            row = self._warped(row, View.random(augment, sides, self.size, centre, random), jitter)
        else:
            starts = starts if centre is None else (centre - np.divide(self.size, 2)).round().clip(0, room)
            row = self._cut(row, starts.astype(int).tolist())
            row = {name: self._jittered(name, array, jitter) for name, array in row.items()}
        return {
            name: np.flip(array, tuple(axes[axis] for axis in turned))
            if (axes := self._axes(array.ndim))
            else array
            for name, array in row.items()
        }

    def tiles(self, row: Arrays) -> Iterator[Arrays]:
        """Side by side, with the last of each axis moved back to end at the border."""
        sides = zip(self._sides(row[self.lead].shape), self.size, strict=True)
        for starts in product(*([*range(0, side - kept, kept), side - kept] for side, kept in sides)):
            yield self._cut(row, starts)

    def _valid(self, row: Arrays) -> list[tuple[str, str]]:
        """The name of each map of labels, after the name of the array that says which of them count."""
        maps = [name for name, array in row.items() if name.startswith(LABEL) and self._axes(array.ndim)]
        return [(VALID + name.removeprefix(LABEL), name) for name in maps]

    def _foreground(self, row: Arrays, random: np.random.Generator) -> NDArray[Any] | None:
        """A place of a class that is drawn first, so that a small object is shown as often as a large one."""
        ids = self._planes(row[f"{LABEL}{self.mask}"])
        if len(ids) > 1:  # one-hot, with the background first
            ids = ids.argmax(0, keepdims=True)
        places = np.flatnonzero((ids > 0) & (ids != self.ignored))
        if not len(places):
            return None
        classes = ids.ravel()[places]
        place = random.choice(places[classes == random.choice(np.unique(classes))])
        zoom = np.divide(ids.shape[1:], self._sides(row[self.lead].shape))
        return np.asarray(np.add(np.unravel_index(place, ids.shape[1:]), 0.5) / zoom)

    def _warped(self, row: Arrays, view: View, jitter: Jitter) -> Arrays:
        warps = {own: Warp(view, own) for own in {self._sides(array.shape) for array in row.values()} if own}
        warped = dict(row)
        for name, array in row.items():
            if warp := warps.get(self._sides(array.shape)):
                planes, shades = self._planes(array), self.images.get(name)
                planes = warp.linear(planes) if name in self.images else warp.nearest(planes)
                planes = jitter.applied(planes, shades) if shades else planes
                fill = np.asarray(shades.fill if shades else 0, planes.dtype)
                warped[name] = self._like(np.where(warp.inside, planes, fill), array)
        for name, of in self._valid(row):
            if name not in row:
                warped[name] = warps[self._sides(row[of].shape)].inside
        return warped

    def _jittered(self, name: str, array: NDArray[Any], jitter: Jitter) -> NDArray[Any]:
        shades = self.images.get(name)
        return self._like(jitter.applied(self._planes(array), shades), array) if shades else array

    def _planes(self, array: NDArray[Any]) -> NDArray[Any]:
        """[channels, *spatial], whatever other axes the array has."""
        axes = self._axes(array.ndim)
        return np.moveaxis(array, axes, range(-len(axes), 0)).reshape(-1, *self._sides(array.shape))

    def _like(self, planes: NDArray[Any], array: NDArray[Any]) -> NDArray[Any]:
        axes = self._axes(array.ndim)
        others = [side for axis, side in enumerate(array.shape) if axis not in axes]
        if array.dtype == np.uint8 and planes.dtype != np.uint8:
            planes = np.rint(planes).clip(0, 255)
        moved = np.moveaxis(planes.reshape(*others, *planes.shape[1:]), range(-len(axes), 0), axes)
        return moved.astype(array.dtype, copy=False)

    def _axes(self, ndim: int) -> range:
        rank = len(self.size)
        return range(0) if ndim < rank else range(rank) if self.channels_last else range(ndim - rank, ndim)

    def _sides(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(shape[axis] for axis in self._axes(len(shape)))

    def _cut(self, row: Arrays, starts: Sequence[int]) -> Arrays:
        sides = self._sides(row[self.lead].shape)
        if sides == self.size:
            return row
        cut = {}
        for name, array in row.items():
            index: list[Any] = [slice(None)] * array.ndim
            for axis, start, kept, side in zip(
                self._axes(array.ndim), starts, self.size, sides, strict=False
            ):
                zoom = array.shape[axis] // side
                index[axis] = slice(start * zoom, (start + kept) * zoom)
            cut[name] = array[(*index, ...)]
        return cut

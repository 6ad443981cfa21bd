"""From a file to the model's input. These functions are pure, and any thread may call them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tapwise_export.errors import TooLargeError, naming
from tapwise_export.format.storage import Arrays
from tapwise_export.media import fitting
from tapwise_export.media.codecs.decoding import Files, decode, lie_together
from tapwise_export.media.fitting import Fitted
from tapwise_export.media.formats import MAX_PIXELS
from tapwise_export.media.picture import Picture, over_limit
from tapwise_export.media.processing import Input
from tapwise_export.media.resampling.host import HOST
from tapwise_export.media.resampling.resampler import Planes, Resampler
from tapwise_export.media.spec import ProcessingSpec, channels_first, completed_input
from tapwise_export.media.tiling import Tiles
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.graph import TensorSpec
from tapwise_lowering.ir.signature import check_names

Source: TypeAlias = Files | Mapping[str, Files]
"""One case: for a model with several inputs, by their names."""

MAX_GROWTH = 4
"""A resulting image may have this many times the pixel limit."""


@dataclass(frozen=True)
class Preprocessed:
    """The model's inputs for one file, and what `postprocess` needs to know of that file."""

    spec: ProcessingSpec
    name: str
    picture: Picture
    """Of the first input, as is `fitted`, which has any `spacing` applied."""
    fitted: Fitted
    inputs: Arrays
    """With `tiles`, their first batch."""
    tiles_by_input: Mapping[str, Tiles]
    resampler: Resampler

    @property
    def tiles(self) -> Tiles | None:
        return self.tiles_by_input.get(self.spec.x.name)

    def tile_inputs(self, batch: int) -> Arrays:
        return _inputs(self.spec, {name: tiles.batch(batch) for name, tiles in self.tiles_by_input.items()})

    def without_pixels(self) -> "Preprocessed":
        """For a result that needs no overlay. The decoded file is most of what this holds."""
        nothing = np.broadcast_to(np.uint8(0), self.picture.values.shape)
        return replace(self, picture=replace(self.picture, values=nothing, words=None))


def preprocess(
    spec: ProcessingSpec,
    source: Source,
    name: str,
    max_pixels: int = MAX_PIXELS,
    crop_size: Sequence[int] | None = None,
    resampler: Resampler = HOST,
) -> Preprocessed:
    """Decode, fit and normalise. An error starts with `name`.

    Training cuts its own crops: with their `crop_size`, the inputs are one row that is at least as large.
    """
    first: tuple[Picture, Fitted] | None = None
    batches, tiles = dict[str, Planes](), dict[str, Tiles]()
    for x, files, place in by_input(spec, source, name):
        options = spec.inputs[x.name]
        picture = decode(files, place, options, spec.channels_of(x), max_pixels)
        with naming(place):
            if first:
                _check_belongs(picture, options, first[0], spec.input)
        with naming(place, f"with the fit {options.fit}, "):
            spaced = fitting.spaced(picture, options, max_pixels, resampler)
            size = (crop_size or spec.padded(spaced.sides)) if options.fit == "pad" else options.size or ()
            fitted = fitting.fit(spaced, options, size, max_pixels, resampler)
            if not (crop_size or first):
                _check_result(
                    spec, picture, size if options.fit == "tile" else fitted.x.shape[1:], max_pixels
                )
        first = first or (picture, fitted)
        if crop_size:
            batches[x.name] = fitting.padded(fitted.x, crop_size, options, centred=False)[0][None]
        elif options.fit == "tile":
            tiles[x.name] = Tiles(fitted.x, options)
            batches[x.name] = tiles[x.name].batch(0)
        else:
            batches[x.name] = np.broadcast_to(fitted.x, (spec.batch, *fitted.x.shape))
    assert first is not None
    return Preprocessed(spec, name, *first, _inputs(spec, batches), tiles, resampler)


def by_input(spec: ProcessingSpec, source: Source, name: str) -> list[tuple[TensorSpec, Files, str]]:
    """Each input with its files, and what an error calls them."""
    names = list(spec.inputs)
    with naming(name):
        if not isinstance(source, Mapping) and len(names) > 1:
            raise InputError(f"the model has the inputs {names}; give a file for each, by name")
        named = source if isinstance(source, Mapping) else {names[0]: source}
        check_names("input", named, names)
    return [(x, named[x.name], f"{name}: input {x.name!r}" if names[1:] else name) for x in spec.graph.inputs]


def _check_belongs(picture: Picture, options: Input, first: Picture, first_options: Input) -> None:
    """Inputs that are fitted alike show the same scene, as a stereo pair or a picture and its mask do."""
    if (options.fit, options.size) != (first_options.fit, first_options.size) or options.fit == "crop":
        return
    ratios = np.divide(picture.sides, first.sides)
    is_resized = options.fit in ("resize", "letterbox") and picture.nifti is None
    if picture.sides != first.sides and not (is_resized and np.ptp(ratios) <= 0.02 * ratios.max()):
        sizes = ["×".join(map(str, each.sides)) for each in (picture, first)]
        raise InputError(f"its size is {sizes[0]}, and that of {first_options.name!r} is {sizes[1]}")
    if not lie_together(picture, first):
        raise InputError(f"its affine differs from that of {first_options.name!r}; register them first")


def as_sample(options: Input, data: bytes, name: str, input_name: str, like: NDArray[Any]) -> NDArray[Any]:
    """A file as an export's sample, of the shape and dtype of `like`. There is no graph yet to fit it to."""
    options = completed_input(options, input_name, like.shape, like.dtype)
    batch, channels, *size = channels_first(like.shape, options)
    picture = fitting.spaced(decode(data, name, options, channels, MAX_PIXELS), options, MAX_PIXELS)
    if options.fit in ("tile", "pad", "none"):
        # These keep the scale, so the middle of the picture stands for it.
        starts = [max(0, (side - kept) // 2) for side, kept in zip(picture.sides, size, strict=True)]
        picture = replace(picture, values=picture.values[fitting.box(starts, size)], words=None)
        options = replace(options, fit="pad")
    resize_to = options.resize_to if tuple(size) == options.size else None
    options = replace(options, keep_aspect=None, shorter_side=None, resize_to=resize_to)
    x = fitting.fit(picture, options, size, MAX_PIXELS).x
    return as_input(np.broadcast_to(x, (batch, *x.shape)), options.channels_last, like.dtype)


def _check_result(spec: ProcessingSpec, picture: Picture, sides: Sequence[int], max_pixels: int) -> None:
    """That the model takes an input of `sides`, and that its result stays within the limit."""
    if spec.output.kind == "boxes":
        spec.sizes_for(sides)
        return
    growth = math.prod(spec.result_shape(sides)[1:]) / math.prod(sides)
    if spec.task.keeps_scale and math.prod(picture.sides) * growth > MAX_GROWTH * max_pixels:
        raise TooLargeError(f"its result would be over {MAX_GROWTH} times {over_limit(max_pixels)}")


def _inputs(spec: ProcessingSpec, batches: Mapping[str, Planes]) -> Arrays:
    return {
        x.name: as_input(batches[x.name], spec.inputs[x.name].channels_last, x.dtype)
        for x in spec.graph.inputs
    }


def as_input(batch: Planes, channels_last: bool, dtype: Any) -> NDArray[Any]:
    x = np.moveaxis(batch, 1, -1) if channels_last else batch
    return np.ascontiguousarray(np.rint(x).clip(0, 255) if dtype.kind == "u" else x, dtype)

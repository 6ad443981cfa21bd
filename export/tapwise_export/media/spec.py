"""A `processing` held against its model: what is open is filled in, and what cannot work is refused."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tapwise_export.media.cases import Takes
from tapwise_export.media.formats import VOLUMES
from tapwise_export.media.processing import Color, Input, Output, Processing
from tapwise_export.media.tasks import FOR_INTEGERS, TASKS, boxes
from tapwise_export.media.tasks.task import Task
from tapwise_lowering.errors import GuardError, InputError
from tapwise_lowering.ir import guards, signature
from tapwise_lowering.ir.dtypes import is_float
from tapwise_lowering.ir.expressions import axes_in
from tapwise_lowering.ir.graph import Graph, TensorSpec

TILE_BATCH, BATCH_PIXELS = 4, 1 << 21
"""By default, a batch has as many tiles as stay within both."""
COLOR_CHANNELS = {"gray": 1, "rgb": 3, "bgr": 3, "rgba": 4}
USUAL_COLORS: dict[int, Color] = {1: "gray", 3: "rgb", 4: "rgba"}


def channels_first(shape: Sequence[Any], options: Input) -> tuple[Any, ...]:
    return (shape[0], shape[-1], *shape[1:-1]) if options.channels_last else tuple(shape)


def completed_input(options: Input, name: str, shape: Sequence[int], dtype: Any) -> Input:
    """`shape` is the sample's."""
    if len(shape) not in (4, 5) or not (is_float(dtype) or dtype.name == "uint8"):
        raise InputError(
            f"processing needs a float or uint8 input [N, C, H, W] or [N, C, D, H, W], "
            f"but {name!r} is {dtype}{list(shape)}"
        )
    _, channels, *sides = channels_first(shape, options)
    color = options.color or (USUAL_COLORS.get(channels) if len(sides) == 2 else None)
    if color and COLOR_CHANNELS[color] != channels:
        raise InputError(f"processing.input.color is {color}, but the model takes {channels} channels")
    for key in ("mean", "std"):
        _check_count(f"input.{key}", getattr(options, key), channels, "channel")
    _check_count("input.window", options.windows or None, channels, "channel")
    if options.nonzero and not options.normalize:
        raise InputError("processing.input.nonzero says what a z-score counts, so it needs normalize: zscore")
    if (options.longer_side and not options.shorter_side) or (
        options.shorter_side and options.fit != "resize"
    ):
        raise InputError("processing.input: shorter_side is for the fit resize, and longer_side goes with it")
    for key in ("size", "resize_to", "overlap", "spacing"):
        _check_count(f"input.{key}", getattr(options, key), len(sides), "axis")
    size = options.size * (len(sides) // len(options.size)) if options.size else tuple(sides)
    spans = options.range or (0.0, 255.0 if dtype.name == "uint8" else 1.0)
    if options.fit == "crop" and options.resize_to:
        before = options.resize_to * (len(sides) // len(options.resize_to))
        if any(a < b for a, b in zip(before, size, strict=True)):
            raise InputError(
                f"processing.input.resize_to is {list(options.resize_to)}, less than the crop {list(size)}"
            )
    return replace(options, name=name, color=color, size=size, range=spans)


@dataclass(frozen=True)
class ProcessingSpec:
    graph: Graph
    sample_sizes: Mapping[str, int]
    inputs: Mapping[str, Input]
    """In the model's order. The result is in the frame of the first."""
    output: Output

    @classmethod
    def of(cls, processing: Processing, graph: Graph, sample_sizes: Mapping[str, int]) -> "ProcessingSpec":
        names, inputs = [x.name for x in graph.inputs], {}
        signature.check_names("input", processing.inputs or names, names, complete=False)
        signature.check_names("input", [processing.input.name or names[0]], names, complete=False)
        for x in graph.inputs:
            shape = signature.shape_at(x, sample_sizes)
            inputs[x.name] = completed_input(processing.of_input(x.name), x.name, shape, x.dtype)
        first, output = inputs[names[0]], processing.output
        _check_tiled_alike(list(inputs.values()))
        if output.kind == "boxes":
            output = boxes.for_model(output, graph.outputs)
        names = [y.name for y in graph.outputs]
        signature.check_names("output", [name := output.name or names[0]], names, complete=False)
        spec = cls(graph, sample_sizes, inputs, replace(output, name=name, range=output.range or first.range))
        try:
            batch = first.batch or spec._default_batch()
            spec = replace(spec, inputs={name: replace(each, batch=batch) for name, each in inputs.items()})
            spec.sizes_for(spec.size)
        except InputError as error:
            raise InputError(f"processing.input: its size or batch does not fit the model: {error}") from None
        spec._check_output()
        return spec

    @property
    def processing(self) -> Processing:
        return Processing(self.input, self.output, dict(self.inputs) if len(self.inputs) > 1 else None)

    @property
    def input(self) -> Input:
        return self.inputs[self.x.name]

    @property
    def x(self) -> TensorSpec:
        return self.graph.inputs[0]

    @cached_property
    def y(self) -> TensorSpec:
        return next(output for output in self.graph.outputs if output.name == self.output.name)

    @cached_property
    def task(self) -> Task:
        kind = self.output.kind
        return TASKS[kind] if is_float(self.y.dtype) else FOR_INTEGERS.get(kind, TASKS[kind])

    @property
    def size(self) -> tuple[int, ...]:
        return self.input.size or ()

    @property
    def batch(self) -> int:
        return self.input.batch or 1

    @property
    def channels(self) -> int:
        return self.channels_of(self.x)

    def channels_of(self, x: TensorSpec) -> int:
        return int(channels_first(signature.shape_at(x, self.sample_sizes), self.inputs[x.name])[1])

    @cached_property
    def takes(self) -> Takes:
        """What is needed to tell which files make one case."""
        apart = {
            x.name: self.channels_of(x) if self.inputs[x.name].color is None else 1 for x in self.graph.inputs
        }
        return Takes(len(self.size), apart, self.output.kind)

    @property
    def has_one_shape(self) -> bool:
        return all(options.has_one_shape for options in self.inputs.values())

    @cached_property
    def is_spatial(self) -> bool:
        """Whether the result is a map over the input."""
        return not self.task.is_raw and self.output.kind != "boxes" and len(self.result_shape(self.size)) > 1

    @property
    def formats(self) -> list[str]:
        """What the result can be written as, the default first."""
        if not self.is_spatial:
            return ["npy"] if self.task.is_raw else ["json"]
        if len(self.size) == 3:
            return [*VOLUMES, "npy"]
        return [*self.task.picture_formats(self.result_shape(self.size)[0]), "npy"]

    @property
    def parameters(self) -> dict[str, str]:
        """For a served model's metadata."""
        return {"formats": ",".join(self.formats), "takes": json.dumps(self.takes._asdict())}

    def sizes_for(self, sides: Sequence[int], batch: int | None = None) -> dict[str, int]:
        """For the first input at `sides`. Another that is fitted to the same size has them too."""
        shapes = {}
        for x in self.graph.inputs:
            options, channels = self.inputs[x.name], self.channels_of(x)
            own = sides if options.size == self.size else options.size or ()
            rest = (*own, channels) if options.channels_last else (channels, *own)
            shapes[x.name] = (batch or self.batch, *rest)
        return signature.bind(self.graph, shapes)

    def result_shape(self, sides: Sequence[int]) -> tuple[int, ...]:
        """Of one row of the output: [K, *spatial], or [K] for a whole picture."""
        return self._usual_result_shape if tuple(sides) == self.size else self._result_shape(sides)

    @cached_property
    def _usual_result_shape(self) -> tuple[int, ...]:
        return self._result_shape(self.size)

    def _result_shape(self, sides: Sequence[int]) -> tuple[int, ...]:
        y = self.y
        shape = signature.shape_at(y, self.sizes_for(sides))
        if shape[:1] != (self.batch,):
            raise InputError(
                f"processing.output: {y.name!r} is {y.describe()}, which does not start with the batch"
            )
        if len(shape) == len(sides) + 2:
            return channels_first(shape, self.input)[1:]
        return (1, *shape[1:]) if len(shape) in (1, len(sides) + 1) else shape[1:]

    def padded(self, sides: Sequence[int]) -> tuple[int, ...]:
        """The least sides that the model takes, and that are no smaller."""
        axes = channels_first(self.x.shape, self.input)[2:]

        def least(axis: Any, side: int) -> int:
            if not isinstance(axis, str):
                return max(axis, side)
            side = max(side, *(other for name, other in zip(axes, sides, strict=True) if name == axis))
            own = [guard for guard in self.graph.guards if set(axes_in(guard)) == {axis}]
            return next(
                iter(guards.valid_sizes(own, {}, axis, range(side, side + guards.SEARCH_DISTANCE))), side
            )

        found = tuple(map(least, axes, sides))
        try:
            self.sizes_for(found)
        except GuardError:  # such as height == width
            return tuple(least(axis, max(sides)) for axis in axes)
        return found

    def _default_batch(self) -> int:
        axis = self.x.shape[0]
        if not isinstance(axis, str):
            return int(signature.shape_at(self.x, self.sample_sizes)[0])
        tiles = max(1, min(TILE_BATCH, BATCH_PIXELS // math.prod(self.size)))
        wanted = tiles if self.input.fit == "tile" else 1
        valid = not guards.broken(self.graph.guards, {**self.sample_sizes, axis: wanted})
        return wanted if valid else self.sample_sizes[axis]

    def _check_output(self) -> None:
        if self.output.kind == "boxes":
            if self.input.fit == "tile" or len(self.size) != 2:
                raise InputError("processing.output: boxes are for a 2-d picture that is not cut into tiles")
            return
        options, task, y, (planes, *sides) = self.output, self.task, self.y, self.result_shape(self.size)
        problem: str | None
        if self.input.fit == "tile" and len(sides) != len(self.size):
            problem = "tiles need an output that is a map over the input"
        elif task.is_raw:
            return
        elif task.needs_float and not is_float(y.dtype):
            problem = "it must be float"
        elif len(sides) != len(self.size) and (sides or task.needs_map):
            problem = "its axes are neither [N, classes] nor a map over the input"
        else:
            problem = task.problem(options, planes, is_map=bool(sides))
        if problem:
            raise InputError(
                f"processing.output: {y.name!r} is {y.describe()} and its kind {options.kind}, but {problem}"
            )
        for key in ("mean", "std"):
            _check_count(f"output.{key}", getattr(options, key), planes, "channel")


def _check_tiled_alike(inputs: Sequence[Input]) -> None:
    ways = {(each.fit, each.size, each.overlap, each.spacing) for each in inputs}
    if len(ways) > 1 and any(each.fit == "tile" for each in inputs):
        raise InputError("processing.inputs: with tiles, all need the same fit, size, overlap and spacing")


def _check_count(key: str, values: Sequence[Any] | None, count: int, each: str) -> None:
    if values is not None and len(values) not in (1, count):
        raise InputError(
            f"processing.{key}: expected one value, or {count}: one for each {each}; got {list(values)}"
        )

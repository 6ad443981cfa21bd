"""A dataset of files, held against a model: its examples by split, and each one's label at its own size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapwise_export.errors import naming
from tapwise_export.media.codecs.decoding import AFFINE_TOLERANCE, decode
from tapwise_export.media.picture import Picture
from tapwise_export.media.processing import Input
from tapwise_export.media.spec import USUAL_COLORS, ProcessingSpec
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.dtypes import is_float
from tapwise_server.datasets import label_files, layouts, texts
from tapwise_server.datasets.classes import IGNORE, Classes
from tapwise_server.datasets.contents import Contents
from tapwise_server.datasets.examples import Example
from tapwise_server.datasets.label_files import LabelFile
from tapwise_server.datasets.layouts import Layout, Selection
from tapwise_server.datasets.roles import Task, Wanted
from tapwise_server.datasets.sources import Source
from tapwise_server.datasets.splits import TEST

__all__ = ["Example", "Label", "Labelled", "Selection", "class_names", "of", "target_options"]


class Label(NamedTuple):
    """At its own size, and turned as its input's `Picture` is."""

    values: NDArray[Any]
    """Class ids or depths, [*spatial], with 0 where they do not count; one id; or an image, [*spatial, C]."""
    valid: NDArray[np.bool_]
    target: Picture | None = None
    """The image as it was decoded, if the label is one."""
    colors: Mapping[int, int] = {}
    """By index, if the ids are the indices of a palette."""

    @property
    def white(self) -> float:
        return self.target.white if self.target else 1


@dataclass(frozen=True)
class Labelled:
    spec: ProcessingSpec
    task: Task
    splits: dict[str, list[Example]]
    classes: Classes | None
    """None if the labels are images or depth maps."""
    class_ids: dict[str, int]
    """By name, where the labels are classes of whole pictures."""
    zoom: tuple[int, ...]
    """A label's sides over its input's."""
    planes: int
    """The channels of the model's result."""
    test_problem: str | None

    def examples(self, split: str) -> list[Example]:
        """As in `splits`, but it refuses a test split from which files had to be left out."""
        if split == TEST and self.test_problem:
            raise InputError(self.test_problem)
        return self.splits[split]

    @property
    def class_names(self) -> Sequence[str] | None:
        return self.classes.names if self.classes else None

    @cached_property
    def target_options(self) -> Input:
        return target_options(self.spec)

    def inputs(self, source: Source, example: Example) -> dict[str, list[bytes]]:
        """As `preprocess` takes them."""
        return {name: list(map(source.whole, files)) for name, files in example.files.items()}

    def label(self, source: Source, example: Example, picture: Picture, max_pixels: int) -> Label:
        """`picture` is the example's decoded input, whose size and place the label must have."""
        if self.task == "classes":
            return Label(np.array(self.class_ids[example.label], np.int32), np.ones((), bool))
        data = source.whole(example.label)
        with naming(example.label):
            if self.task == "images":
                target = decode(data, example.label, self.target_options, self.planes, max_pixels)
                self._check_matches(target.sides, target.nifti, picture, example)
                return Label(target.values, np.broadcast_to(True, target.sides), target)
            file = label_files.read(data, len(self.zoom), self.spec.input.orientation, max_pixels)
            self._check_matches(file.values.shape[:-1], file.nifti, picture, example)
            if self.classes is None:
                return self._depth(file)
            ids = self.classes.of_mask(file)
            colors = {} if file.palette is None else self.classes.checked(file)
            return Label(np.maximum(ids, 0), ids != IGNORE, colors=colors)

    def _depth(self, file: LabelFile) -> Label:
        if file.values.shape[-1] != 1 or file.palette is not None:
            raise InputError("a depth map has one channel of numbers, and this has colours")
        depth = file.values[..., 0].astype(np.float32)
        if file.values.dtype.kind != "f":
            if self.spec.output.scale is None:
                raise InputError("whole numbers are depths only if the processing has an output.scale")
            depth /= self.spec.output.scale
        known = np.isfinite(depth) & (depth != 0)
        return Label(np.where(known, depth, 0), known)

    def _check_matches(self, sides: Sequence[int], nifti: Any, picture: Picture, example: Example) -> None:
        expected = [side * times for side, times in zip(picture.sides, self.zoom, strict=True)]
        if list(sides) != expected:
            is_turned = len(sides) == 2 and list(sides) == expected[::-1]
            rotated = " It may be rotated by an EXIF tag that the label lacks." * is_turned
            own, needed = ("×".join(map(str, each)) for each in (sides, expected))
            raise InputError(f"its size is {own}, and its input needs {needed}: {example.name}.{rotated}")
        if nifti is not None and picture.nifti is not None and max(self.zoom) == 1:
            from tapwise_export.media.codecs.volumes import oriented_affine  # nibabel is slow to import

            first, second = (
                oriented_affine(each, self.spec.input.orientation) for each in (nifti, picture.nifti)
            )
            if not np.allclose(first, second, rtol=0, atol=AFFINE_TOLERANCE):
                raise InputError(
                    f"its affine differs from that of {example.name}, so their voxels lie in different places"
                )


def of(
    spec: ProcessingSpec,
    contents: Contents,
    selection: Selection,
    on_classes: bool | None = None,
    class_ids: Mapping[str, int] | None = None,
) -> Labelled:
    """`on_classes` is whether the labels are classes. By default, the kind of the model's output says.

    `class_ids` are those of a training set, for a validation set that may lack some of its classes.
    """
    planes, *sides = spec.result_shape(spec.size)
    task: Task = "depth" if spec.output.kind == "depth" else "images"
    if spec.output.kind in ("labels", "classes", "mask") if on_classes is None else on_classes:
        task = "masks" if sides else "classes"
    elif not sides or selection.classes is not None:
        raise InputError("loss: class folders and `classes` need cross_entropy, binary_cross_entropy or dice")
    zoom = _zoom(sides, spec.size) if task == "images" else (1,) * len(spec.size)
    layout = layouts.find(contents, Wanted(task, spec.takes.inputs, zoom[0]), selection)
    data = Labelled(spec, task, layout.splits, None, {}, zoom, planes, layout.test_problem)
    if task not in ("masks", "classes"):
        return data
    named = spec.output.classes or ()
    count = max(planes, 2) if is_float(spec.y.dtype) or spec.output.kind == "mask" else len(named)
    if not count:
        raise InputError("the model gives class ids, so its processing must name them in output.classes")
    classes = Classes(
        count, named if len(named) == count else None, selection.classes, selection.ignore_index
    )
    if task == "masks":
        return replace(data, classes=_of_masks(classes, layout, contents))
    return _of_pictures(data, classes, layout, class_ids)


def target_options(spec: ProcessingSpec) -> Input:
    """How a target image becomes what the model should give."""
    options, output, planes = spec.input, spec.output, spec.result_shape(spec.size)[0]
    color = options.color if planes == spec.channels or len(spec.size) == 3 else USUAL_COLORS.get(planes)
    return replace(options, color=color, range=output.range, mean=output.mean, std=output.std)


def class_names(contents: Contents, selection: Selection) -> list[str] | None:
    """With no model: the names that the dataset gives its classes, in the order of their ids."""
    if (layout := layouts.find(contents, Wanted(), selection)).roles is None:
        return layout.class_names
    return list(legend.names.values()) if (legend := texts.legend(contents.texts)) else None


def _zoom(sides: Sequence[int], size: Sequence[int]) -> tuple[int, ...]:
    ratios = list(map(divmod, sides, size))
    if any(rest for _, rest in ratios):
        raise InputError("target images need a model whose result is a whole multiple of its input's size")
    return tuple(ratio for ratio, _ in ratios)


def _of_masks(classes: Classes, layout: Layout, contents: Contents) -> Classes:
    """The masks that were sampled at the upload are checked now. A job checks the rest before it compiles."""
    used = {example.label for split, own in layout.splits.items() if split != TEST for example in own}
    sampled = {name: contents.sampled[name] for name in sorted(used & contents.sampled.keys())}
    if classes.given is None and (legend := texts.legend(contents.texts)):
        in_color = next(iter(legend.names)).startswith("#")
        if in_color == any(sample.channels == 3 for sample in sampled.values()):
            classes = classes.with_legend(legend, is_needed=in_color)
    classes.table  # noqa: B018  # a mistake in the job's `classes` is no file's
    for name, sample in sampled.items():
        if mask := sample.as_label():
            with naming(name):
                classes.checked(mask)
    return classes


def _of_pictures(
    data: Labelled, classes: Classes, layout: Layout, class_ids: Mapping[str, int] | None
) -> Labelled:
    names = layout.class_names
    ids = dict(class_ids or zip(names, classes.of_folders(names), strict=True))
    if classes.names is None and list(ids.values()) == list(range(classes.count)) and data.planes > 1:
        classes = replace(classes, names=list(ids))
    kept = {}
    for split, examples in layout.splits.items():
        if strays := [each for each in examples if each.label not in ids]:
            problem = f"{strays[0].name} is of the class {strays[0].label!r}, and no training file is"
            if split != TEST:
                raise InputError(problem)
            data = replace(data, test_problem=problem)
        if own := [each for each in examples if ids.get(each.label, IGNORE) != IGNORE]:
            kept[split] = own
    if next(iter(layout.splits)) not in kept:
        raise InputError("classes: every folder is ignored")
    return replace(data, splits=kept, classes=classes, class_ids=ids)

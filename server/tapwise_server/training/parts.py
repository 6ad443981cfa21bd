"""A job's datasets, checked against its model: the rows that train, and those that validate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jax import ShapeDtypeStruct

from tapwise_export.errors import naming
from tapwise_export.media.spec import USUAL_COLORS, ProcessingSpec
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.dtypes import is_float
from tapwise_lowering.ir.graph import Graph
from tapwise_server.datasets import batches, labelled
from tapwise_server.datasets.augmentation import Windows, looks_channels_last
from tapwise_server.datasets.batches import Part
from tapwise_server.datasets.contents import Contents
from tapwise_server.datasets.feed import Feed
from tapwise_server.datasets.file_feed import COLUMN, FileFeed
from tapwise_server.datasets.jitter import Shades
from tapwise_server.datasets.keys import LABEL
from tapwise_server.datasets.labelled import Selection, target_options
from tapwise_server.datasets.options import Augment
from tapwise_server.datasets.splits import TRAIN, VALIDATION
from tapwise_server.datasets.tensor_feed import TensorFeed
from tapwise_server.training.losses import ON_CLASSES
from tapwise_server.training.recipe import Recipe


@dataclass(frozen=True)
class Parts:
    training: Part
    validation: Part | None
    class_names: Sequence[str] | None = None
    """Those that the dataset gives, for a model whose classes had none."""


def of(
    recipe: Recipe,
    graph: Graph,
    spec: ProcessingSpec | None,
    data: Contents,
    other: Contents | None,
    max_pixels: int,
) -> Parts:
    """`recipe` has its losses filled in. `other` is the validation dataset."""
    if other is not None and (other.format == "files") != (data.format == "files"):
        raise InputError("validation: of the two datasets, one holds files and the other tensors")
    if data.format == "files":
        if spec is None:
            raise InputError(
                "the dataset holds files, and the model has no processing to turn them into tensors. "
                "Export it again with --processing, or upload safetensors or npz."
            )
        parts = _of_files(recipe, spec, data, other, max_pixels)
    else:
        parts = _of_tensors(recipe, graph, spec, data, other)
    if isinstance(recipe.validation, float) and parts.validation is not None:
        kept, held = batches.held_out(len(parts.training.rows), recipe.validation, recipe.seed)
        if not len(kept):
            raise InputError(f"validation: holding out {len(held)} rows leaves none to train on")
        return Parts(
            replace(parts.training, rows=kept), replace(parts.validation, rows=held), parts.class_names
        )
    return parts


def _whole(feed: Feed, windows: Windows | None) -> Part:
    return Part(feed, np.arange(len(feed)), windows)


def _crop(recipe: Recipe, default: Sequence[int]) -> tuple[int, ...]:
    crop = recipe.augment.crop or tuple(default)
    if len(crop) not in (1, len(default)) or min(crop) < 1:
        raise InputError(f"augment.crop: expected one size or {len(default)}, from 1 up, got {list(crop)}")
    return crop * (len(default) // len(crop))


def _of_tensors(
    recipe: Recipe, graph: Graph, spec: ProcessingSpec | None, data: Contents, other: Contents | None
) -> Parts:
    for name in ("input", "classes", "skip_unpaired"):
        if getattr(recipe, name) not in (None, False):
            raise InputError(f"{name}: this is for a dataset of files, and this one holds tensors")
    labels, lead = [loss.label for loss in recipe.loss if loss.label], graph.inputs[0].name
    if recipe.augment.warps and any(loss.name == "model" for loss in recipe.loss):
        raise InputError(
            "augment: `scale` and `rotate` leave pixels with no label, which a model's own loss would count"
        )

    def part(contents: Contents, augment: Augment) -> Part:
        feed = TensorFeed(contents, graph.inputs, labels)
        if augment == Augment():
            return _whole(feed, None)
        if len(shape := feed.row[lead].shape) not in (3, 4):
            raise InputError(f"augment: it needs pictures or volumes, and a row of {lead!r} is {list(shape)}")
        if spec is None and looks_channels_last(shape):
            raise InputError(
                f"augment: a row of {lead!r} is {list(shape)}, which looks channels-last. Export the model "
                "with a processing, whose `input.channels_last` says where its channels are."
            )
        channels_last = bool(spec and spec.input.channels_last)
        plain = Windows(lead, _crop(recipe, shape[:-1] if channels_last else shape[1:]), channels_last)
        images = _input_shades(spec) if spec else _unknown_shades(graph, feed.row)
        kind = spec.output.kind if spec else None
        for loss in recipe.loss:
            if loss.label and loss.name not in ON_CLASSES and kind != "depth":
                images[LABEL + loss.label] = (
                    Shades.of(target_options(spec)) if spec and kind == "image" else None
                )
        return _whole(feed, _augmenting(plain, augment, recipe, feed, images))

    validation = None if recipe.validation is None else part(other or data, Augment(recipe.augment.crop))
    return Parts(part(data, recipe.augment), validation)


def _input_shades(spec: ProcessingSpec) -> dict[str, Shades | None]:
    return {name: Shades.of(options) for name, options in spec.inputs.items()}


def _unknown_shades(graph: Graph, row: Mapping[str, ShapeDtypeStruct]) -> dict[str, Shades | None]:
    """With no processing, an input of the first one's shape is a picture too, and a float is a map."""
    lead = row[graph.inputs[0].name]
    ends = (np.zeros(1), np.full(1, 255)) if lead.dtype == np.uint8 else None
    shades = Shades(ends, USUAL_COLORS.get(lead.shape[0]) if lead.ndim == 3 else None)
    return {
        x.name: shades if row[x.name] == lead else None
        for x in graph.inputs
        if is_float(x.dtype) or row[x.name] == lead
    }


def _augmenting(
    plain: Windows, augment: Augment, recipe: Recipe, feed: Feed, images: Mapping[str, Shades | None]
) -> Windows:
    on_masks = [
        loss
        for loss in recipe.loss
        if loss.name in ON_CLASSES and feed.row[f"{LABEL}{loss.label}"].ndim >= len(plain.size)
    ]
    if augment.foreground and not on_masks:
        raise InputError("augment.foreground: it needs masks as labels, to know where the foreground is")
    mask, ignored = (on_masks[0].label, on_masks[0].ignore_index) if on_masks else (None, None)
    # A file's ignored pixels are 0 by now, and its other ids may have been mapped to any number.
    ignored = ignored if isinstance(feed, TensorFeed) else None
    return replace(plain, augment=augment, images=images, mask=mask, ignored=ignored)


def _of_files(
    recipe: Recipe, spec: ProcessingSpec, data: Contents, other: Contents | None, max_pixels: int
) -> Parts:
    on_classes = {loss.name in ON_CLASSES for loss in recipe.loss}
    if any(loss.name == "model" for loss in recipe.loss) or len(on_classes) > 1:
        raise InputError("loss: with a dataset of files, the losses are all for classes, or all mse and l1")
    if len({(each.fit, each.size, each.channels_last) for each in spec.inputs.values()}) > 1:
        raise InputError("to train on files, the processing must fit all of the model's inputs to one size")
    size = _crop(recipe, spec.size)
    is_fitted = spec.input.fit in ("resize", "crop", "letterbox") and not spec.input.keep_aspect
    if is_fitted and any(kept > side for kept, side in zip(size, spec.size, strict=True)):
        raise InputError(
            f"augment.crop: the processing fits each picture to {list(spec.size)}, which is less"
        )
    ignored = next((loss.ignore_index for loss in recipe.loss if loss.ignore_index is not None), None)
    selection = Selection(recipe.input, recipe.label, recipe.classes, ignored, recipe.skip_unpaired)
    own = labelled.of(spec, data, selection, True in on_classes)
    if TRAIN not in own.splits:
        raise InputError("the dataset has only folders for validation and testing, and none to train on")
    plain = Windows(spec.x.name, spec.size, spec.input.channels_last)
    feed, images = FileFeed(own, own.splits[TRAIN], size, max_pixels), _input_shades(spec)
    if own.task == "images":
        images[LABEL + COLUMN] = Shades.of(target_options(spec))
    training = _whole(feed, _augmenting(replace(plain, size=size), recipe.augment, recipe, feed, images))
    if other is None:
        theirs, held = own, own.splits.get(TRAIN if isinstance(recipe.validation, float) else VALIDATION)
    else:
        with naming("validation"):
            theirs = labelled.of(spec, other, selection, True in on_classes, own.class_ids)
        held = theirs.splits.get(VALIDATION) or next(iter(theirs.splits.values()))
    validation = _whole(FileFeed(theirs, held, spec.size, max_pixels), plain) if held else None
    return Parts(training, validation, None if own.class_names == spec.output.classes else own.class_names)

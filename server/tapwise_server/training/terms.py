"""A job's losses, matched to a graph's outputs and a batch."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from jax import ShapeDtypeStruct

from tapwise_export.media.spec import ProcessingSpec
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.dtypes import is_float
from tapwise_lowering.ir.graph import Graph
from tapwise_lowering.ir.signature import check_names
from tapwise_server.datasets.augmentation import looks_channels_last
from tapwise_server.datasets.contents import Contents
from tapwise_server.datasets.file_feed import COLUMN
from tapwise_server.datasets.keys import LABEL
from tapwise_server.training.losses import ON_CLASSES, Term
from tapwise_server.training.recipe import Loss, Recipe

_BY_KIND = {
    **dict.fromkeys(("labels", "classes"), Loss("cross_entropy")),
    **dict.fromkeys(("depth", "image"), Loss("l1")),
    "mask": Loss("binary_cross_entropy"),
}
_SETTINGS = {
    "ignore_index": ON_CLASSES,
    "logits": ON_CLASSES,
    "class_axis": ON_CLASSES,
    "class_weights": ("cross_entropy", "dice", "focal"),
    "gamma": ("focal",),
    "alpha": ("focal",),
    "include_background": ("dice",),
    "label": (*ON_CLASSES, "mse", "l1"),
}


def completed(recipe: Recipe, graph: Graph, spec: ProcessingSpec | None, data: Contents) -> tuple[Loss, ...]:
    """Each loss with its output and its label named."""
    floats = [y.name for y in graph.outputs if is_float(y.dtype)]
    if not floats:
        raise InputError("the model has no float output, so nothing can be learned from it")
    kind = spec.output.kind if spec else None
    if not recipe.loss and kind not in _BY_KIND:
        raise InputError(f"loss is missing; expected {', '.join(ON_CLASSES)}, mse, l1 or model")
    main = spec.output.name if spec and spec.output.name in floats else None
    found = []
    for loss in recipe.loss or (_BY_KIND[str(kind)],):
        for setting, owners in _SETTINGS.items():
            if loss.name not in owners and getattr(loss, setting) != getattr(Loss(loss.name), setting):
                raise InputError(f"loss.{setting}: {loss.name} has no such setting")
        if loss.name == "model":
            output = loss.output or (floats[0] if len(floats) == 1 else "loss")
        else:
            output = loss.output or main or next((name for name in floats if name != "loss"), floats[0])
            if loss.logits is None and spec and output == main and loss.name in ON_CLASSES:
                loss = replace(loss, logits=spec.output.logits)
            loss = replace(loss, label=_label(loss, recipe, graph, data))
        check_names("float output", [output], floats, complete=False)
        found.append(replace(loss, output=output))
    # One that is given holds for each loss on that column, or a sum would refuse its own labels.
    ignored = {loss.label: loss.ignore_index for loss in found if loss.ignore_index is not None}
    return tuple(
        replace(loss, ignore_index=ignored.get(loss.label)) if loss.ignore_index is None else loss
        for loss in found
    )


def _label(loss: Loss, recipe: Recipe, graph: Graph, data: Contents) -> str:
    if data.format == "files":
        if loss.label is not None:
            raise InputError("loss.label: a dataset of files has one folder of labels, which `label` names")
        return COLUMN
    spare = [name for name in data.columns if name not in [x.name for x in graph.inputs]]
    if label := loss.label or recipe.label or (spare[0] if len(spare) == 1 else None):
        return label
    raise InputError(f"label is missing: name the column to learn, of {', '.join(map(repr, data.columns))}")


def term(
    loss: Loss, spec: ProcessingSpec | None, y: ShapeDtypeStruct, batch: Mapping[str, ShapeDtypeStruct]
) -> Term:
    output = str(loss.output)
    if loss.name == "model":
        if y.ndim > 1:
            raise InputError(
                f"the loss model takes the output {output!r} as the loss, but it is {list(y.shape)}"
            )
        return Term(loss, output)
    x, label = next(iter(batch.values())), batch[LABEL + str(loss.label)]
    axis: int | None = loss.class_axis
    is_one_plane = x.ndim in (4, 5) and y.ndim == x.ndim - 1 and loss.name != "cross_entropy"
    if y.ndim == 1 or (is_one_plane and axis is None):
        axis = None
    elif axis is None:
        axis = (-1 if spec.input.channels_last else 1) if spec else _class_axis(loss, x, y, label)
    kind, peak = spec.output.kind if spec else None, np.ones(1)
    if spec and kind == "image":
        peak = np.ptp(spec.output.range or (0, 1)) / np.array(spec.output.std)
    resizes = loss.name in ON_CLASSES or kind == "depth"
    return Term(loss, output, str(loss.label), axis, resizes, tuple(peak.tolist()))


def _class_axis(loss: Loss, x: ShapeDtypeStruct, y: ShapeDtypeStruct, label: ShapeDtypeStruct) -> int:
    """With no processing to say. PyTorch's is 1, but [N, tokens, classes] has it last."""
    first, last = label.shape[1:] == y.shape[2:], label.shape == y.shape[:-1]
    if y.ndim == 2 or first != last:
        return -1 if last and not first else 1
    matters = loss.name in ("cross_entropy", "dice") or (loss.name in ON_CLASSES and label.shape != y.shape)
    if matters and (looks_channels_last(x.shape[1:]) or (y.ndim == 3 and (last or label.shape == y.shape))):
        raise InputError(
            f"loss.class_axis is missing: the classes of {loss.output!r}, {list(y.shape)}, "
            "could be on axis 1 or -1"
        )
    return 1

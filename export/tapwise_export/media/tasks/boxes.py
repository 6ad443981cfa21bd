"""`kind: boxes`: a detector's scores and places as boxes, for DETR's heads and for those that need NMS."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapwise_export.format.storage import Arrays
from tapwise_export.media.processing import Output
from tapwise_export.media.tasks.task import Task, label, sigmoid, softmax
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.dtypes import is_float
from tapwise_lowering.ir.graph import TensorSpec
from tapwise_lowering.ir.signature import check_names

MAX_BOXES = 300
MAX_CANDIDATES = 30_000
"""The best of this many go into non-maximum suppression."""
_MOST_RELATIVE = 2
"""A box that is given in shares of the picture reaches no further."""


class Boxes(Task):
    needs_map = False


class Detections(NamedTuple):
    corners: NDArray[Any]
    """[count, 4]: x0, y0, x1, y1 in the pixels of the model's input."""
    scores: NDArray[Any]
    ids: NDArray[Any]


def for_model(output: Output, outputs: Sequence[TensorSpec]) -> Output:
    """With the model's outputs told apart by their shapes, where the processing does not name them."""
    by_name = {y.name: y for y in outputs}
    check_names("output", [*filter(None, (output.name, output.boxes, output.ids))], by_name, complete=False)
    floats = [y for y in outputs if is_float(y.dtype) and y.shape]

    def only(field: str, found: list[TensorSpec]) -> str:
        if len(found) != 1:
            shapes = ", ".join(f"{y.name!r} is {y.describe()}" for y in outputs)
            raise InputError(f"processing.output: set `{field}`, since the shapes leave it open: {shapes}")
        return found[0].name

    if len(floats) == 1 and len(floats[0].shape) == 3:  # boxes and scores in one, as YOLO gives them
        return completed(replace(output, name=floats[0].name, boxes=floats[0].name))
    fours = [y for y in floats if y.shape[-1] == 4 and y.name != output.name]  # four classes look the same
    places = output.boxes or only("boxes", [y for y in fours if "box" in y.name.lower()] or fours)
    rows = by_name[places].shape[:-1]
    beside = [y for y in outputs if y.name != places and y.shape[: len(rows)] == rows]
    name = output.name or only("name", [y for y in beside if y in floats and len(y.shape) <= len(rows) + 1])
    if name != places and (by_name[places].shape[-1:] != (4,) or len(rows) not in (1, 2)):
        raise InputError(
            f"processing.output: boxes are [N, count, 4], and {places!r} is {by_name[places].describe()}"
        )
    whole = [y for y in beside if y.shape == rows and y.dtype.kind in "iu"]
    ids = output.ids or (only("ids", whole) if whole and by_name[name].shape == rows else None)
    if len(by_name[name].shape) == len(rows):  # one score for each box, as after the model's own NMS
        output = replace(output, activation=output.activation or "none")
    return completed(replace(output, name=name, boxes=places, ids=ids))


def completed(output: Output) -> Output:
    """With the defaults of its family: YOLO's for one output, DETR's for logits with no `nms`, or corners."""
    is_packed = output.name == output.boxes
    is_detr = not is_packed and output.nms is None and output.activation != "none"
    usual: Any = "none" if is_packed or not output.logits else "softmax" if is_detr else "sigmoid"
    activation = output.activation or usual
    return replace(
        output,
        activation=activation,
        background=output.background
        or ("none" if activation != "softmax" else "last" if is_detr else "first"),
        box_format=output.box_format or ("cxcywh" if is_detr or is_packed else "xyxy"),
        box_units=output.box_units or ("relative" if is_detr else "pixels"),
        nms=0.45 if is_packed and output.nms is None else output.nms,
        max_boxes=output.max_boxes or MAX_BOXES,
    )


def first_row(outputs: Arrays, output: Output) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]:
    """The scores [count, classes], the places [count, 4], and any class ids, of the batch's first picture."""
    scores, places = outputs[str(output.name)], outputs[str(output.boxes)]
    ids = outputs[output.ids] if output.ids else None
    if places.ndim == 3:
        scores, places, ids = scores[0], places[0], None if ids is None else ids[0]
    if output.name == output.boxes:
        columns = 4 + bool(output.objectness) + len(output.classes or ())
        is_across = places.shape[1] != columns if output.classes else len(places) < places.shape[1]
        places, scores = np.split(places.T if is_across else places, [4], axis=1)
    scores = scores[:, None] if scores.ndim == 1 else scores
    if len(scores) != len(places) or scores.shape[1] <= bool(output.objectness):
        raise InputError(f"the model gives {len(places)} boxes, and scores of the shape {list(scores.shape)}")
    return scores, places, ids


def detect(
    scores: NDArray[Any], places: NDArray[Any], ids: NDArray[Any] | None, output: Output, sides: Sequence[int]
) -> Detections:
    """`output` is completed, and `sides` are those of the model's input."""
    shares = _shares(scores.astype(np.float64), output)
    if ids is None and output.classes and len(output.classes) - shares.shape[1] not in (0, -_unnamed(output)):
        raise InputError(f"the model scores {shares.shape[1]} classes, and {len(output.classes)} are named")
    if output.background != "none":
        shares[:, 0 if output.background == "first" else -1] = 0
    if output.name == output.boxes or (output.activation == "softmax" and output.nms is None):
        shares *= np.arange(shares.shape[1]) == shares.argmax(1)[:, None]  # these give a box one class
    rows, classes = np.nonzero(shares > output.threshold)
    best = np.argsort(-shares[rows, classes], kind="stable")[:MAX_CANDIDATES]
    rows, classes = rows[best], classes[best]
    corners = _corners(places[rows].astype(np.float64), output, sides)
    found = Detections(corners, shares[rows, classes], classes if ids is None else ids[rows])
    most = output.max_boxes or MAX_BOXES
    kept = slice(most) if output.nms is None else _suppress(found, output.nms, most)
    return Detections(*(each[kept] for each in found))


def records(table: NDArray[Any], output: Output) -> list[dict[str, Any]]:
    return [
        {"box": box, "index": int(index), "label": label(int(index), output), "score": score}
        for *box, score, index in table.tolist()
    ]


def _unnamed(output: Output) -> int:
    """A last column for `no object` need have no name."""
    return int(output.background == "last")


def _shares(scores: NDArray[Any], output: Output) -> NDArray[Any]:
    if np.isnan(scores).any():
        raise InputError(f"the model's {output.name!r} holds NaN; check the input's range")
    if output.activation == "none" and scores.size and not -1e-3 <= scores.min() <= scores.max() <= 1 + 1e-3:
        raise InputError(
            f"the model's scores run from {scores.min():.3g} to {scores.max():.3g}; "
            "set processing.output.activation"
        )
    shares = {"softmax": softmax, "sigmoid": sigmoid}.get(str(output.activation), np.asarray)(scores)
    return shares[:, 1:] * shares[:, :1] if output.objectness else shares


def _corners(places: NDArray[Any], output: Output, sides: Sequence[int]) -> NDArray[Any]:
    if not np.isfinite(places).all():
        raise InputError(
            f"the model's {output.boxes!r} holds NaN or infinite values; check the input's range"
        )
    is_relative = output.box_units == "relative"
    if places.any() and (np.abs(places).max() <= _MOST_RELATIVE) != is_relative:
        raise InputError(
            f"the model's boxes reach {np.abs(places).max():.3g}, which does not look like box_units: "
            f"{output.box_units}; set processing.output.box_units and box_format"
        )
    first, second = places[:, :2], places[:, 2:]
    ends = {
        "xyxy": (first, second),
        "yxyx": (first[:, ::-1], second[:, ::-1]),
        "xywh": (first, first + second),
        "cxcywh": (first - second / 2, first + second / 2),
    }[str(output.box_format)]
    return np.asarray(np.hstack(ends) * ([sides[1], sides[0]] * 2 if is_relative else 1))


def _suppress(found: Detections, overlap: float, most: int) -> Any:
    """Greedy non-maximum suppression within each class. The boxes come best first."""
    low, high = found.corners[:, :2], found.corners[:, 2:]
    areas, left, kept = (high - low).prod(1), np.arange(len(low)), list[int]()
    while len(left) and len(kept) < most:
        best, left = left[0], left[1:]
        kept.append(best)
        shared = (np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])).clip(0).prod(1)
        is_same = (shared > overlap * (areas[left] + areas[best] - shared)) & (
            found.ids[left] == found.ids[best]
        )
        left = left[~is_same]
    return np.array(kept, np.intp)

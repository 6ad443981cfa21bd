"""Scores of classes: a class for each pixel, masks that may overlap, or a class for a whole picture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_export.media.tasks.task import sigmoid, softmax
from tapwise_server.evaluation import formulas
from tapwise_server.evaluation.scorer import Measurement, Scorer

MAX_CONFUSION = 256
"""More classes than this get no confusion matrix."""
_CHUNK = 1 << 22
"""Pixels that are counted at once, since counting takes eight bytes for each."""


def _count(predicted: NDArray[Any], labels: NDArray[Any], classes: int) -> dict[str, NDArray[np.int64]]:
    """Of flat ids. A prediction beyond the classes, such as where a crop left a pixel out, is a miss."""
    predicted, labels = np.minimum(predicted.astype(np.intp), classes), labels.astype(np.intp)
    if classes > MAX_CONFUSION:
        ids = {"right": labels[predicted == labels], "predicted": predicted, "labelled": labels}
        return {key: np.bincount(each, minlength=classes + 1)[:classes] for key, each in ids.items()}
    cells = np.bincount(labels * (classes + 1) + predicted, minlength=classes * (classes + 1))
    matrix = cells.reshape(classes, classes + 1)
    confusion = matrix[:, :classes]
    sums = {"right": confusion.diagonal(), "predicted": confusion.sum(0), "labelled": matrix.sum(1)}
    return sums | {"confusion": confusion}


def _overlap(counts: Mapping[str, Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each class's intersection and union."""
    return counts["right"], counts["predicted"] + counts["labelled"] - counts["right"]


def _by_class(names: Sequence[str], **columns: NDArray[Any]) -> list[dict[str, Any]]:
    return [
        {"name": name}
        | {key: None if np.isnan(each[at]) else each[at].item() for key, each in columns.items()}
        for at, name in enumerate(names)
    ]


def _confusion(counts: Mapping[str, Any]) -> dict[str, Any]:
    return {"confusion": counts["confusion"].tolist()} if "confusion" in counts else {}


def _of_regions(counts: Mapping[str, Any], foreground: slice) -> Measurement:
    """`case_dice` is MONAI's mean Dice: of one case, over the foreground classes that its label has."""
    overlap = _overlap(counts)
    present = formulas.dice(*overlap)[foreground][counts["labelled"][foreground] > 0]
    values = {"case_dice": float(present.mean())} if present.size else {}
    return Measurement(formulas.class_mean(formulas.iou(*overlap)), counts, values)


def _region_metrics(names: Sequence[str], counts: Mapping[str, Any], **more: float) -> dict[str, Any]:
    iou, dice = formulas.iou(*_overlap(counts)), formulas.dice(*_overlap(counts))
    return {
        "mean_iou": formulas.class_mean(iou),
        "mean_dice": formulas.class_mean(dice),
        **more,
        "classes": _by_class(names, iou=iou, dice=dice, pixels=counts["labelled"]),
        **_confusion(counts),
    }


@dataclass(frozen=True)
class Segmentation(Scorer):
    """The result and the label are class ids, [*spatial]."""

    names: Sequence[str]
    ranked_by = "mean_iou"

    def measure(self, result: NDArray[Any], label: NDArray[Any], valid: NDArray[Any]) -> Measurement | None:
        predicted, labels = result[valid], label[valid]
        parts = [
            _count(predicted[at : at + _CHUNK], labels[at : at + _CHUNK], len(self.names))
            for at in range(0, len(labels), _CHUNK)
        ]
        if not parts:
            return None
        return _of_regions({key: sum(part[key] for part in parts) for key in parts[0]}, slice(1, None))

    def metrics(self, counts: Mapping[str, Any], means: Mapping[str, float]) -> dict[str, Any]:
        right, predicted, labelled = (int(counts[key].sum()) for key in ("right", "predicted", "labelled"))
        coverage = {"coverage": predicted / labelled} if predicted < labelled else {}
        return _region_metrics(self.names, counts, **means, accuracy=right / labelled, **coverage)


@dataclass(frozen=True)
class Masks(Scorer):
    """The result, the label and `valid` are [*spatial, masks]. The background is no class of its own."""

    names: Sequence[str]
    ranked_by = "mean_iou"

    def measure(self, result: NDArray[Any], label: NDArray[Any], valid: NDArray[Any]) -> Measurement | None:
        predicted, labelled = (result != 0) & valid, (label != 0) & valid
        planes = {
            "right": predicted & labelled,
            "predicted": predicted,
            "labelled": labelled,
            "judged": valid,
        }
        counts = {key: each.reshape(-1, len(self.names)).sum(0) for key, each in planes.items()}
        return _of_regions(counts, slice(None)) if counts["judged"].any() else None

    def metrics(self, counts: Mapping[str, Any], means: Mapping[str, float]) -> dict[str, Any]:
        right, union = _overlap(counts)
        if len(self.names) == 1:
            cells = counts["judged"] - union, counts["predicted"] - right, counts["labelled"] - right, right
            counts = {**counts, "confusion": np.reshape(cells, (2, 2))}
        accuracy = 1 - int((union - right).sum()) / int(counts["judged"].sum())
        return _region_metrics(self.names, counts, **means, accuracy=accuracy)


@dataclass(frozen=True)
class Classification(Scorer):
    """The label is one class id. The result is a score for each class, or one score for the second of two."""

    names: Sequence[str]
    top_k: int
    logits: bool
    reads_ids: bool = False
    """Whether the model ends in an argmax of its own, so that the result is a class id too."""
    ranked_by = "probability"

    def measure(self, result: NDArray[Any], label: NDArray[Any], valid: NDArray[Any]) -> Measurement | None:
        if not valid:
            return None
        count, true, scores = len(self.names), int(label), result.astype(np.float64)
        if self.reads_ids:
            order, shares = scores.astype(np.intp), np.arange(count) == scores[0]
        else:
            if len(scores) == 1:
                share = (sigmoid(scores) if self.logits else scores)[0]
                scores = shares = np.array([1 - share, share])
            else:
                shares = softmax(scores) if self.logits else scores
            order = np.argsort(-scores, kind="stable")  # the order of a served answer
        best = int(order[0]) if 0 <= order[0] < count else count
        values = {"accuracy": float(best == true)}
        if self.top_k < count and not self.reads_ids:
            values[f"top{self.top_k}_accuracy"] = float(true in order[: self.top_k])
        notes = {"label": self.names[true], "predicted": self.names[best] if best < count else str(order[0])}
        return Measurement(
            float(shares[true]), _count(np.array([best]), np.array([true]), count), values, notes
        )

    def metrics(self, counts: Mapping[str, Any], means: Mapping[str, float]) -> dict[str, Any]:
        f1 = formulas.dice(*_overlap(counts))
        precision, recall = (
            formulas.ratio(counts["right"], counts[key]) for key in ("predicted", "labelled")
        )
        classes = _by_class(self.names, precision=precision, recall=recall, f1=f1, samples=counts["labelled"])
        return {**means, "mean_f1": formulas.class_mean(f1), "classes": classes, **_confusion(counts)}


def class_names(names: Sequence[str] | None, count: int) -> list[str]:
    return list(names) if names and len(names) == count else [str(number) for number in range(count)]


def mask_names(names: Sequence[str] | None, count: int) -> list[str]:
    """One mask may have two names, of which the first is the background's."""
    return [names[-1] if names else "foreground"] if count == 1 else class_names(names, count)

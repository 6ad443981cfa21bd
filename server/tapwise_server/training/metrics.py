"""Validation metrics: counts from each batch, and the figures that their sums give."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from tapwise_server.evaluation import formulas
from tapwise_server.training import losses
from tapwise_server.training.losses import Pair, Term

LOWER_IS_BETTER = ("loss",)


def counts(
    terms: Sequence[Term], outputs: Mapping[str, Array], batch: Mapping[str, Array]
) -> dict[str, Array]:
    """Metrics go by the first loss that has a label."""
    rows = len(next(iter(batch.values())))
    found = {"loss": losses.total(terms, outputs, batch) * rows, "rows": jnp.asarray(rows)}
    if term := next((term for term in terms if term.column), None):
        pair = losses.aligned(term, outputs, batch)
        found |= _matches(term, pair) if term.loss.name in losses.ON_CLASSES else _errors(term, pair)
    return found


def _matches(term: Term, pair: Pair) -> dict[str, Array]:
    y, axes = pair.y, (0, *range(2, pair.y.ndim))
    if pair.exclusive or term.loss.name == "cross_entropy":
        classes = losses.by_class(jnp.arange(y.shape[1]), y)
        said, true = (each.argmax(1, keepdims=True) == classes for each in (y, pair.target))
        right, judged = said & true & pair.valid, pair.valid[:, :1]
    else:
        said, true = y > (0.5 if term.loss.logits is False else 0), pair.target > 0.5
        right, judged = (said == true) & pair.valid, pair.valid
    found = {"right": right.sum(), "judged": judged.sum()}
    if y.ndim > 2:
        found["intersection"] = (said & true & pair.valid).sum(axes)
        found["union"] = ((said | true) & pair.valid).sum(axes)
    return found


def _errors(term: Term, pair: Pair) -> dict[str, Array]:
    if pair.y.ndim < 4:
        return {}
    peak = losses.by_class(jnp.asarray(term.peak, pair.y.dtype), pair.y)
    squares = jnp.where(pair.valid, jnp.square((pair.y - pair.target) / peak), 0)
    return {"squares": squares.sum(), "values": pair.valid.sum()}


def names(counted: Mapping[str, Any]) -> list[str]:
    needs = {"loss": "loss", "accuracy": "right", "mean_iou": "union", "dice": "union", "psnr": "squares"}
    return [name for name, count in needs.items() if count in counted]


def figures(sums: Mapping[str, Any]) -> dict[str, float]:
    found = {"loss": sums["loss"] / sums["rows"]}
    if "right" in sums:
        found["accuracy"] = sums["right"] / max(sums["judged"], 1)
    if "union" in sums:
        found["mean_iou"] = formulas.class_mean(formulas.iou(sums["intersection"], sums["union"]))
        found["dice"] = formulas.class_mean(formulas.dice(sums["intersection"], sums["union"]))
    if "squares" in sums:
        found["psnr"] = formulas.psnr(sums["squares"] / max(sums["values"], 1))
    return {name: float(value) for name, value in found.items()}

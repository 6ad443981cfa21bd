"""The losses, as torch.nn.functional and MONAI define them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tapwise_lowering import ops
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.dtypes import accumulator, is_float
from tapwise_lowering.kernels.likelihood import log_likelihood
from tapwise_lowering.kernels.taps.arrays import total as summed
from tapwise_server.datasets.keys import LABEL, VALID
from tapwise_server.training.recipe import Loss

DEFAULT_IGNORED = -100
ON_CLASSES = ("cross_entropy", "binary_cross_entropy", "dice", "focal")
_DICE_SMOOTHING = 1e-5
_LEAST_LOG = -100
"""Where binary_cross_entropy clamps the logarithm of a probability."""


@dataclass(frozen=True)
class Term:
    """A loss, matched to a model's output and a dataset's column."""

    loss: Loss
    output: str
    column: str = ""
    class_axis: int | None = 1
    """Of the output: 1, −1, or None if it has none."""
    resizes: bool = False
    """Whether an output that is smaller than its label is resized to it."""
    peak: tuple[float, ...] = (1.0,)
    """The span from black to white in each channel, for PSNR."""

    @property
    def ignored(self) -> int:
        return DEFAULT_IGNORED if self.loss.ignore_index is None else self.loss.ignore_index


class Pair(NamedTuple):
    y: Array
    """[N, C, *spatial], in at least float32."""
    target: Array
    """The same shape and dtype. Class ids have become one-hot."""
    valid: Array
    """Bool, and the same shape."""
    exclusive: bool
    """Whether a place has one of the C classes, and not any number of them."""


class _Matched(NamedTuple):
    """An output and its label with the same axes, each still at its own size."""

    y: Array
    label: Array
    valid: Array
    are_ids: bool

    @property
    def resized(self) -> Array:
        if (sides := self.label.shape[2:]) == self.y.shape[2:]:
            return self.y
        return ops.interpolate(self.y, size=sides, mode=("linear", "bilinear", "trilinear")[len(sides) - 1])


def _matched(term: Term, outputs: Mapping[str, Array], batch: Mapping[str, Array]) -> _Matched:
    y, label, name = outputs[term.output], batch[LABEL + term.column], term.loss.name
    mismatch = (
        f"the loss {name} cannot compare the output {term.output!r}, {y.dtype}{list(y.shape)}, "
        f"with the label {term.column!r}, {label.dtype}{list(label.shape)}"
    )
    if y.ndim == 0 or y.shape[0] != label.shape[0]:
        raise InputError(f"{mismatch}: the output does not start with the batch")
    if name not in ON_CLASSES and label.dtype != y.dtype:
        raise InputError(f"{mismatch}: the label must be {y.dtype} too")
    y = y[:, None] if term.class_axis is None else jnp.moveaxis(y, term.class_axis, 1)
    if label.ndim == y.ndim - 1:
        label = label[:, None]
    elif label.ndim == y.ndim and term.class_axis == -1:
        label = jnp.moveaxis(label, -1, 1)
    are_ids = name in ON_CLASSES and label.ndim == y.ndim and label.shape[1] == 1 < y.shape[1]
    if label.ndim != y.ndim or not (are_ids or label.shape[1] == y.shape[1]):
        raise InputError(f"{mismatch}: their axes differ")
    if are_ids and is_float(label.dtype):
        raise InputError(f"{mismatch}: class ids must be integers")
    if name == "cross_entropy" and y.shape[1] == 1:
        raise InputError(f"{mismatch}: one channel needs binary_cross_entropy")
    if (sides := label.shape[2:]) != y.shape[2:] and (
        not term.resizes or len(sides) > 3 or any(a < b for a, b in zip(sides, y.shape[2:], strict=True))
    ):
        raise InputError(f"{mismatch}: their sizes differ")

    known = batch.get(VALID + term.column)
    valid = jnp.ones((), bool) if known is None else known[:, None]
    if name in ON_CLASSES:
        label = label if is_float(label.dtype) else label.astype(jnp.int32)
        valid &= label != term.ignored
    return _Matched(y.astype(accumulator(y.dtype)), label, valid, are_ids)


def aligned(term: Term, outputs: Mapping[str, Array], batch: Mapping[str, Array]) -> Pair:
    return _pair(term.loss, _matched(term, outputs, batch))


def _pair(loss: Loss, matched: _Matched) -> Pair:
    y, label = matched.resized, matched.label
    if matched.are_ids:  # by comparison, so that the backward pass holds no scatter
        label = label == by_class(jnp.arange(y.shape[1], dtype=jnp.int32), y)
    exclusive = matched.are_ids and loss.name != "binary_cross_entropy"
    valid = jnp.broadcast_to(matched.valid, y.shape)
    return Pair(y, jnp.where(valid, label, 0).astype(y.dtype), valid, exclusive)


def by_class(values: Array, like: Array) -> Array:
    return values.reshape(-1, *[1] * (like.ndim - 2))


def _class_weights(loss: Loss, y: Array) -> Array:
    weights = loss.class_weights or (1.0,) * y.shape[1]
    if len(weights) != y.shape[1] or min(weights) < 0:
        raise InputError(f"loss.class_weights: expected {y.shape[1]} numbers from 0 up, got {list(weights)}")
    return jnp.asarray(weights, y.dtype)


class Mean(NamedTuple):
    """Both are sums over the rows, and the divisor depends on the labels alone."""

    total: Array
    divisor: Array

    @classmethod
    def of(cls, values: Array) -> "Mean":
        return cls(values.sum(), jnp.asarray(values.size))


def _mean(values: Array, pair: Pair) -> Mean:
    return Mean(jnp.where(pair.valid, values, 0).sum(), pair.valid.sum())


def _log(probabilities: Array) -> Array:
    positive = probabilities != 0
    return jnp.where(positive, jnp.log(jnp.where(positive, probabilities, 1)), _LEAST_LOG)


def _focus(loss: Loss, logs: Array) -> Array:
    """(1 − p) ** gamma. Where p is 1, the power's own gradient would be infinite for a gamma below 1."""
    missed = -jnp.expm1(logs)
    return jnp.where(missed > 0, jnp.where(missed > 0, missed, 1) ** loss.gamma, float(loss.gamma == 0))


def _of_class_ids(loss: Loss, matched: _Matched) -> Mean:
    """Cross-entropy or focal loss. Neither holds an array with every class at the labels' size."""
    y, ids = matched.y, matched.label
    if loss.logits is False:
        logs = (_log(matched.resized) * _pair(loss, matched).target).sum(1, keepdims=True)
    else:
        logs = log_likelihood(jnp.moveaxis(y, 1, -1), ids[:, 0])[:, None]
    counts = matched.valid & (ids >= 0) & (ids < y.shape[1])
    weights = jnp.where(counts, _class_weights(loss, y).take(ids, mode="clip"), 0)
    if loss.name == "focal":
        balance = 1 if loss.alpha is None else jnp.where(ids > 0, loss.alpha, 1 - loss.alpha).astype(y.dtype)
        logs *= balance * _focus(loss, logs)
    return Mean(-jnp.where(weights != 0, weights * logs, 0).sum(), weights.sum())


def _cross_entropy(loss: Loss, pair: Pair) -> Mean:
    """Of soft labels."""
    logs = _log(pair.y) if loss.logits is False else jax.nn.log_softmax(pair.y, 1)
    weighted = pair.target * by_class(_class_weights(loss, pair.y), pair.y)
    return Mean(-jnp.where(weighted != 0, weighted * logs, 0).sum(), pair.valid[:, 0].sum())


def _binary_cross_entropy(loss: Loss, pair: Pair) -> Mean:
    y, target = pair.y, pair.target
    yes, no = (_log(y), _log(1 - y)) if loss.logits is False else map(jax.nn.log_sigmoid, (y, -y))
    errors = -(target * yes + (1 - target) * no)
    if loss.name == "focal":
        errors *= _focus(loss, _log(target * jnp.exp(yes) + (1 - target) * jnp.exp(no)))
        errors *= 1 if loss.alpha is None else target * loss.alpha + (1 - target) * (1 - loss.alpha)
        errors *= by_class(_class_weights(loss, y), y)
    return _mean(errors, pair)


def _dice(loss: Loss, pair: Pair) -> Mean:
    shares, axes = pair.y, tuple(range(2, pair.y.ndim))
    if loss.logits is not False:
        shares = jax.nn.softmax(shares, 1) if pair.exclusive else jax.nn.sigmoid(shares)
    shares = jnp.where(pair.valid, shares, 0)
    overlap, both = (shares * pair.target).sum(axes), (shares + pair.target).sum(axes)
    misses = (1 - (2 * overlap + _DICE_SMOOTHING) / (both + _DICE_SMOOTHING)) * _class_weights(loss, pair.y)
    return Mean.of(misses[:, int(not loss.include_background and misses.shape[1] > 1) :])


def _l1(loss: Loss, pair: Pair) -> Mean:
    difference = pair.y - pair.target
    return _mean(difference * jnp.sign(difference), pair)  # no gradient at 0, as in PyTorch


_LOSSES: dict[str, Callable[[Loss, Pair], Mean]] = {
    "cross_entropy": _cross_entropy,
    "binary_cross_entropy": _binary_cross_entropy,
    "focal": _binary_cross_entropy,
    "dice": _dice,
    "mse": lambda loss, pair: _mean(jnp.square(pair.y - pair.target), pair),
    "l1": _l1,
}


def mean_of(term: Term, outputs: Mapping[str, Array], batch: Mapping[str, Array]) -> Mean:
    if term.loss.name == "model":
        own = outputs[term.output]
        return Mean.of(own.astype(accumulator(own.dtype)))
    loss, matched = term.loss, _matched(term, outputs, batch)
    if matched.are_ids and loss.name in ("cross_entropy", "focal"):
        return _of_class_ids(loss, matched)
    return _LOSSES[loss.name](loss, _pair(loss, matched))


def total(
    terms: Sequence[Term],
    outputs: Mapping[str, Array],
    batch: Mapping[str, Array],
    divisors: Sequence[Array] | None = None,
) -> Array:
    """With the `divisors` of a larger batch, it is these rows' part of that batch's loss."""

    def value(number: int, term: Term) -> Array:
        mean = mean_of(term, outputs, batch)
        count = mean.divisor if divisors is None else divisors[number]
        # A batch in which nothing counts teaches nothing, where PyTorch would give NaN.
        return term.loss.weight * (mean.total / jnp.where(count > 0, count, 1).astype(mean.total.dtype))

    return summed(starmap(value, enumerate(terms)))

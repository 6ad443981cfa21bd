"""From the model's raw values to classes, masks, depth and pixels."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_export.media.fitting import Box
from tapwise_export.media.processing import Input, Output
from tapwise_export.media.resampling import STRIPE, Planes
from tapwise_lowering.errors import InputError


def checked(y: Planes, spec: Output) -> Planes:
    if spec.kind != "tensor" and not np.isfinite(y).all():
        raise InputError(f"the model's {spec.name!r} holds NaN or infinite values; check the input's range")
    return y


def ranked(scores: Planes, spec: Output) -> list[dict[str, Any]]:
    """The likeliest classes of a whole picture."""
    shares = scores.astype(np.float64)
    if spec.logits and len(scores) == 1:
        shares = 0.5 + 0.5 * np.tanh(shares / 2)
    elif spec.logits:
        shares = np.exp(shares - shares.max())
        shares /= shares.sum()
    best = np.argsort(-scores, kind="stable")[: spec.top].tolist()
    return [
        {"index": i, "label": spec.classes[i] if spec.classes else str(i), "score": float(shares[i])}
        for i in best
    ]


def assembled(
    stripes: Iterable[Planes],
    sides: Sequence[int],
    shown: Box | None,
    white: float,
    source: Input,
    spec: Output,
) -> NDArray[Any]:
    """[*sides] or [*sides, channels]. The stripes fill `shown`, or all of it."""
    result, row = None, 0
    for stripe in stripes:
        rows = max(1, STRIPE // max(1, stripe[:, :1].size))
        for start in range(0, stripe.shape[1], rows):
            part = _converted(stripe[:, start : start + rows], white, source, spec)
            if result is None:
                result = np.zeros((*sides, part.shape[-1]), part.dtype)
                if shown and spec.kind != "mask":  # what a crop left out is unknown
                    result[:] = np.nan if spec.kind == "depth" else np.iinfo(part.dtype).max
            result[shown or ...][row : (row := row + len(part))] = part
    assert result is not None
    return result[..., 0] if result.shape[-1] == 1 else result


def _converted(y: Planes, white: float, source: Input, spec: Output) -> NDArray[Any]:
    if spec.kind in ("labels", "classes"):
        return _argmax(y)[..., None]
    if spec.kind == "mask":
        odds = spec.threshold / (1 - spec.threshold)
        cut = (math.log(odds) if odds else -math.inf) if spec.logits else spec.threshold
        return np.moveaxis(y > cut, 0, -1).astype(np.uint8)
    return np.moveaxis(_pixels(y, white, source, spec) if spec.kind == "image" else y, 0, -1)


def _argmax(y: Planes) -> NDArray[Any]:
    """NumPy's own would first transpose the whole."""
    best, found = y[0].copy(), np.zeros(y.shape[1:], np.uint8 if len(y) < 256 else np.uint16)
    for number, plane in enumerate(y[1:], 1):
        np.maximum(found, (plane > best) * found.dtype.type(number), out=found)
        np.maximum(best, plane, out=best)
    return found


def _pixels(y: Planes, white: float, source: Input, spec: Output) -> NDArray[Any]:
    """In the input's own units and depth."""
    (darkest, brightest), (low, high) = source.window or (0, white), spec.range or (0, 1)
    mean, std = (np.reshape(each, (-1, *[1] * (y.ndim - 1))) for each in (spec.mean, spec.std))
    gain = (brightest - darkest) / (high - low)
    y = y * (std * gain).astype(np.float32)
    y += ((mean - low) * gain + darkest).astype(np.float32)
    y = y[::-1] if source.color == "bgr" and len(y) == 3 else y
    if white == 1:
        return np.asarray(y)
    return np.asarray(np.rint(y, out=y).clip(0, white, out=y), np.uint8 if white == 255 else np.uint16)

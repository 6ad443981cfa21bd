"""A picture's values as the model's, and back: the window, the range, the z-score, the mean and std."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapwise_export.media.processing import Input, Output
from tapwise_export.media.resampling.resampler import Planes


@dataclass(frozen=True)
class Levels:
    """What was measured of one picture: a value for each channel, or one for all."""

    white: float
    darkest: NDArray[Any]
    brightest: NDArray[Any]
    """The values that became the ends of `range`."""
    centre: NDArray[Any]
    spread: NDArray[Any]
    """Of the z-score."""


def normalised(values: NDArray[Any], white: float, options: Input) -> tuple[Planes, Levels]:
    """As MONAI's `ScaleIntensityRange`, or its percentiles, with clipping; then its `NormalizeIntensity`."""
    values = values[..., ::-1] if options.color == "bgr" else values
    x = values.transpose(-1, *range(values.ndim - 1)).astype(np.float32, order="C")
    windows = options.windows or ((0.0, white),)
    if any(isinstance(end, str) for window in windows for end in window):
        windows = tuple(_ends(plane, windows[number % len(windows)]) for number, plane in enumerate(x))
    stated = map(tuple, (options.range or (0, 1), options.mean, options.std))  # a caller may have given lists
    levels, steps = _scaling(tuple(map(tuple, windows)), white, len(x), x.ndim, *stated)
    if options.window:
        x.clip(steps.darkest, steps.brightest, out=x)
    if not options.normalize:
        _scale(x, *steps.at_once)
        return x, levels
    x -= steps.darkest  # apart, so that the darkest value becomes exactly the range's lowest
    _scale(x, *steps.to_range)
    centre, spread = np.transpose([_standardise(plane, bool(options.nonzero)) for plane in x])
    _scale(x, *steps.by_mean_and_std)
    return x, replace(levels, centre=centre, spread=spread)


class _Steps(NamedTuple):
    """In float32. A pair is a gain and a shift."""

    darkest: Planes
    brightest: Planes
    to_range: tuple[Planes, Planes]
    by_mean_and_std: tuple[Planes, Planes]
    at_once: tuple[Planes, Planes]


@lru_cache(maxsize=16)
def _scaling(
    windows: tuple[tuple[float, float], ...],
    white: float,
    channels: int,
    ndim: int,
    wanted: tuple[float, ...],
    means: tuple[float, ...],
    stds: tuple[float, ...],
) -> tuple[Levels, _Steps]:
    """Remembered, since for a small photo this takes longer than its pixels do."""
    ends = zip(*(windows[number % len(windows)] for number in range(channels)), strict=True)
    darkest, brightest, mean, std = (_by_channel(each, ndim) for each in (*ends, means, stds))
    low, high = wanted
    gain = (high - low) / np.where(brightest > darkest, brightest - darkest, 1)  # percentiles may coincide
    return Levels(white, darkest, brightest, np.zeros(1), np.ones(1)), _Steps(
        *_narrowed(darkest, brightest),
        _narrowed(gain, low),
        _narrowed(1 / std, -mean / std),
        _narrowed(gain / std, (low - darkest * gain - mean) / std),
    )


def restored(y: Planes, levels: Levels, output: Output) -> Planes:
    """A resulting image in the units of its input."""
    measured = (levels.darkest, levels.brightest, levels.centre, levels.spread)
    darkest, brightest, centre, spread = (
        _by_channel(each if each.size == len(y) else each.flat[:1], y.ndim) for each in measured
    )
    mean, std = _by_channel(output.mean, y.ndim), _by_channel(output.std, y.ndim)
    low, high = output.range or (0, 1)
    gain = (brightest - darkest) / (high - low)
    _scale(y := y.copy(), *_narrowed(std * spread * gain, (mean * spread + centre - low) * gain + darkest))
    return y


def _by_channel(values: Any, ndim: int) -> NDArray[np.float64]:
    return np.reshape(np.asarray(values, np.float64), (-1, *[1] * (ndim - 1)))


def _narrowed(first: Any, second: Any) -> tuple[Planes, Planes]:
    return np.asarray(first, np.float32), np.asarray(second, np.float32)


def _scale(x: Planes, gain: Planes, shift: Planes) -> None:
    x *= gain
    x += shift


def _ends(plane: Planes, window: tuple[float | str, ...]) -> tuple[float, float]:
    found = iter(np.percentile(plane, [float(end[:-1]) for end in window if isinstance(end, str)]))
    darkest, brightest = (float(next(found) if isinstance(end, str) else end) for end in window)
    return darkest, brightest


def _standardise(plane: Planes, nonzero: bool) -> tuple[float, float]:
    counted = plane != 0 if nonzero else np.True_
    sample = plane[counted] if nonzero else plane
    centre, spread = (float(sample.mean()), float(sample.std()) or 1.0) if sample.size else (0.0, 1.0)
    np.subtract(plane, centre, out=plane, where=counted)
    plane /= spread
    return centre, spread

"""A picture's values as the model's, and back: the window, the range, the z-score, the mean and std."""

from dataclasses import dataclass
from typing import Any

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
    x = np.moveaxis(values, -1, 0).astype(np.float32, order="C")
    windows = options.windows or ((0.0, white),)
    ends = [_ends(plane, windows[number % len(windows)]) for number, plane in enumerate(x)]
    (darkest, brightest), (low, high) = (
        (_by_channel(end, x) for end in zip(*ends, strict=True)),
        options.range or (0, 1),
    )
    if options.window:
        x.clip(darkest.astype(np.float32), brightest.astype(np.float32), out=x)
    mean, std = _by_channel(options.mean, x), _by_channel(options.std, x)
    gain = (high - low) / np.where(brightest > darkest, brightest - darkest, 1)  # percentiles may coincide
    if not options.normalize:
        _scale(x, gain / std, (low - darkest * gain - mean) / std)
        return x, Levels(white, darkest, brightest, np.zeros(1), np.ones(1))
    x -= darkest.astype(np.float32)  # apart, so that the darkest value becomes exactly `low`
    _scale(x, gain, np.array(low))
    centre, spread = np.transpose([_standardise(plane, bool(options.nonzero)) for plane in x])
    _scale(x, 1 / std, -mean / std)
    return x, Levels(white, darkest, brightest, centre, spread)


def restored(y: Planes, levels: Levels, output: Output) -> Planes:
    """A resulting image in the units of its input."""
    measured = (levels.darkest, levels.brightest, levels.centre, levels.spread)
    darkest, brightest, centre, spread = (
        _by_channel(each if each.size == len(y) else each.flat[:1], y) for each in measured
    )
    (low, high), mean, std = output.range or (0, 1), _by_channel(output.mean, y), _by_channel(output.std, y)
    gain = (brightest - darkest) / (high - low)
    _scale(y := y.copy(), std * spread * gain, (mean * spread + centre - low) * gain + darkest)
    return y


def _by_channel(values: Any, x: Planes) -> NDArray[np.float64]:
    return np.reshape(np.asarray(values, np.float64), (-1, *[1] * (x.ndim - 1)))


def _scale(x: Planes, gain: NDArray[Any], shift: NDArray[Any]) -> None:
    x *= gain.astype(np.float32)
    x += shift.astype(np.float32)


def _ends(plane: Planes, window: tuple[float | str, ...]) -> list[float]:
    shares = [float(end[:-1]) for end in window if isinstance(end, str)]
    found = iter(np.percentile(plane, shares) if shares else ())
    return [float(next(found) if isinstance(end, str) else end) for end in window]


def _standardise(plane: Planes, nonzero: bool) -> tuple[float, float]:
    counted = plane != 0 if nonzero else np.True_
    sample = plane[counted] if nonzero else plane
    centre, spread = (float(sample.mean()), float(sample.std()) or 1.0) if sample.size else (0.0, 1.0)
    np.subtract(plane, centre, out=plane, where=counted)
    plane /= spread
    return centre, spread

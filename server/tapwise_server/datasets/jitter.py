"""Random changes of a picture's colours, or of a scan's intensities, in the units that the model takes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapwise_export.media.processing import Input
from tapwise_server.datasets.options import Augment

_LUMA = (0.2989, 0.587, 0.114)
"""Of red, green and blue, as in torchvision."""


class Shades(NamedTuple):
    """What an array's numbers mean."""

    ends: tuple[NDArray[Any], NDArray[Any]] | None = None
    """Black and white, for each channel or for all. None if no fixed numbers stand for them."""
    color: str | None = None
    fill: float = 0.0

    @classmethod
    def of(cls, options: Input) -> "Shades":
        black, white = ((end - np.array(options.mean)) / options.std for end in options.range or (0, 1))
        return cls(None if options.normalize else (black, white), options.color, options.fill)


class Jitter(NamedTuple):
    """One row's draws. Its inputs and its target image all get the same."""

    factors: tuple[float, ...] | None
    """Of brightness, contrast and saturation."""
    intensity: float
    seed: int
    """For the draws of `intensity`, which are as many as an array has channels."""

    @classmethod
    def random(cls, augment: Augment, random: np.random.Generator) -> "Jitter":
        factors = tuple(random.uniform(1 - augment.color, 1 + augment.color, 3).tolist())
        return cls(factors if augment.color else None, augment.intensity, int(random.integers(1 << 62)))

    def applied(self, planes: NDArray[Any], shades: Shades) -> NDArray[Any]:
        """[channels, *spatial], which are left as they are."""
        if not (self.factors or self.intensity):
            return planes
        x = planes.astype(np.float32, order="C")
        flat = x.reshape(len(x), -1)
        if self.factors:
            _recolor(flat, shades, *self.factors)
        if self.intensity:  # as MONAI's RandScaleIntensity, and then its RandStdShiftIntensity, by channel
            draws = np.random.default_rng(self.seed).uniform(-self.intensity, self.intensity, (len(x), 2))
            for plane, (gain, shift) in zip(flat, draws.tolist(), strict=True):
                plane *= 1 + gain
                plane += shift * plane.std()
        return x


def _recolor(x: NDArray[Any], shades: Shades, brightness: float, contrast: float, saturation: float) -> None:
    """In place, as torchvision's `adjust_brightness`, `adjust_contrast` and `adjust_saturation` in turn."""
    black, white = (np.broadcast_to(end, len(x)).astype(np.float32)[:, None] for end in shades.ends or (0, 1))
    if shades.color == "rgba":
        x, black, white = x[:3], black[:3], white[:3]
    is_color = shades.color in ("rgb", "bgr", "rgba")
    luma = _LUMA[:: -1 if shades.color == "bgr" else 1] if is_color else [1 / len(x)] * len(x)

    def blend(factor: float, other: NDArray[Any] | float) -> None:
        np.multiply(x, factor, out=x)
        np.add(x, (1 - factor) * other, out=x)
        if shades.ends:
            x.clip(0, 1, out=x)

    x -= black
    x /= white - black
    blend(brightness, 0.0)
    blend(contrast, float(np.dot(luma, x.mean(1))))
    if is_color:
        blend(saturation, luma[0] * x[0] + luma[1] * x[1] + luma[2] * x[2])
    x *= white - black
    x += black

"""Scores of numbers: images, depth maps and any other tensor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_export.media.resampling.host import HOST
from tapwise_lowering.errors import InputError
from tapwise_lowering.kernels.taps.table import Table, from_taps
from tapwise_server.evaluation import formulas
from tapwise_server.evaluation.scorer import Measurement, Scorer

# SSIM's constants are those of Wang et al. (2004), which are also MONAI's defaults.
_WINDOW, _SIGMA, _C1, _C2 = 11, 1.5, 0.01**2, 0.03**2
_DELTA = 1.25


@dataclass(frozen=True)
class Images(Scorer):
    """The result and the label are float [*spatial, channels]. Pictures of whole numbers come as 0 to 1."""

    data_range: float | None
    ranked_by = "psnr"

    def measure(self, result: NDArray[Any], label: NDArray[Any], valid: NDArray[Any]) -> Measurement:
        darkest, brightest = float(label.min()), float(label.max())
        span = self.data_range or (1.0 if 0 <= darkest <= brightest <= 1 else brightest - darkest or 1.0)
        result, label = result / np.float32(span), label / np.float32(span)
        values = {"psnr": formulas.psnr(float(np.square(result - label).mean(dtype=np.float64)))}
        if label.ndim > 2 and min(label.shape[:-1]) >= _WINDOW:
            channels = range(label.shape[-1])
            values["ssim"] = sum(_ssim(result[..., c], label[..., c]) for c in channels) / len(channels)
        return Measurement(values["psnr"], values=values)


def _ssim(x: NDArray[np.float32], y: NDArray[np.float32]) -> float:
    """The mean over the windows that lie wholly inside."""
    passes = [(axis, _gaussian(side)) for axis, side in enumerate(x.shape)]
    centre = y.mean()  # around it, float32 keeps the variances' digits
    x, y = x - centre, y - centre
    mean_x, mean_y, squares, products = (HOST.apply(each, passes) for each in (x, y, x * x + y * y, x * y))
    variances, covariance = squares - mean_x**2 - mean_y**2, products - mean_x * mean_y
    mean_x, mean_y = mean_x + centre, mean_y + centre
    luminance = (2 * mean_x * mean_y + _C1) / (mean_x**2 + mean_y**2 + _C1)
    return float((luminance * (2 * covariance + _C2) / (variances + _C2)).mean(dtype=np.float64))


@lru_cache(maxsize=64)
def _gaussian(side: int) -> Table:
    offsets = np.arange(_WINDOW)
    weights = np.exp(-0.5 * np.square((offsets - _WINDOW // 2) / _SIGMA))
    index = np.arange(side - _WINDOW + 1, dtype=np.float64)[:, None] + offsets
    return from_taps(side, index, np.broadcast_to(weights / weights.sum(), index.shape))


@dataclass(frozen=True)
class Depth(Scorer):
    """The result and the label are [*spatial]. The result is NaN where a crop left the input out."""

    align: str | None
    ranked_by, lower_is_better = "abs_rel", True

    def measure(self, result: NDArray[Any], label: NDArray[Any], valid: NDArray[Any]) -> Measurement | None:
        known = valid & np.isfinite(label) & (label > 0)
        if not (counted := known & ~np.isnan(result)).any():
            return None
        true = label[counted].astype(np.float64)
        depth = self._aligned(result[counted].astype(np.float64), true)
        values = {
            "abs_rel": float(np.mean(np.abs(depth - true) / true)),
            "rmse": math.sqrt(np.mean(np.square(depth - true))),
            "delta1": float(np.mean((depth < _DELTA * true) & (true < _DELTA * depth))),
        }
        return Measurement(values["abs_rel"], {"known": int(known.sum()), "counted": len(true)}, values)

    def metrics(self, counts: Mapping[str, Any], means: Mapping[str, float]) -> dict[str, Any]:
        coverage = counts["counted"] / counts["known"]
        return {**means, **({"coverage": coverage} if coverage < 1 else {})}

    def _aligned(self, result: NDArray[np.float64], true: NDArray[np.float64]) -> NDArray[np.float64]:
        if self.align == "median":
            if (middle := np.median(result)) <= 0:
                raise InputError("the model's median depth is not above 0, so it cannot be scaled")
            return np.asarray(result * (np.median(true) / middle))
        if self.align == "disparity":  # MiDaS's least squares, with the label's farthest depth as the cap
            columns = np.column_stack([result, np.ones_like(result)])
            return np.asarray(1 / np.maximum(columns @ np.linalg.lstsq(columns, 1 / true)[0], 1 / true.max()))
        return result


class Regression(Scorer):
    """Any numbers. A row may have only one, so its errors are pooled over all rows."""

    ranked_by, lower_is_better = "rmse", True

    def measure(self, result: NDArray[Any], label: NDArray[Any], valid: NDArray[Any]) -> Measurement:
        errors = result.astype(np.float64) - label
        values = {"mse": float(np.square(errors).mean()), "mae": float(np.abs(errors).mean())}
        return Measurement(math.sqrt(values["mse"]), values=values)

    def metrics(self, counts: Mapping[str, Any], means: Mapping[str, float]) -> dict[str, Any]:
        return {"rmse": math.sqrt(means["mse"]), "mae": means["mae"]}

"""From counts to scores. Evaluation and a training job's validation both use these."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_PSNR = 200.0
"""For an exact result, since JSON has no infinity."""


def ratio(part: NDArray[Any], whole: NDArray[Any]) -> NDArray[np.float64]:
    """For each class. It is NaN for a class that has nothing to judge it by."""
    return np.asarray(part / np.where(whole > 0, whole, np.nan), np.float64)


def iou(intersection: NDArray[Any], union: NDArray[Any]) -> NDArray[np.float64]:
    return ratio(intersection, union)


def dice(intersection: NDArray[Any], union: NDArray[Any]) -> NDArray[np.float64]:
    """For a classifier, the same figure is called F1."""
    return ratio(2 * intersection, intersection + union)


def class_mean(scores: NDArray[np.float64]) -> float:
    """Over the classes that have a score. If none has, nothing was there to find, and nothing was found."""
    return 1.0 if np.isnan(scores).all() else float(np.nanmean(scores))


def psnr(mean_square: float) -> float:
    """In decibels, of errors that are shares of the range from black to white."""
    return -10 * math.log10(max(mean_square, 10 ** (-MAX_PSNR / 10)))

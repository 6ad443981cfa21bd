"""JAX's elementwise primitives on vectors, each within a few units in the last place."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from tapwise_lowering.codegen.values import Float, Int

_LN2_HIGH = 355 / 512
"""So short that its product with any exponent is exact."""
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23
"""Adding it leaves a whole number, which is then the sum's lowest bits."""
_EXP = [1 / math.factorial(k) for k in range(8)]
_ERF_IS_ONE = 3.925
# A minimax fit of erf(x) / x in x², up to there.
_ERF_ABOVE = (1.12837911, 0.189987868, 0.0515315421, 0.00359156285, 0.000230484322)
_ERF_BELOW = (1.0, 0.501704812, 0.112908408, 0.0144481389, 0.00105602108, 2.31397698e-05, -1.11899482e-07)


def _polynomial(x: Float, coefficients: Sequence[float]) -> Float:
    return reduce(lambda total, next_: total.fma(x, next_), coefficients[-2::-1], x.filled(coefficients[-1]))


def _clamped(x: Float, low: float, high: float) -> Float:
    """A NaN stays."""
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def _split(x: Float) -> tuple[Int, Float]:
    """n and r, where exp(x) = 2ⁿ exp(r)."""
    shifted = x.fma(1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    return shifted.as_int(), n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))


def _reduced(x: Float) -> tuple[Int, Float]:
    """n and p, where exp(x) = 2ⁿ(1 + p)."""
    n, rest = _split(x)
    return n, (rest * rest).fma(_polynomial(rest, _EXP[2:]), rest)


def _power_of_two(n: Int) -> Float:
    """From its lowest nine bits."""
    return ((n + 127) << 23).as_float()


def exp(x: Float) -> Float:
    """A result below 2⁻¹²⁵ is zero, much as XLA flushes subnormal numbers."""
    n, p = _reduced(_clamped(x, -87.5, 89))
    half = _power_of_two(n - 1)  # 2¹²⁸ itself would overflow
    return p.fma(half, half) * 2


def expm1(x: Float) -> Float:
    n, p = _reduced(_clamped(x, -20, 89))
    half = _power_of_two(n - 1)
    return (abs(x) < 2**-25).select(x, p.fma(half, half - 0.5) * 2)


def logistic(x: Float) -> Float:
    """Shorter than by `exp`, since 2¹²⁸ may overflow here: the result is then zero."""
    n, rest = _split(_clamped(-x, -20, 89))
    return 1 / _polynomial(rest, _EXP[:7]).fma(_power_of_two(n), 1)


def tanh(x: Float) -> Float:
    grown = expm1(_clamped(x, -10, 10) * 2)
    return grown / (grown + 2)


def log(x: Float) -> Float:
    """With x = 2ⁿm and m near 1, log m = 2 artanh((m − 1) / (m + 1))."""
    n = (x.as_int() - x.filled(math.sqrt(0.5)).as_int()) >> 23
    m = (x.as_int() - (n << 23)).as_float()
    ratio = (m - 1) / (m + 1)
    small = n.to_float().fma(_LN2_LOW, ratio * _polynomial(ratio * ratio, [2 / k for k in (1, 3, 5, 7, 9)]))
    y = (x < math.inf).select(n.to_float().fma(_LN2_HIGH, small), x)
    return x.equals(0).select(-math.inf, (x < 0).select(math.nan, y))


def log1p(x: Float) -> Float:
    """The quotient makes up for the rounding of 1 + x."""
    rounded = x + 1
    return (rounded.equals(1) | x.equals(math.inf)).select(x, log(rounded) * (x / (rounded - 1)))


def erf(x: Float) -> Float:
    square = x * x
    y = x * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW)
    return (x > _ERF_IS_ONE).select(1, (x < -_ERF_IS_ONE).select(-1, _clamped(y, -1, 1)))


def maximum(a: Float, b: Float) -> Float:
    return ((a > b) | a.is_nan()).select(a, b)


def minimum(a: Float, b: Float) -> Float:
    return ((a < b) | a.is_nan()).select(a, b)


def _comparison(relation: str) -> Callable[..., Any]:
    return lambda a, b: a.compare(relation, b)


COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
COSTLY: dict[str, Callable[..., Any]] = {
    "erf": erf,
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "logistic": logistic,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "tanh": tanh,
}
OF_FLOATS: dict[str, Callable[..., Any]] = {
    **COSTLY,
    **{name: getattr(operator, name) for name in ("abs", "add", "mul", "neg", "sub")},
    **{name: _comparison(relation) for name, relation in COMPARISONS.items()},
    "add_any": operator.add,
    "div": operator.truediv,
    "floor": Float.floor,
    "max": maximum,
    "min": minimum,
    "sqrt": Float.sqrt,
    "square": lambda x: x * x,
}
OF_BOOLS: dict[str, Callable[..., Any]] = {
    "and": operator.and_,
    "not": operator.invert,
    "or": operator.or_,
    "xor": operator.xor,
}
SELDOM = "seldom"
"""A select whose last operand few rows need. The other rows do not compute it."""
SELECTS = dict.fromkeys(("select_n", SELDOM), lambda which, no, yes: which.select(yes, no))
FMA = "fma"
FUNCTIONS = OF_FLOATS | OF_BOOLS | SELECTS | {FMA: Float.fma}
REDUCTIONS: dict[str, tuple[Callable[[Float, Float], Float], float]] = {
    "reduce_sum": (operator.add, 0.0),
    "reduce_max": (maximum, -math.inf),
    "reduce_min": (minimum, math.inf),
}
"""How each combines two values, and where it starts."""

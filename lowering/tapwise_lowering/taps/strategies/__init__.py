"""Ways to apply one concrete table along one axis. They agree up to the order of a sum."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from tapwise_lowering.taps.strategies import gather, matrix, polyphase, slices
from tapwise_lowering.taps.table import Table


class Strategy(NamedTuple):
    fits: Callable[[Table], bool]
    apply: Callable[[Array, Table, int], Array]
    """Sums the taps in the array's own dtype. The table's runs are left to the caller."""
    floats_only: bool = False


STRATEGIES: dict[str, Strategy] = {
    "gather": Strategy(lambda table: True, gather.apply),
    "polyphase": Strategy(polyphase.fits, polyphase.apply),
    "matrix": Strategy(matrix.fits, matrix.apply, floats_only=True),
    "slices": Strategy(slices.fits, slices.apply),
}

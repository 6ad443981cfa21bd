"""A stretch of a map's outputs, as a map of the few inputs that they read."""

from dataclasses import dataclass

from tapwise_lowering.kernels.taps.algebra import Algebra, Values, clip
from tapwise_lowering.kernels.taps.axis_map import AxisMap, Taps
from tapwise_lowering.kernels.taps.table import table_of


@dataclass(frozen=True)
class Stripe(AxisMap):
    whole: AxisMap
    first_input: int
    first_output: int

    @classmethod
    def of(cls, whole: AxisMap, start: int, stop: int) -> "Stripe":
        read = table_of(whole).index[start:stop]
        return cls(int(read.max() - read.min()) + 1, stop - start, whole, int(read.min()), start)

    def taps(self, xp: Algebra, outputs: Values) -> Taps:
        index, weight = self.whole.taps(xp, outputs + self.first_output)
        return Taps(clip(xp, index - self.first_input, 0.0, xp.number(self.in_size - 1)), weight)

    def transposed_taps(self, xp: Algebra) -> Taps:
        raise TypeError("a stripe has concrete sizes, so its table is transposed as a whole")

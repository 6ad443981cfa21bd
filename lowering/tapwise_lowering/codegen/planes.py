"""A picture's few channels fill no vector, so they are read along its rows and then interleaved."""

from collections.abc import Sequence

from tapwise_lowering.codegen.builder import Builder
from tapwise_lowering.codegen.formula import FEW, LOAD, Count, Formula, Pattern, Source, Step
from tapwise_lowering.codegen.indexing import NotIndexableError
from tapwise_lowering.codegen.values import Float, Pointer


def along_pixels(source: Source, sizes: Sequence[int], lanes: int) -> Formula | None:
    """The same values with a result for each channel, and the last of the `sizes` as their row."""
    if sum(part.width for part in source) > FEW or sizes[-1] < lanes:
        return None
    steps, results = list[Step](), list[int]()
    try:
        for part, channel in [(each, n) for each in source for n in range(each.width)]:
            first = len(steps)
            for op, operands, detail in part.steps:
                if op == LOAD:
                    own = detail.indexing.taken((*sizes, part.width), len(sizes), range(channel, channel + 1))
                    Pattern.of(own.axes(sizes)[-1], lanes, periodic=False)
                    detail = detail._replace(indexing=own)
                steps.append(Step(op, tuple(first + n for n in operands), detail))
            results.append(first + part.results[0])
    except NotIndexableError:
        return None
    return Formula(sizes[-1], tuple(steps), tuple(results))


def store_interleaved(b: Builder, planes: Sequence[Float], target: Pointer, count: Count) -> None:
    """As pixels, of which `count` are in use."""
    lanes, channels = b.lanes, len(planes)
    first, second, third, fourth = [*planes, *[planes[0]] * (FEW - channels)]
    low, high = first.shuffle(range(2 * lanes), second), third.shuffle(range(2 * lanes), fourth)
    for start in range(0, channels * lanes, lanes):
        picked = [n % channels * lanes + n // channels for n in range(start, start + lanes)]
        used = None if count is None else b.index(count) * channels - start
        (target + start).store(low.shuffle(picked, high), used)

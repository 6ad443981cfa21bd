"""The `--input` option, as people type it."""

import math
import re
from collections.abc import Sequence

import numpy as np

from tapwise_export.storage import Arrays
from tapwise_lowering.errors import InputError

MAX_SAMPLE_ELEMENTS = 1 << 30
_EXAMPLE = "x=batch:2,3,height:64,width:64"
_AXIS = re.compile(r"(?:([A-Za-z_]\w*)\s*:\s*)?(\d{1,12})", re.ASCII)


def named(options: Sequence[str], example: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for option in options:
        name, _, value = (part.strip() for part in option.partition("="))
        if not (name and value):
            raise InputError(f"--input: expected something like {example}, got {option!r}")
        if name in values:
            raise InputError(f"--input {name} is given twice")
        values[name] = value
    return values


def sample_inputs(options: Sequence[str]) -> tuple[Arrays, dict[str, dict[int, str]]]:
    """Seeded normal noise of each shape, and the axes that were given a name."""
    random, sample, dynamic = np.random.default_rng(0), {}, {}
    for name, text in named(options, _EXAMPLE).items():
        axes = []
        for part in text.strip("[]()").rstrip(", ").split(","):
            found = _AXIS.fullmatch(part.strip())
            if found is None or int(found[2]) == 0:
                raise InputError(
                    f"--input {name}: expected a size above 0, or name:size for a dynamic axis, "
                    f"as in {_EXAMPLE}; got {part.strip()!r}"
                )
            axes.append((found[1], int(found[2])))
        shape = [size for _, size in axes]
        if math.prod(shape) > MAX_SAMPLE_ELEMENTS:
            raise InputError(
                f"--input {name}: shape {shape} is over the limit of {MAX_SAMPLE_ELEMENTS} elements"
            )
        sample[name] = random.standard_normal(shape, np.float32)
        dynamic[name] = {axis: label for axis, (label, _) in enumerate(axes) if label}
    return sample, {name: axes for name, axes in dynamic.items() if axes}

"""The op family as one table. Each case runs on `torch.nn.functional` or on `tapwise.ops`, passed as `F`."""

import random

import pytest

from tests.support import HAS_LANCZOS

slow = pytest.mark.conformance


def _resize(**arguments):
    return lambda F, x: F.interpolate(x, **arguments)


def _pad(amounts, mode, **arguments):
    return lambda F, x: F.pad(x, amounts, mode, **arguments)


def cases(rank):
    """Name → function of (F, x), for inputs whose spatial axes are at least 4 long."""
    linear, size = ("linear", "bilinear", "trilinear")[rank - 1], (9, 3, 13)[:rank]
    found = {}
    for mode in ("nearest", "nearest-exact", "area", linear, *["bicubic"] * (rank == 2)):
        name = mode.replace("-", "_")
        found[f"{name}_size"] = _resize(size=size, mode=mode)
        found[f"{name}_twice"] = _resize(scale_factor=2, mode=mode)
        found[f"{name}_scale"] = _resize(scale_factor=(1.7, 0.6, 1.5)[:rank], mode=mode)
        if mode in (linear, "bicubic"):
            found[f"{name}_corners"] = _resize(size=size, mode=mode, align_corners=True)
            found[f"{name}_recomputed"] = _resize(scale_factor=1.7, mode=mode, recompute_scale_factor=True)
    for mode in ("bilinear", "bicubic", *["lanczos"] * HAS_LANCZOS) if rank == 2 else ():
        found[f"{mode}_aa_size"] = _resize(size=size, mode=mode, antialias=True)
        found[f"{mode}_aa_half"] = _resize(scale_factor=0.5, mode=mode, antialias=True)
        found[f"{mode}_aa_scale"] = _resize(scale_factor=(0.6, 1.7), mode=mode, antialias=True)
        if mode != "lanczos":
            found[f"{mode}_aa_corners"] = _resize(size=(4, 4), mode=mode, antialias=True, align_corners=True)
    for mode in ("constant", "reflect", "replicate", "circular"):
        found[f"pad_{mode}"] = _pad((1, 3, 2, 0, 3, 3)[: 2 * rank], mode)
        found[f"pad_{mode}_mixed"] = _pad((-1, 2, 2, -1, 0, -2)[: 2 * rank], mode)
    found["pad_value"] = _pad((2, 1), "constant", value=7)
    found["max_pool"] = lambda F, x: getattr(F, f"adaptive_max_pool{rank}d")(x, (3, 5, 2)[:rank])
    return found


def some(found, count, seed):
    """That many cases or samples, in their order, picked by a seed. All of them for a count of None."""
    keys = list(found) if isinstance(found, dict) else range(len(found))
    if count is None or len(keys) <= count:
        return found
    kept = sorted(random.Random(str(seed)).sample(keys, count), key=keys.index)
    return {key: found[key] for key in kept} if isinstance(found, dict) else [found[key] for key in kept]


def quick_and_whole(count):
    """Runs a test with `count` for `some` by default, and with None under the conformance marker."""
    return pytest.mark.parametrize(
        "count", [pytest.param(count, id="some"), pytest.param(None, id="all", marks=slow)]
    )


def copies(name):
    """Whether a case must give the same bits."""
    return name.startswith(("nearest", "pad", "max_pool"))


def takes_uint8(name, rank):
    return name.startswith(("nearest", "pad")) or (rank == 2 and name.startswith(("bi", "lanczos")))


SHAPES = {1: (2, 3, 11), 2: (2, 3, 8, 10), 3: (2, 2, 5, 6, 7)}
OTHER_SHAPES = {1: (3, 3, 37), 2: (1, 3, 13, 7), 3: (1, 2, 8, 5, 4)}

"""PyTorch's own samples: all of them, and those of the resize and pad family."""

from functools import cache

import torch

from tests.support import HAS_LANCZOS, to_numpy

_RESIZES = ["nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear", "area"]
ENTRIES = [
    *(f"nn.functional.interpolate:{mode}" for mode in _RESIZES + ["lanczos"] * HAS_LANCZOS),
    *(
        f"nn.functional.pad:{mode}"
        for mode in ("constant", "reflect", "replicate", "replicate_negative", "circular")
    ),
    *(f"nn.functional.adaptive_{kind}_pool{rank}d:" for kind in ("avg", "max") for rank in (1, 2, 3)),
    *(f"nn.functional.{name}:" for name in ("pixel_shuffle", "pixel_unshuffle", "grid_sample")),
    *(f"nn.functional.upsample_{mode}:" for mode in ("nearest", "bilinear")),
    *(
        f"{name}:"
        for name in ("constant_pad_nd", "grid_sampler_2d", "grid_sampler_3d", "_upsample_bilinear2d_aa")
    ),
]


@cache
def database():
    """Each entry under its name, and its variant's after a colon."""
    from torch.testing._internal.common_methods_invocations import op_db

    return {f"{info.name}:{info.variant_test_name}".removesuffix(":"): info for info in op_db}


def samples(entry):
    """Each sample as its tensors, and a function that calls any op with them in their places."""
    if (entry := entry.removesuffix(":")) not in database():
        return None, []
    info, found = database()[entry], []
    torch.manual_seed(0)
    for sample in info.sample_inputs("cpu", torch.float32):
        count = 1 + sum(isinstance(arg, torch.Tensor) and arg.is_floating_point() for arg in sample.args)
        arguments = [sample.input, *sample.args]
        rest = [arg.tolist() if isinstance(arg, torch.Tensor) else arg for arg in arguments[count:]]

        def call(op, *tensors, rest=rest, kwargs=sample.kwargs):
            result = op(*tensors, *rest, **kwargs)
            return result if isinstance(result, tuple) else (result,)

        found.append(([to_numpy(tensor) for tensor in arguments[:count]], call))
    return info.op, found

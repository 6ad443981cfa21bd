"""Between PyTorch's tensors and NumPy's arrays, bfloat16 included."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tapwise_lowering.dtypes import DTYPES, DType, dtype_named


def numpy_dtype(dtype: torch.dtype) -> DType:
    return dtype_named(str(dtype).removeprefix("torch."))


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """Shares memory with the tensor where it can."""
    dtype, tensor = numpy_dtype(tensor.dtype), tensor.detach().cpu().resolve_conj().contiguous()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy().view(dtype)


def to_torch(array: NDArray[Any]) -> torch.Tensor:
    """A contiguous copy, so that a model that writes to its input spoils nothing."""
    array = np.array(array, order="C")
    if array.dtype == DTYPES["bfloat16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)

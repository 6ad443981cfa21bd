"""The sample of an export: the user's own data, or noise."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from tapwise_export.errors import summary
from tapwise_export.format import storage
from tapwise_export.format.storage import Arrays
from tapwise_export.media import folders
from tapwise_export.media.preprocess import as_sample
from tapwise_export.media.processing import Processing
from tapwise_export.sources.axes import Dynamic
from tapwise_export.sources.options import Options
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.dtypes import FLOAT32, DType
from tapwise_lowering.ir.signature import Shapes, check_names


def noise(shapes: Shapes, dtypes: Mapping[str, DType]) -> Arrays:
    """Seeded, and float32 where no dtype is given."""
    random = np.random.default_rng(0)

    def draw(shape: Sequence[int], dtype: DType) -> Any:
        if dtype.kind in "biu":  # 0 and 1 are valid as ids and as masks
            return np.asarray(random.integers(0, 256 if dtype.name == "uint8" else 2, shape, np.uint8), dtype)
        return np.asarray(random.standard_normal(shape, np.float32), dtype)

    return {name: draw(shape, dtypes.get(name, FLOAT32)) for name, shape in shapes.items()}


def from_named(options: Options, first_input: str) -> tuple[Arrays, Dynamic]:
    """The command's sample and its dynamic axes. With no --input, the model's own inputs are in `kwargs`."""
    assert options.named is not None
    declared = noise(options.shapes, options.named.dtypes)
    inputs, dynamic = dict(declared or options.kwargs), options.dynamic or {}
    if options.named.file is not None:
        inputs = read(options.named.file, inputs, first_input, options.processing)
        check_against(inputs, declared, dynamic)
    return inputs, {name: axes for name, axes in dynamic.items() if name in inputs}


def read(path: Path, declared: Arrays, first_input: str, processing: Any) -> Arrays:
    """Tensors by name, or one picture. `declared` is noise of the shapes and dtypes that --input gave."""
    name = next(iter(declared), first_input)
    if path.suffix.lower() not in (".npy", ".npz", ".safetensors"):
        return {name: _picture(path, name, declared, processing)}
    try:
        loaded = storage.read_tensors(path) if path.suffix.lower() == ".safetensors" else np.load(path)
        arrays = {name: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, SafetensorError) as error:
        raise InputError(f"--sample {path} cannot be read: {summary(error, lines=1)}") from None
    if list(arrays) == ["arr_0"]:  # numpy.savez with no name
        arrays = {name: arrays["arr_0"]}
    if (
        processing is not None
        and name in declared
        and name in arrays
        and arrays[name].ndim < declared[name].ndim
    ):
        return {name: _picture(path, name, declared, processing)}
    return {name: array.astype(array.dtype.name, copy=False) for name, array in arrays.items()}


def check_against(sample: Arrays, declared: Arrays, dynamic: Dynamic) -> None:
    check_names("input", declared, sample, complete=False)
    for name, like in declared.items():
        got = sample[name]
        fixed = [axis for axis in range(like.ndim) if axis not in dynamic.get(name, ())]
        if (got.dtype, got.ndim) != (like.dtype, like.ndim) or any(
            got.shape[a] != like.shape[a] for a in fixed
        ):
            raise InputError(
                f"--sample has {name!r} as {got.dtype}{list(got.shape)}, "
                f"but --input says {like.dtype}{list(like.shape)}"
            )


def _picture(path: Path, name: str, declared: Arrays, processing: Any) -> Any:
    if processing is None or name not in declared:
        raise InputError(f"--sample {path}: a picture needs --processing, and --input for the model's shape")
    options = Processing.from_json(processing).of_input(name)
    return as_sample(options, folders.read_file(path), str(path), name, declared[name])

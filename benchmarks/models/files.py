"""A model's data, bundle and ONNX file."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

import tapwise


def write(name: str, folder: Path) -> tuple[int, ...]:
    """Returns its batch sizes. What is in the folder already is kept."""
    import torch

    from benchmarks.models.suite import SUITE, build

    entry = SUITE[name]
    if not (folder / "bundle").exists():
        folder.mkdir(parents=True, exist_ok=True)
        model, x = build(name), torch.randn(max(entry.batches), *entry.row)
        with torch.no_grad():
            y = model(x)
        for file, tensor in {"x": x, "expected": y, "target": torch.randn_like(y)}.items():
            np.save(folder / f"{file}.npy", tensor.contiguous().numpy())
        if find_spec("onnxscript"):
            batch = ({0: torch.export.Dim("batch")},)
            torch.onnx.export(model, (x[:2],), folder / "model.onnx", dynamic_shapes=batch, verbose=False)
        tapwise.export(model, (x[:2],), folder / "bundle", dynamic={"x": {0: "batch"}}, formats=[])
    return entry.batches

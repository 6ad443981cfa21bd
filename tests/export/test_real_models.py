"""Other people's models: exported, verified in both formats, differentiated, and run at a new shape."""

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import tapwise
from tests.real_models import MODELS
from tests.support import assert_matches, run_onnx, to_numpy


@pytest.mark.conformance
@pytest.mark.parametrize("name", MODELS)
def test_real_model(name, tmp_path):
    model, kwargs, dynamic, shape = MODELS[name]()
    bundle = tapwise.export(model, (), tmp_path / name, kwargs=kwargs, dynamic=dynamic)
    for form in ("xla", "onnx", "stablehlo/cpu-forward", "stablehlo/cpu-backward"):
        assert bundle.manifest.formats[form].state == "verified", bundle.manifest.formats[form]

    inputs = {
        spec.name: np.resize(np.asarray(kwargs[spec.name]).ravel()[::-1], shape)
        for spec in bundle.graph.inputs
    }
    with torch.no_grad():
        result = model.eval()(**(kwargs | {key: torch.tensor(x) for key, x in inputs.items()}))
    expected = [to_numpy(y) for y in pytree.tree_leaves(result)]
    for outputs in (bundle.run(inputs), run_onnx(bundle, inputs)):
        for actual, wanted in zip(outputs.values(), expected, strict=True):
            scale = min(1, np.abs(wanted).max())  # small outputs are held to their own size
            assert_matches(actual / scale, wanted / scale, 1e-4)

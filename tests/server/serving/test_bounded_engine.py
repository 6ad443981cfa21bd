import numpy as np
import onnx
import pytest

import tapwise
from tapwise_export.errors import DoesNotFitError
from tapwise_export.runtime.engine import Key
from tapwise_server.serving.bounded_engine import BoundedEngine

MODEL = """<ir_version: 9, opset_import: ["": 18]>
g (float[1] x, int64[1] size) => (float[n] y) { y = Expand(x, size) }"""


def test_an_output_whose_size_depends_on_the_data_is_never_allocated_past_the_limit(tmp_path):
    def inputs(values):
        return {"x": np.float32([2]), "size": np.int64([values])}

    onnx.save(onnx.parser.parse_model(MODEL), path := tmp_path / "expand.onnx")
    bundle = tapwise.export(path, tuple(inputs(3).values()), tmp_path / "bundle", engine="onnxruntime")
    run = BoundedEngine(bundle, 10 << 20).at_once(Key(None, (), None)).run
    for values in (1 << 20, 1 << 36, 1 << 21, 1 << 22, 1 << 21):
        if values * 4 > 10 << 20:
            with pytest.raises(DoesNotFitError, match="--max-request-memory-mb"):
                run(inputs(values), 0)
        else:
            assert run(inputs(values), 0)["y"].sum() == 2 * values

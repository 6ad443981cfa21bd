"""ONNX's own node tests, which its package generates, and how one is judged."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from tapwise import onnx_backend


@cache
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def _value(given):
    if isinstance(given, list):
        return [_value(item) for item in given]
    if isinstance(given, onnx.TensorProto):
        return onnx.numpy_helper.to_array(given)
    return None if given is None else np.asarray(given)


def _compare(actual, expected, case):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            _compare(*pair, case)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
    else:  # the case's own tolerance and, for bfloat16, the two last places that ONNX's runner allows
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, case.atol)


def check(case):
    prepared = onnx_backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        _compare(list(prepared.run(_value(list(inputs)))), _value(list(outputs)), case)

"""Quantised models: a tie may round the other way, and nothing else may differ."""

import re
from types import SimpleNamespace

import pytest
import torch
from onnxruntime.quantization import quantize_static
from torch import nn
from torch.ao import quantization

import tapwise
from tapwise_export.compiler import checks
from tapwise_export.compiler.local import LocalCompiler
from tapwise_export.compiler.program import Program
from tapwise_lowering.rules import RULES
from tests.support import onnx_files
from tests.support.references import (
    FORMS,
    Many,
    assert_matches,
    assert_verified,
    in_torch,
    noise,
    onnx_ops,
    torch_grads,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range")
THREE_CONVOLUTIONS = """(float[n, 16, 48, 48] x) => (float[n, 16, 42, 42] y) {
    a = Conv(x, u) b = Relu(a) c = Conv(b, v) d = Relu(c) y = Conv(d, w) }"""


def test_fake_quantize_has_pytorchs_values_and_straight_through_gradient(export):
    scales, zeros = torch.tensor([0.1, 0.02, 0.25]), torch.tensor([0, 3, -2], dtype=torch.int32)
    functions = {
        "numbers": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.01, 100, 0, 255),
        "tensors": lambda x: torch.fake_quantize_per_tensor_affine(x, scales[:1], zeros[1:2], 0, 15),
        "channels": lambda x: torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -8, 7),
        "wide": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.001, 0, -1024, 1023),
        "float_zeros": lambda x: torch.fake_quantize_per_channel_affine(x, scales, zeros + 0.3, 1, -8, 7),
    }
    x = noise(2, 3, 20)
    x[0, 2, :4] = [0.125, 0.375, -0.125, 0.625]  # exact ties
    bundle = export(Many(functions), x, formats=["onnx"], quick=True)
    assert_verified(bundle, ["xla", "onnx"])
    assert onnx_ops(bundle).count("QuantizeLinear") == 3
    outputs, grad = bundle.run({"x": x}), noise(*x.shape, seed=1)
    for name, function in functions.items():
        assert_matches(outputs[name], in_torch(function, x), 1e-7)
    expected = sum(torch_grads(function, [x], grad)[0] for function in functions.values())
    assert_matches(bundle.backward({"x": x}, dict.fromkeys(functions, grad))["x"], expected)


def trained_with_quantization(version):
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.Conv2d(16, 4, 3)]
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    model = quantization.prepare_qat(quantization.fuse_modules_qat(model, [["1", "2", "3"]]))
    model(torch.randn(4, 3, 32, 32))
    return model.eval()


def test_observers_that_are_still_on_are_refused(export):
    with pytest.raises(tapwise.ExportError, match="disable_observer"):
        export(trained_with_quantization(1), noise(2, 3, 8, 8))


@pytest.mark.parametrize(
    "version", [pytest.param(0, marks=pytest.mark.conformance), pytest.param(1, marks=pytest.mark.acceptance)]
)
def test_a_model_from_quantization_aware_training(export, version):
    model = trained_with_quantization(version).apply(quantization.disable_observer)
    bundle = export(model, noise(2, 3, 64, 64), dynamic={"input": {0: "batch"}})
    assert_verified(bundle)
    assert_verified(bundle, ["training"])


@pytest.mark.conformance
def test_a_converted_model_with_integer_tensors(export):
    from torch.ao.quantization.fx import _decomposed  # noqa: F401

    ops, weight = torch.ops.quantized_decomposed, torch.randint(-127, 127, (4, 3, 3, 3), dtype=torch.int8)
    activations, weights = (0.02, 3, -128, 127, torch.int8), (torch.rand(4) / 99, torch.zeros(4).long(), 0)

    def requantize(x):
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *activations), *activations)

    def convolve(x):
        filters = ops.dequantize_per_channel(weight, *weights, -127, 127, torch.int8)
        return requantize(torch.conv2d(requantize(x), filters))

    assert_verified(export(Many({"y": convolve}), noise(2, 3, 32, 32)), FORMS[:3])


@pytest.fixture
def int8_file(tmp_path):
    weights = {name: noise(16, 16, 3, 3, seed=at) / 12 for at, name in enumerate("uvw")}
    model = onnx_files.parsed(THREE_CONVOLUTIONS, **weights)
    batches = iter([{"x": noise(2, 16, 48, 48)}])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    quantize_static(onnx_files.saved(model, tmp_path), tmp_path / "int8.onnx", reader)
    return tmp_path / "int8.onnx"


def test_a_statically_quantized_file_is_accepted_and_its_ties_are_counted(int8_file, tmp_path):
    bundle = tapwise.export(int8_file, None, tmp_path / "bundle", quick=True)
    assert_verified(bundle, ["xla", "onnx"])
    counts = re.search(r"([\d,]+) of ([\d,]+) quantised values", bundle.manifest.formats["xla"].reason)
    tipped, values = (int(text.replace(",", "")) for text in counts.groups())
    assert tipped < values / 1000
    assert bundle.manifest.tolerance_override < 8 / 127
    program, sizes = Program(bundle.graph, bundle.manifest.weights), {"n": 5}
    assert checks.check(bundle, program, sizes, LocalCompiler(True).compile(program, sizes)).checked


def test_a_fault_smaller_than_a_step_is_no_tie(int8_file, tmp_path, monkeypatch):
    conv = RULES["onnx.Conv"]
    wrong = conv._replace(lower=lambda *args, **options: conv.lower(*args, **options) * 1.002)
    monkeypatch.setitem(RULES, "onnx.Conv", wrong)
    with pytest.raises(tapwise.VerificationError, match="more than the rounding of a tie"):
        tapwise.export(int8_file, None, tmp_path / "bundle", formats=[], shortcuts=False, quick=True)

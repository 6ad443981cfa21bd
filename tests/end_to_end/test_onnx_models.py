"""Whole models that exist as ONNX files."""

import numpy as np
import pytest

import tapwise
from tapwise_export.onnx_file.weights import write_with_weights
from tapwise_lowering.expressions import render
from tests.onnx_files import in_onnx_runtime, noise, parsed, saved
from tests.support import assert_matches

pytestmark = pytest.mark.conformance

# A sub-pixel network over a bilinear enlargement, as exporters wrote one at opset 10.
SUPER_RESOLUTION = """(float[1, 3, 32, 32] x) => (float[1, 3, 96, 96] y)
<int64[6] split = {-1, 3, 3, 3, 32, 32}, int64[4] whole = {-1, 3, 96, 96}, float[4] thrice = {1, 1, 3, 3}> {
  padded = Pad<mode = "reflect", pads = [0, 0, 2, 2, 0, 0, 2, 2]>(x)
  first = Conv(padded, w1, b1)
  active = Relu(first)
  second = Conv<pads = [1, 1, 1, 1]>(active, w2, b2)
  blocks = Reshape(second, split)
  moved = Transpose<perm = [0, 1, 4, 2, 5, 3]>(blocks)
  detail = Reshape(moved, whole)
  base = Resize<mode = "linear">(x, thrice)
  sum = Add(base, detail)
  y = Clip<min = 0.0, max = 1.0>(sum)
}"""


def assert_verified(bundle):
    forms = ("xla", "onnx", "stablehlo/cpu-forward", "stablehlo/cpu-backward", "training")
    assert {form: bundle.manifest.formats[form].state for form in forms} == dict.fromkeys(forms, "verified")


def test_a_fixed_size_super_resolution_file_enlarges_any_photo_by_tiles(tmp_path):
    import torch
    from monai.inferers import sliding_window_inference

    shapes = {"w1": (16, 3, 5, 5), "b1": (16,), "w2": (27, 16, 3, 3), "b2": (27,)}
    file = saved(parsed(SUPER_RESOLUTION, 10, **{n: 0.03 * noise(*s) for n, s in shapes.items()}), tmp_path)
    processing = {"input": {"fit": "tile"}, "output": {"kind": "image"}}
    bundle = tapwise.export(file, None, tmp_path / "bundle", processing=processing)
    assert_verified(bundle)
    photo = np.random.default_rng(0).integers(0, 256, (75, 50, 3), np.uint8)
    expected = sliding_window_inference(
        torch.from_numpy(photo.transpose(2, 0, 1)[None] / np.float32(255)),
        (32, 32),
        1,
        lambda tile: torch.from_numpy(in_onnx_runtime(file, {"x": tile.contiguous().numpy()})[0]),
        overlap=0.25,
    )
    levels = expected[0].numpy().transpose(1, 2, 0) * 255
    enlarged = bundle.predict(photo).array
    assert (enlarged.dtype, enlarged.shape) == (np.uint8, (225, 150, 3))
    assert np.abs(enlarged - levels).max() <= 0.5 + 255e-5  # one rounding


def test_minilm_is_exported_differentiated_and_written_back(tmp_path):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    bundle = tapwise.export(file, None, tmp_path / "bundle")
    assert_verified(bundle)
    assert bundle.graph.outputs[0].describe() == "float32[batch_size, sequence_length, 384]"
    assert "sequence_length <= 512" in map(render, bundle.graph.guards)
    assert not any(module.concrete_because for module in bundle.manifest.stablehlo)

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_padding()
    texts = tokenizer.encode_batch(
        ["A cat sleeps.", "Resize and pad, with the same numbers as the source.", "Hi"]
    )
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {name: np.int64([getattr(text, field) for text in texts]) for name, field in fields.items()}
    (before,) = in_onnx_runtime(file, inputs)
    assert_matches(bundle.run(inputs)["last_hidden_state"], before, 1e-4)

    # One small step down the gradient lowers the loss in ONNX Runtime by what the gradient promises.
    target = noise(*before.shape)
    grads = bundle.backward(inputs, {"last_hidden_state": target})
    rate = 1 / sum(float(np.square(grad).sum()) for grad in grads.values())
    write_with_weights(
        bundle, {n: bundle.weights[n] - rate * g for n, g in grads.items()}, tmp_path / "tuned.onnx"
    )
    (after,) = in_onnx_runtime(tmp_path / "tuned.onnx", inputs)
    assert np.vdot((before - after).astype(float), target) == pytest.approx(1, rel=1e-2)

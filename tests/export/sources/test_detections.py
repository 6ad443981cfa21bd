"""ONNX files with regions, deformable convolution and non-maximum suppression, against ONNX Runtime."""

import numpy as np
import pytest

import tapwise
from tests.support.onnx_files import in_onnx_runtime, noise, of_nodes, parsed, saved
from tests.support.references import assert_matches, assert_verified, run_onnx

DETECTOR = """(float[batch, n, 4] boxes, float[batch, 3, n] scores)
    => (float[k, 5] found, int64[k, 1] labels) {
    kept = NonMaxSuppression <center_point_box = %d> (boxes, scores, most, overlap, least)
    labels = Gather <axis = 1> (kept, one)
    places = Gather <axis = 1> (kept, picture_and_box)
    corners = GatherND(boxes, places)
    flat = GatherND(scores, kept)
    score = Unsqueeze <axes = [1]> (flat)
    rows = Concat <axis = 1> (corners, score)
    %s }"""


def detector(ending="found = Identity(rows)", centred=0):
    constants = {"most": [6], "one": [1], "picture_and_box": [0, 2]}
    return parsed(
        DETECTOR % (centred, ending), 12, overlap=np.float32(0.2), least=np.float32(0.8), **constants
    )


@pytest.mark.parametrize(
    ("centred", "quick"), [(0, True), pytest.param(1, False, marks=pytest.mark.acceptance)]
)
def test_a_detector_gives_padded_rows_and_their_count(tmp_path, centred, quick):
    model = detector(centred=centred)
    bundle = tapwise.export(saved(model, tmp_path), None, tmp_path / "bundle", quick=quick)
    assert_verified(bundle, ["xla", "onnx", *([] if quick else ["stablehlo/cpu-backward"])])
    assert "padded" in bundle.manifest.formats["xla"].reason
    for shift in (0, -9):  # the second finds nothing
        inputs = {"boxes": abs(noise(3, 20, 4)), "scores": noise(3, 3, 20) + shift}
        found, labels = in_onnx_runtime(model, inputs)
        rest = ((0, 3 * 3 * 6 - len(found)), (0, 0))
        for outputs in (bundle.run(inputs), run_onnx(bundle, inputs)):
            assert outputs["count"] == len(found)
            assert_matches(outputs["found"], np.pad(found, rest), 0)
            assert_matches(outputs["labels"], np.pad(labels, rest, constant_values=-1), 0)


@pytest.mark.parametrize(
    "ending",
    [
        "mean = ReduceMean <axes = [0]> (rows) found = Sub(rows, mean)",
        "size = Size(rows) count = Cast <to = 1> (size) found = Div(rows, count)",
    ],
)
def test_what_mixes_the_kept_boxes_is_left_to_onnx_runtime(tmp_path, ending):
    shapes = {"boxes": noise(1, 9, 4), "scores": noise(1, 3, 9)}
    with pytest.raises(tapwise.UnsupportedError, match=r"(?s)each box alone.*'found'.*--engine onnxruntime"):
        tapwise.export(saved(detector(ending), tmp_path), shapes, tmp_path / "bundle")


@pytest.mark.parametrize(
    "opset", [pytest.param(11, marks=pytest.mark.conformance), pytest.param(19, marks=pytest.mark.acceptance)]
)
def test_regions_and_deformable_convolution_forward_and_backward(tmp_path, opset):
    low = noise(12, 2) * 6 + 3
    boxes, pictures = np.concatenate([low, low + abs(noise(12, 2, seed=1)) * 9], 1), np.arange(12) % 2
    inputs = {"x": noise(2, 4, 9, 11), "boxes": boxes, "offset": noise(2, 16, 5, 11) * 2}
    bins = {"output_height": 3, "output_width": 2}
    window = {"strides": [2, 1], "pads": [1, 0, 0, 1], "group": 2, "offset_group": 2}
    calls = [
        ("RoiAlign", ["x", "boxes", pictures], bins),
        ("RoiAlign", ["x", "boxes", pictures], {**bins, "sampling_ratio": 2, "spatial_scale": 0.5}),
        ("RoiAlign", ["x", "boxes", pictures], {**bins, "mode": "max"}),
        ("MaxRoiPool", ["x", np.insert(boxes, 0, pictures, axis=1)], {"pooled_shape": [3, 2]}),
        ("DeformConv", ["x", noise(6, 2, 2, 2), "offset", noise(6), noise(2, 8, 5, 11)], window),
    ]
    model = of_nodes(calls[: None if opset >= 19 else -1], inputs, opset)
    for output in model.graph.output:
        output.type.tensor_type.elem_type = 1
    assert_verified(tapwise.export(saved(model, tmp_path), inputs, tmp_path / "bundle"))

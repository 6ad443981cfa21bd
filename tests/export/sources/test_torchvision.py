"""torchvision's own ops, through a whole export. docs/models.md says how to install it."""

import numpy as np
import pytest
import torch
from torch import nn

import tapwise
from tests.support.references import Call2, assert_matches, assert_verified, noise, run_onnx, to_numpy

ops = pytest.importorskip("torchvision.ops")
pytestmark = pytest.mark.conformance


def boxes(count, seed=0):
    """Some lie partly or wholly outside a picture of 24 × 32, and some are smaller than a pixel."""
    random = np.random.default_rng(seed)
    low = random.uniform(-8, 36, (count, 2))
    return np.concatenate([low, low + random.uniform(0, 5.5, (count, 2)) ** 2], 1).astype(np.float32)


def rois(count, seed=0):
    return np.concatenate([np.arange(count, dtype=np.float32)[:, None] % 2, boxes(count, seed)], 1)


def assert_same(bundle, model, inputs):
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs.values()]
    expected = model(*tensors)
    for outputs in (bundle.run(inputs), run_onnx(bundle, inputs)):
        for name, y in expected.items():
            assert_matches(outputs[name], to_numpy(y))
    grads = {name: noise(*y.shape, seed=2) for name, y in expected.items()}
    theirs = torch.autograd.grad(
        [*expected.values()], tensors, [*map(torch.tensor, grads.values())], materialize_grads=True
    )
    for ours, grad in zip(bundle.backward(inputs, grads, [*inputs]).values(), theirs, strict=True):
        assert_matches(ours, to_numpy(grad))


def test_roi_align_and_roi_pool(export):
    def pooled(x, rois):
        return {
            "adaptive": ops.roi_align(x, rois, (3, 2)),
            "aligned": ops.roi_align(x, rois, 2, 0.5, aligned=True),
            "fixed": ops.roi_align(x, rois, 7, 0.75, 2, aligned=True),
            "pool": ops.roi_pool(x, rois, (7, 3), 1.0),
        }

    dynamic = {"x": {2: "height", 3: "width"}, "y": {0: "boxes"}}
    bundle = export(Call2(pooled), noise(2, 3, 24, 32), rois(9), dynamic=dynamic)
    assert_verified(bundle)
    assert_same(bundle, pooled, {"x": noise(2, 3, 30, 21), "y": rois(200, seed=1)})


class Deformed(nn.Module):
    def __init__(self):
        super().__init__()
        self.offsets = nn.Conv2d(4, 36, (3, 2), (2, 1), (1, 2), (1, 2))
        self.grouped = ops.DeformConv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2)
        self.plain = ops.DeformConv2d(4, 2, 3, padding=1, bias=False)

    def forward(self, x):
        offset, mask = self.offsets(x).split([24, 12], 1)
        on_pixels = (x - x.detach())[:, :1].expand(-1, 18, -1, -1)  # as training starts
        return {"masked": self.grouped(x, offset * 5, mask.sigmoid()), "plain": self.plain(x, on_pixels)}


def test_deform_conv2d(export):
    model = Deformed()
    bundle = export(model, noise(2, 4, 9, 8), dynamic={"x": {0: "batch", 2: "height", 3: "width"}})
    assert_verified(bundle)
    assert_same(bundle, model, {"x": noise(3, 4, 6, 13)})


def detect(boxes, scores):
    best, labels = scores.max(1)
    keep = ops.batched_nms(boxes, best, labels, 0.01)[:25]
    return {"boxes": boxes[keep], "scores": best[keep], "labels": labels[keep]}


@pytest.mark.parametrize("dynamic", [{}, {"x": {0: "n"}, "y": {0: "n"}}])
def test_nms_gives_padded_rows_and_their_count(export, dynamic):
    bundle = export(Call2(detect), boxes(30), noise(30, 2), dynamic=dynamic)
    assert_verified(bundle)
    inputs = {"x": boxes(30, seed=1) + np.float32([0, 0, 9, 9]), "y": noise(30, 2, seed=1)}
    expected = detect(*map(torch.tensor, inputs.values()))
    for outputs in (bundle.run(inputs), run_onnx(bundle, inputs)):
        assert outputs["count"] == len(expected["boxes"]) < 25
        for name, y in expected.items():
            assert_matches(outputs[name][: len(y)], to_numpy(y), 0)
        assert outputs["labels"][outputs["count"] :].tolist() == [-1] * (25 - outputs["count"])


def test_what_mixes_the_kept_boxes_is_refused(export):
    model = Call2(lambda boxes, scores: scores[ops.nms(boxes, scores, 0.5)].softmax(0))
    with pytest.raises(tapwise.UnsupportedError, match="each box alone"):
        export(model, boxes(30), noise(30))

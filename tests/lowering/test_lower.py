"""The one entry: its options are arguments, and what a rule knows of an operand comes with the operand."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tapwise_export.compiler import local
from tapwise_export.hardware.devices import CPU
from tapwise_lowering import microbatches
from tapwise_lowering.ir.dtypes import FLOAT32
from tapwise_lowering.ir.graph import Graph, Node, Ref, TensorSpec
from tapwise_lowering.lower import Signature, lower
from tapwise_lowering.options import Options
from tests.support.references import assert_matches, noise

X, WEIGHT = noise(1, 4, 3, 3), noise(2, 8, 1, 1, seed=1)


def head(between):
    """An enlargement, one more op, a concatenation and a 1×1 convolution."""
    nodes = (
        Node("large", "aten.upsample_bilinear2d.default", (Ref("x"), (6, 6), False)),
        Node("next", f"aten.{between}.default", (Ref("large"),)),
        Node("both", "aten.cat.default", ((Ref("next"), Ref("next")), 1)),
        Node("y", "aten.convolution.default", (Ref("both"), Ref("w"), None, 1, 0, 1, False, 0, 1)),
    )
    x, y = TensorSpec("x", FLOAT32, X.shape), TensorSpec("y", FLOAT32, (1, 2, 6, 6))
    return Graph((x,), (y,), (), ("x",), {"w": "w"}, nodes, (Ref("y"),))


@pytest.mark.parametrize(
    ("between", "fast_math", "channels"),
    [("clone", True, [2, 2]), ("clone", False, [4]), ("relu", True, [4])],
)
def test_a_1x1_convolution_moves_only_past_linear_steps_and_only_with_fast_math(between, fast_math, channels):
    lowered = lower(head(between), {}, Options("cpu", fast_math=fast_math), Signature({"w": WEIGHT}))
    assert [resize.shape[1] for resize in lowered.survey().strategies] == channels
    large = getattr(F.interpolate(torch.tensor(X), (6, 6), mode="bilinear"), between)()
    expected = F.conv2d(torch.cat([large, large], 1), torch.tensor(WEIGHT)).numpy()
    assert_matches(
        local.build(lowered, CPU.handle, partial(local.compile_for, "cpu"))(WEIGHT, X)[0], expected
    )


def test_a_pad_is_listed_as_transposed_where_it_reads_the_gradient():
    nodes = (
        Node("wide", "aten.constant_pad_nd.default", (Ref("x"), (1, 1))),
        Node("y", "aten.sin.default", (Ref("wide"),)),
    )
    x, y = TensorSpec("x", FLOAT32, (3,)), TensorSpec("y", FLOAT32, (5,))
    graph = Graph((x,), (y,), (), ("x",), {}, nodes, (Ref("y"),))
    pads = lower(graph, {}, Options("cpu"), Signature({}, of=["y"], wrt=["x"])).survey().strategies
    assert [(pad.transposed, pad.result) for pad in pads] == [(False, [5]), (True, [3])]


def test_microbatches_come_in_the_order_of_the_rows():
    batch = {"x": np.arange(6), "y": np.arange(12).reshape(6, 2)}
    parts = microbatches.run(lambda rows: (rows["x"].tolist(), rows["y"][:, 0].tolist()), batch, 3)
    assert list(parts) == [([0, 1], [0, 2]), ([2, 3], [4, 6]), ([4, 5], [8, 10])]

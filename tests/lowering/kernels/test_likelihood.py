"""The fused resize and cross-entropy, against PyTorch."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tapwise_lowering import boundary, lower
from tapwise_lowering.codegen import primitive
from tapwise_lowering.kernels import likelihood
from tapwise_lowering.options import Options
from tests.support.references import assert_matches, noise


def traced(logits, ids, weights):
    def step(logits, ids, weights):
        def loss(x):
            return ((each := likelihood.log_likelihood(x, ids)) * weights).sum(), each

        return lower.value_and_grad(loss, logits, Options(platform="cpu"))[1:]

    return boundary.trace(step, logits, ids, weights)


@pytest.mark.parametrize(
    ("sizes", "sides", "mode"),
    [((5,), (17,), "linear"), ((7, 5), (23, 11), "bilinear"), ((3, 2, 3), (3, 5, 6), "trilinear")],
)
def test_stripes_give_pytorchs_values_and_gradients(monkeypatch, sizes, sides, mode):
    monkeypatch.setattr(likelihood, "MIN_STRIPE", 1)
    monkeypatch.setattr(likelihood, "MAX_STRIPES", 3)
    logits, weights = noise(2, *sizes, 11) * 3, noise(2, *sides)
    ids = np.random.default_rng(0).integers(0, 11, (2, *sides))
    x = torch.tensor(logits, requires_grad=True)
    resized = F.interpolate(x.movedim(-1, 1), sides, mode=mode)
    expected = -F.cross_entropy(resized, torch.tensor(ids), reduction="none")
    expected.backward(torch.tensor(weights))
    step = traced(logits, ids, weights)
    primitive.register(primitive.library_of(step.jaxpr.jaxpr))
    found, gradient = boundary.call(boundary.compile(boundary.to_stablehlo(step), {}), logits, ids, weights)
    assert_matches(found, expected.detach().numpy())
    assert_matches(gradient, x.grad.numpy())


def test_the_full_size_logits_are_never_stored():
    logits, ids = jax.ShapeDtypeStruct((1, 128, 128, 150), "float32"), np.zeros((1, 512, 512), np.int32)
    step = traced(logits, ids, ids.astype(np.float32))
    primitive.register(primitive.library_of(step.jaxpr.jaxpr))
    assert (
        boundary.compile(boundary.to_stablehlo(step), {}).memory_analysis().temp_size_in_bytes
        < ids.size * 150 * 4 / 2
    )

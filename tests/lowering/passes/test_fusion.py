"""Which ops share a generated kernel. tests/lowering/codegen holds their results against float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tapwise_export.compiler.local import compile_for
from tapwise_lowering import boundary, lower, ops
from tapwise_lowering.codegen.primitive import handlers
from tapwise_lowering.kernels import attention
from tapwise_lowering.kernels.softmax import softmax
from tapwise_lowering.rules.aten import normalization, pooling
from tapwise_lowering.rules.aten.convolution import convolution
from tapwise_lowering.rules.aten.elementwise import gelu, relu
from tests.support.random_programs import CPU
from tests.support.references import assert_matches, noise

X, W = noise(2, 12, 10, 24), noise(24, 24, 1, 1)


def convolve(x, weight=W):
    return convolution(x, weight, None, [1], [0], [1], False, [0], 1, options=CPU)


def kernels_of(function, *arrays):
    """But for those that pack a product's second operand. Nothing but reshapes may be left to XLA."""
    jaxpr = boundary.trace(function, *arrays).jaxpr.jaxpr
    assert {equation.primitive.name for equation in jaxpr.eqns} <= {"kernel", "reshape"}
    return [each.kernel for each in handlers(jaxpr) if type(each.kernel).__name__ != "Pack"]


def names(function):
    """Of a function of a picture that lies channels last."""

    def rewritten(x):
        return lower.inline(lambda: jnp.moveaxis(function(jnp.moveaxis(x, -1, 1)), 1, -1), CPU)

    return [type(kernel).__name__ for kernel in kernels_of(rewritten, X)]


def through_three(x):
    enlarged = ops.interpolate(x, scale_factor=2, mode="bilinear")[..., :12, :10]
    return convolve(ops.pad(jnp.concatenate([x, enlarged], 1), [1] * 4, "reflect"), noise(5, 48, 2, 2))


def attends(x, by_hand):
    q = x.transpose(0, 2, 3, 1)
    y = (
        softmax(q @ q.mT * 0.2 + noise(10, 10)) @ q
        if by_hand
        else attention.by_products(q, q, q, None, False, 0.2, None, CPU)
    )
    return y.transpose(0, 3, 1, 2)


CASES = {
    "any chain is an epilogue": (lambda x: x + jnp.tanh(gelu(convolve(x) * W[:, 0] - 1)) ** 2, ["Direct"]),
    "an activation is read through": (lambda x: convolve(relu(x * W[:, 0])), ["Direct"]),
    "a pad, a concatenation and a resize are never stored": (through_three, ["Direct"]),
    "a layer norm": (
        lambda x: normalization.layer_norm(x.swapaxes(1, 3), [24], W[0, :, 0, 0], None, 1e-5)[0].swapaxes(
            1, 3
        ),
        ["Loop"],
    ),
    "a pool with two readers is stored once": (
        lambda x: convolve(y := pooling._max_pool(2, x, [3], [2], [1])[0]) + y,
        ["Loop", "Direct"],
    ),
    "attention": (partial(attends, by_hand=False), ["Attention"]),
    "attention that is written out": (partial(attends, by_hand=True), ["Attention"]),
}


@pytest.mark.parametrize(("function", "expected"), CASES.values(), ids=CASES)
def test_the_kernels_of(function, expected):
    assert names(function) == expected


def test_the_backward_pass_computes_an_activation_again():
    def gradient(x, weight):
        return lower.value_and_grad(lambda w: ((jnp.tanh(x) @ w).sum(), None), weight, CPU)[2]

    made = kernels_of(lambda *given: gradient(*given), noise(128, 64), noise(64, 64))
    reading = [
        kernel
        for kernel in made
        if any(
            step.op == "tanh"
            for step in kernel.source[0].steps + getattr(kernel, "cotangent", kernel.source)[0].steps
        )
    ]
    assert "Gradient" in [type(kernel).__name__ for kernel in reading]


def test_a_state_is_updated_in_one_pass_and_in_place():
    def step(state, gradient):
        def update():
            mean = 0.9 * state[1] + gradient
            return (state[0] - mean, mean), jnp.float32(0)

        return lower.in_place(update, state, CPU)[0]

    state, gradient = (noise(300, 300), noise(300, 300, seed=1)), noise(300, 300, seed=2)
    assert len(kernels_of(step, state, gradient)) == 1
    compiled = compile_for("cpu", boundary.trace(step, state, gradient, donate_argnums=0))
    assert compiled.memory_analysis().temp_size_in_bytes < gradient.nbytes
    mean = np.float32(0.9) * state[1] + gradient
    for actual, expected in zip(
        compiled(jax.tree.map(jnp.array, state), gradient), (state[0] - mean, mean), strict=True
    ):
        assert_matches(actual, expected, 0)

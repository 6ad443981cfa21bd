"""Which ops share a generated kernel. tests/lowering/codegen holds their results against float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from tapwise_export.compiler.local import compile_for
from tapwise_lowering import boundary, lower, ops
from tapwise_lowering.codegen.primitive import handlers
from tapwise_lowering.kernels import attention
from tapwise_lowering.kernels.softmax import softmax
from tapwise_lowering.passes import weight_folding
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


def test_a_bias_for_each_head_and_a_mask_for_each_window_are_added_as_they_are_read():
    q, bias, mask = noise(8, 6, 49, 32), noise(49, 49, 6, seed=1), noise(8, 1, 49, 49, seed=2)

    def attend(q, bias, mask):
        return lower.inline(lambda: softmax(q @ q.mT + (jnp.moveaxis(bias, -1, 0)[None] + mask)) @ q, CPU)

    *others, last = kernels_of(attend, q, bias, mask)
    assert type(last).__name__ == "Attention"
    assert all(max(kernel.outputs) <= bias.size for kernel in others)
    added = torch.tensor(bias).permute(2, 0, 1) + torch.tensor(mask)
    expected = torch.nn.functional.scaled_dot_product_attention(*[torch.tensor(q)] * 3, added, scale=1)
    assert_matches(compile_for("cpu", boundary.trace(attend, q, bias, mask))(q, bias, mask), expected.numpy())


@pytest.mark.parametrize(("mode", "size"), [("bilinear", (97, 130)), ("bicubic", (30, 41))])
def test_a_large_resize_in_a_users_own_function_is_generated_both_ways(mode, size):
    x, grad = noise(2, 64, 65, 40), noise(2, *size, 40, seed=1)

    def both(x, grad):
        y, pull_back = jax.vjp(partial(ops.interpolate, size=size, mode=mode, channels_last=True), x)
        return y, *pull_back(grad)

    assert jax.jit(both).lower(x, grad).as_text().count("tapwise_handler") >= 2
    leaf = torch.tensor(x, requires_grad=True)
    y = torch.nn.functional.interpolate(leaf.movedim(-1, 1), size, mode=mode).movedim(1, -1)
    y.backward(torch.tensor(grad))
    for actual, expected in zip(jax.jit(both)(x, grad), (y.detach(), leaf.grad), strict=True):
        assert_matches(actual, expected.numpy())


@pytest.mark.parametrize(
    ("mode", "sides", "margins"),
    [
        ("replicate", (90, 70), (2, 2, 2, 2)),
        ("reflect", (90, 70), (3, 1, -2, 4)),
        ("circular", (90, 70), (0, 5, 2, 0)),
        ("replicate", (20, 18, 21), (1, 2, 1, 1, 2, 0)),
    ],
)
def test_a_pads_gradient_is_one_loop_that_copies_all_but_the_edges(mode, sides, margins):
    x = noise(2, *sides, 40)
    leaf = torch.tensor(x, requires_grad=True)
    y = torch.nn.functional.pad(leaf.movedim(-1, 1), margins, mode).movedim(1, -1)
    grad = noise(*y.shape, seed=1)
    grad[0, 0, 1], grad[1, 9, 9] = np.inf, np.nan
    y.backward(torch.tensor(grad))

    def backward(grad):
        return jax.vjp(partial(ops.pad, pad=margins, mode=mode, channels_last=True), x)[1](grad)[0]

    assert jax.jit(backward).lower(grad).as_text().count("tapwise_handler") == 1
    actual, expected = np.asarray(jax.jit(backward)(grad)), leaf.grad.numpy()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)
    inside = (slice(None), *[slice(6, -6)] * len(sides))
    np.testing.assert_array_equal(actual[inside], expected[inside])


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


def test_a_kernel_on_constants_alone_runs_at_load():
    ramp = np.arange(80, dtype=np.float32)
    function = partial(lower.inline, options=CPU)
    closed = jax.make_jaxpr(lambda x: function(lambda: x * jnp.tanh(jnp.outer(ramp, ramp) - 9)))(
        noise(80, 80)
    )
    prepare, main, *_ = weight_folding.split(closed, [])
    assert [len([*handlers(part.jaxpr)]) for part in (prepare, main)] == [1, 1]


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

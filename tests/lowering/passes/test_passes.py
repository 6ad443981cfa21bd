"""The passes change no result, and do what they are for."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxpr_as_fun

from tapwise_export.compiler.local import compile_for
from tapwise_lowering import lower, ops
from tapwise_lowering.options import Options
from tapwise_lowering.passes import weight_folding
from tests.support.references import assert_matches, noise

CPU = Options("cpu", fast_math=True)


def rewritten(function, *arrays):
    return lower.inline(partial(function, *arrays), CPU)


def run(function, *arrays):
    return compile_for("cpu", jax.jit(function).trace(*arrays), one_run=True)(*arrays)


def primitives(closed):
    return [equation.primitive.name for equation in closed.jaxpr.eqns]


def every_rule(x):
    """On 2 × 6 × 1 × 4."""
    other = jnp.arange(48.0).reshape(x.shape)
    shapes = [(48,), (12, 4), (2, 3, 2, 4), (1, 2, 24, 1), (4, 3, 4), (3, 16), (2, 2, 3, 2, 2), (8, 6)]
    return [
        *(x.reshape(shape) for shape in shapes),
        x * other + x.sum(1, keepdims=True) - jnp.where(x > 0, 1, other[:1]),
        x.max((0, 3)),
        x.squeeze(2)[:, None, ::2, 1:],
        jnp.broadcast_to(x[None], (3, 2, 6, 5, 4)),
        jnp.flip(x, (1, 3)),
        lax.pad(x, 7.0, [(0, 1, 0), (-1, 2, 2), (1, 1, 1), (2, -1, 1)]),
        jnp.concatenate([other, x, x], 1),
        *jnp.split(x, [1], 3),
        jnp.cumsum(x, 1),
        ops.interpolate(x, size=(3, 7), mode="bilinear"),
        jnp.einsum("abcd,abce->aed", x, other),
        jnp.einsum("abcd,ebfd->efac", x, x),
        jnp.einsum("abcd,abcd->db", x, x),
        jnp.einsum("abcd,abce->de", x, x[..., :3]),
        jnp.einsum("abcd,e->ebacd", x, other[0, 0, 0]),
    ]


def test_every_rule_in_every_order():
    x = noise(2, 6, 1, 4)
    expected = jax.jit(every_rule)(x)
    orders = list(itertools.permutations(range(4)))[1::3]

    def lying(x):
        return [
            rewritten(lambda y, o=o: every_rule(y.transpose(np.argsort(o))), x.transpose(o)) for o in orders
        ]

    for results in run(lying, x):
        for actual, wanted in zip(results, expected, strict=True):
            assert_matches(actual, wanted)


def test_tokens_and_pictures_share_one_layout():
    def block(tokens):
        picture = tokens.transpose(0, 2, 1).reshape(2, 8, 3, 5)
        picture = jnp.concatenate([picture, jnp.tanh(picture - picture.mean(1, keepdims=True))], 1)
        return ops.pad(picture, (1, 1, 1, 1), mode="reflect").reshape(2, 16, -1).transpose(0, 2, 1)

    x = noise(2, 15, 8)
    closed = jax.make_jaxpr(lambda x: lower.inline(partial(block, x), Options("cuda")))(x)
    assert "transpose" not in primitives(closed)
    assert_matches(run(partial(rewritten, block), x), block(x))


@pytest.mark.parametrize("turns", [1, 3])
def test_a_resize_inside_a_small_loop(turns):
    def looped(x):
        def turn(_, x):
            return ops.interpolate(
                ops.interpolate(x, size=(9, 7), mode="bicubic"), size=(4, 4), mode="bicubic"
            )

        return lax.fori_loop(0, turns, turn, x)

    x = noise(1, 1, 4, 4)
    assert_matches(compile_for("cpu", jax.jit(partial(rewritten, looped)).trace(x))(x), looped(x))


def test_work_on_weights_is_split_off_and_named_by_what_it_is():
    def model(weight, gain, x, power=2.0):
        return (
            x @ jnp.exp(weight * power).T
            + jnp.broadcast_to(jnp.sqrt(gain), x.shape)
            + x @ weight.reshape(64, 64)
        )

    def split(rows, **options):
        arrays = noise(64, 64) / 4, np.abs(noise(64)), noise(rows, 64)
        return arrays, weight_folding.split(
            jax.make_jaxpr(partial(model, **options))(*arrays), ["weight", "gain"]
        )

    arrays, (prepare, main, names, direct) = split(5)
    assert direct == [0]
    assert [value.size for value in prepare.out_avals] == [64 * 64, 64]
    assert {"exp", "sqrt", "transpose"}.isdisjoint(primitives(main))
    assert_matches(jaxpr_as_fun(main)(*jaxpr_as_fun(prepare)(*arrays[:2]), *arrays[::2])[0], model(*arrays))
    assert split(9)[1][2] == names
    assert [a == b for a, b in zip(split(5, power=3.0)[1][2], names, strict=True)] == [False, True]

"""A canary for each part of JAX that the lowering uses and JAX does not promise to keep."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from tapwise_lowering import compat

X = np.float32([1, 2, 3])


def equations(function):
    return jax.make_jaxpr(function)(X).jaxpr.eqns


def test_a_scope_outlasts_differentiation():
    gradient = jax.grad(lambda x: jax.named_scope("layer")(jnp.sin)(x).sum())
    products = [each for each in equations(gradient) if each.primitive.name == "mul"]
    assert ["layer" in compat.scope_of(each) for each in products] == [True]


def with_own_gradient():
    function = jax.custom_vjp(lambda x: lax.neg(x))
    function.defvjp(lambda x: (-x, None), lambda _, grad: (-grad,))
    return function


def with_own_derivative():
    function = jax.custom_jvp(lambda x: lax.neg(x))
    function.defjvps(lambda tangent, *_: -tangent)
    return function


@pytest.mark.parametrize("call", [jax.jit(lambda x: lax.neg(x)), with_own_derivative(), with_own_gradient()])
def test_a_call_gives_its_function(call):
    (equation,) = equations(lambda x: call(x))
    (inner,) = compat.callee(equation).jaxpr.eqns
    assert (inner.primitive.name, compat.callee(inner)) == ("neg", None)


def test_an_equation_with_a_function_inside_can_be_done_again():
    (equation,) = equations(lambda x: with_own_derivative()(x))
    assert compat.bind(equation.primitive, [X], equation.params)[0].tolist() == [-1, -2, -3]


def test_a_lowering_knows_whether_it_is_for_one_device_here():
    seen, primitive = [], Primitive("seen")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lambda at, x: seen.append(compat.stays_on_one_device(at)) or [x])
    jax.jit(primitive.bind).lower(X)
    jax.export.export(jax.jit(primitive.bind))(X)
    assert seen == [True, False]


def test_a_part_of_a_function_runs():
    closed = jax.make_jaxpr(lambda x: lax.neg(lax.square(x)))(X)
    square, negation = closed.jaxpr.eqns
    part = compat.part_of(closed, square.outvars, [negation], negation.outvars)
    assert jax.jit(jaxpr_as_fun(part))(X)[0].tolist() == [-1, -2, -3]


def test_what_has_no_gradient_is_told_from_other_errors():
    loop = jax.jit(lambda x: lax.while_loop(lambda x: x < 9, lambda x: x * 2, x))
    module = jax.export.deserialize(jax.export.export(loop)(1.0).serialize())
    for function in (loop, module.call):
        with pytest.raises(ValueError, match=r"while_loop|VJP") as caught:
            jax.grad(function)(1.0)
        assert compat.is_not_differentiable(caught.value)
    assert not compat.is_not_differentiable(ValueError("another"))


def test_a_module_is_read_back_and_can_be_without_paths():
    def text():
        artifact = jax.export.export(jax.jit(lambda x: lax.neg(x)))(X).mlir_module_serialized
        with compat.read_module(artifact) as module:
            return module.get_asm(enable_debug_info=True)

    with compat.without_paths():
        bare = text()
    assert ("stablehlo.negate" in bare, "test_compat.py" in bare, "test_compat.py" in text()) == (
        True,
        False,
        True,
    )


def test_a_symbolic_size_is_worked_out_once():
    def function(x):
        x = x[::2][::3]
        for number in range(20):
            x = x * x + number / 64
        return x

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n", constraints=["n >= 6"]), np.float32)
    exported = jax.export.export(jax.jit(function))(shape)
    merged = replace(exported, mlir_module_serialized=compat.without_repeats(exported.mlir_module_serialized))
    before, after = (each.mlir_module().count("call @") for each in (exported, merged))
    assert after < 20 < before
    x = np.linspace(0, 0.1, 31, dtype=np.float32)
    assert np.allclose(merged.call(x), function(x), rtol=1e-5)
    with pytest.raises(Exception, match="n >= 6"):
        merged.call(x[:5])

import jax
import numpy as np
import pytest

from tapwise_export.compiler import chains
from tapwise_export.compiler.local import cpu_options, run_once


def residual(x):
    for _ in range(12):
        x = x + x.max(-1, keepdims=True) // 8
    return x


@pytest.mark.parametrize(("dtype", "barriers"), [(np.float32, 2), (np.int32, 0)])
def test_a_long_chain_of_floats_is_cut_in_what_gets_compiled(dtype, barriers):
    lowered = jax.jit(residual).lower(np.ones((4, 6), dtype))
    chains.cut(lowered.compiler_ir())
    assert lowered.compile(cpu_options(one_run=True)).as_text().count(" opt-barrier(") == barriers


def test_a_module_with_symbolic_sizes_gives_the_same_values_once_it_is_cut():
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 6"), x.dtype)
    assert np.array_equal(run_once(jax.export.export(jax.jit(residual))(shape).call, x), residual(x))

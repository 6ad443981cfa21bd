"""The choice of a strategy, and XLA's own convolution. tests/lowering/codegen has the generated ones."""

import jax
import pytest
import torch

from tapwise_lowering.codegen import isa, plans
from tapwise_lowering.kernels.convolution.layer import Layer, Role
from tapwise_lowering.options import PORTABLE
from tapwise_lowering.rules.aten.convolution import convolution
from tests.support.references import assert_matches, noise, torch_grads


@pytest.mark.parametrize("chosen", isa.INSTRUCTION_SETS.values(), ids=isa.INSTRUCTION_SETS)
def test_the_cost_rules(chosen):
    def choice(side, channels, outputs, window, groups=1, role=Role.OUTPUT):
        layer = Layer(
            1, (side, side), channels, outputs, (window,) * 2, (1, 1), ((1, 1),) * 2, (1, 1), groups
        )
        fitting = plans.of_convolution(chosen, layer, role)
        return min(fitting, key=lambda name: fitting[name].cycles, default=None)

    assert {choice(64, 64, 64, 3, role=role) for role in Role} == {"winograd 4"}
    assert choice(2, 512, 512, 3) == choice(56, 64, 256, 1) == "direct"
    assert choice(56, 64, 64, 3, groups=64) == "depthwise"
    assert choice(8, 1 << 19, 1, 3) is None  # its scratch memory would be over the limit


@pytest.mark.parametrize("transposed", [False, True])
def test_a_portable_convolution_of_padded_pairs_compiles(transposed):
    """As it is written, XLA's simplifier aborts on the transposed one, and on the other's gradient."""
    geometry = None, (2, 3), (1, 2), (1, 1), transposed, (0, 0), 1
    arrays = noise(1, 3, 8, 2), noise(3, 3, 2, 3)
    expected = torch.convolution(*map(torch.tensor, arrays), *geometry).numpy()
    grad = noise(*expected.shape)

    def both(x, weight):
        y, back = jax.vjp(lambda *given: convolution(*given, *geometry, options=PORTABLE), x, weight)
        return y, *back(grad)

    grads = torch_grads(lambda *given: torch.convolution(*given, *geometry), arrays, grad)
    for actual, wanted in zip(jax.jit(both)(*arrays), [expected, *grads], strict=True):
        assert_matches(actual, wanted, 1e-5)

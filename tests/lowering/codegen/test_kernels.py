"""Native code: every kernel at seeded random shapes, between guard pages, against float64."""

import random
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax import lax

from tapwise_export.compiler.local import run_once
from tapwise_export.reference.comparison import relative_error
from tapwise_lowering import lower
from tapwise_lowering.codegen import host, isa, machine, plans, threads
from tapwise_lowering.codegen.functions import COSTLY
from tapwise_lowering.kernels.convolution.layer import Layer, Role
from tapwise_lowering.kernels.convolution.primitive import OPERANDS, convolve
from tapwise_lowering.kernels.softmax import softmax
from tapwise_lowering.passes.fusion.fuser import fuse
from tests.support import kernels
from tests.support.random_programs import CHANNELS, CPU, Program
from tests.support.references import error, noise

NATIVE = isa.available()
LONG, EMULATED = pytest.mark.conformance, pytest.mark.acceptance


def cases(short, long):
    """The instruction sets take turns."""
    native = [
        pytest.param(NATIVE[seed % len(NATIVE)], seed, marks=[LONG] * (seed >= short), id=f"{seed}")
        for seed in range(long)
    ]
    others = [] if isa.NEON in NATIVE else range(long, long + short // 2)
    return native + [pytest.param(isa.NEON, seed, marks=EMULATED, id=f"neon-{seed}") for seed in others]


def evaluate(function, arrays, chosen):
    return kernels.evaluate(
        function, arrays, kernels.between_guards if chosen in NATIVE else kernels.emulated
    )


def fused(function, arrays, chosen=NATIVE[0]):
    return evaluate(lambda *given: fuse(lambda a: function(*a), given, 0, chosen), arrays, chosen)


def random_layer(seed):
    draw = random.Random(seed)
    pick, rank, kind = (
        draw.choice,
        (2, 1, 2, 3, 2)[seed % 5],
        ("3×3", "any", "depthwise", "grouped")[seed // 2 % 4],
    )

    def each(*options):
        return tuple(pick(options) for _ in range(rank))

    window, strides, dilation = each(1, 2, 3, 3, 4, 7 - rank), each(1, 1, 2, 3), each(1, 1, 2, 5 - rank)
    channels, outputs, groups = pick(CHANNELS), pick((*CHANNELS, 150)), 1
    if kind == "3×3":
        window, strides = (*window, 3, 3)[-rank:], (1,) * rank
    elif kind == "depthwise":
        channels = groups = outputs
    elif kind == "grouped":
        if seed % 2:
            window, strides = (*window, 3, 3)[-rank:], (1,) * rank
        groups = pick((2, 3, 5))
        channels, outputs = (groups * pick(CHANNELS[:9]) for _ in range(2))
    padding = tuple((amount, amount) for amount in each(0, 1, 1, 2, 4))
    least = [max(1, d * (k - 1) + 1 - 2 * p) for k, d, (p, _) in zip(window, dilation, padding, strict=True)]
    sizes = tuple(size + draw.randint(0, (900, 40, 8)[rank - 1]) for size in least)
    return Layer(pick((1, 2, 3)), sizes, channels, outputs, window, strides, padding, dilation, groups)


def in_torch(layer, given):
    x, weight, g = (torch.tensor(given[role]).double() for role in (Role.INPUT, Role.FILTER, Role.OUTPUT))
    geometry = layer.strides, [before for before, _ in layer.padding], layer.dilation, layer.groups
    convolution = getattr(F, f"conv{layer.rank}d")
    y = convolution(x.requires_grad_().movedim(-1, 1), weight.requires_grad_(), None, *geometry).movedim(
        1, -1
    )
    results = y, *torch.autograd.grad(y, (x, weight), g)
    return {role: result.detach().float().numpy() for role, result in zip(Role, results, strict=True)}


def check_every_strategy(layer, given, chosen):
    for role, expected in in_torch(layer, given).items():
        for name in plans.of_convolution(chosen, layer, role):
            operands = [given[each] for each in OPERANDS[role]]
            (actual,), _ = fused(
                lambda a, b, how=(layer, role, name): [convolve(a, b, *how)], operands, chosen
            )
            assert relative_error(actual, expected) <= 1e-5, (layer, role, name)


@pytest.mark.parametrize(("chosen", "seed"), cases(24, 1000))
def test_a_random_convolution_and_its_gradients_are_pytorchs(chosen, seed):
    layer = random_layer(seed)
    given = {role: noise(*layer.shape(role), seed=n) for n, role in enumerate(Role)}
    check_every_strategy(layer, given, chosen)


@pytest.mark.parametrize(
    "layer",
    [
        pytest.param(Layer(2, (300,), 20, 20, (31,), (1,), ((15, 15),), (1,), 20), id="a long window"),
        pytest.param(Layer(1, (400,), 20, 20, (3,), (1,), ((150, 150),), (150,), 20), id="mostly padding"),
        pytest.param(Layer(1, (20, 33), 70, 70, (3, 3), (1, 1), ((12, 12),) * 2, (12, 12), 70), id="dilated"),
        pytest.param(
            Layer(1, (2, 1), 9, 9, (7, 7), (2, 2), ((3, 3),) * 2, (1, 1), 9), id="within its window"
        ),
        *(
            pytest.param(Layer(2, (9, 37), n, 8, (3, 5), (2, 2), ((1, 1), (3, 3)), (1, 1)), id=f"{n} planes")
            for n in (1, 2, 3, 4)
        ),
        *(
            pytest.param(Layer(2, (9, 21), c, n, (3, 3), (1, 1), ((1, 1),) * 2, (1, 1), g), id=f"{c} to {n}")
            for c, n, g in ((64, 1, 1), (37, 3, 1), (256, 2, 1), (3, 40, 1), (96, 6, 3))
        ),
        pytest.param(Layer(2, (9, 9), 2, 40, (4, 4), (2, 2), ((1, 1),) * 2, (1, 1)), id="transposed to 2"),
        pytest.param(Layer(2, (17, 23), 20, 30, (3, 3), (1, 1), ((12, 12),) * 2, (12, 12)), id="atrous"),
        pytest.param(Layer(1, (5, 4), 20, 30, (3, 3), (1, 1), ((18, 18),) * 2, (9, 9)), id="only padding"),
        pytest.param(Layer(2, (4, 5, 3), 17, 20, (5,) * 3, (1, 2, 1), ((2, 2),) * 3, (1,) * 3), id="small"),
    ],
)
@pytest.mark.parametrize("chosen", NATIVE, ids=lambda each: each.name)
def test_a_layer_at_the_edge_of_a_kernels_reach_is_pytorchs(chosen, layer):
    given = {role: noise(*layer.shape(role), seed=n) for n, role in enumerate(Role)}
    check_every_strategy(layer, given, chosen)


@pytest.mark.parametrize(("groups", "each"), [(2, 29), (2, 116), (4, 13), (3, 40), (8, 2)])
@pytest.mark.parametrize("chosen", NATIVE, ids=lambda each: each.name)
def test_a_channel_shuffle_is_pytorchs(chosen, groups, each):
    x = noise(3, 7, groups * each)

    def function(x):
        return [x.reshape(3, 7, groups, each).swapaxes(2, 3).reshape(x.shape) * 2]

    (actual,), made = fused(function, [x], chosen)
    expected = F.channel_shuffle(torch.tensor(x).movedim(-1, 1), groups).movedim(1, -1) * 2
    np.testing.assert_array_equal(actual, expected.numpy())
    assert groups != 2 or [type(kernel).__name__ for kernel in made] == ["Loop"]


@pytest.mark.parametrize(("fill", "before"), [(0, 0), (0, 2), (0, -2), (1.5, 1)])
@pytest.mark.parametrize("groups", [1, 3])
def test_a_pad_before_a_convolution_becomes_its_padding_only_if_it_adds_zeros(groups, fill, before):
    x, weight = noise(2, 3, 11, 40), noise(3, 3 // groups, 3, 3, seed=1)
    layer = Layer(2, (12 + before, 42), 3, 3, (3, 3), (2, 2), ((1, 1), (0, 0)), (1, 1), groups)

    def function(x, weight):
        padded = lax.pad(x, np.float32(fill), [(0, 0, 0), (0, 0, 0), (before, 1, 0), (0, 2, 0)])
        strategy = plans.DIRECT if groups == 1 else plans.DEPTHWISE
        return [convolve(padded.transpose(0, 2, 3, 1), weight, layer, Role.OUTPUT, strategy)]

    (actual,), made = fused(function, [x, weight])
    padded = F.pad(torch.tensor(x), (0, 2, before, 1), value=fill)
    expected = F.conv2d(padded, torch.tensor(weight), None, 2, (1, 0), 1, groups).movedim(1, -1)
    assert relative_error(actual, expected.numpy()) <= 1e-5
    assert (made[-1].axes[1].size == 11) == (fill == 0 and before >= 0)


@pytest.mark.parametrize("poisoned", [Role.INPUT, Role.OUTPUT])
@pytest.mark.parametrize(
    "layer",
    [
        Layer(2, (9, 14), 17, 20, (3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1)),
        Layer(1, (5, 6, 11), 8, 8, (3, 3, 3), (1, 1, 1), ((1, 1),) * 3, (1, 1, 2)),
        Layer(1, (11, 12), 6, 6, (3, 3), (2, 2), ((0, 0), (0, 0)), (1, 1), 6),
        Layer(2, (9, 14), 3 * 17, 3 * 70, (3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), 3),
    ],
    ids=["3×3", "volume", "depthwise", "grouped"],
)
def test_a_nan_or_an_inf_lands_where_pytorch_puts_it(layer, poisoned):
    given = {role: noise(*layer.shape(role), seed=n) for n, role in enumerate(Role)}
    # Away from the zero padding, which PyTorch's own back ends multiply or skip as they please.
    middle = [size // 2 for size in given[poisoned].shape]
    for channel, value in enumerate((np.nan, np.inf)):
        middle[-1] = -channel
        middle[0] = channel % len(given[poisoned])
        given[poisoned][tuple(middle)] = value
    check_every_strategy(layer, given, NATIVE[0])


@pytest.mark.parametrize(("chosen", "seed"), cases(16, 1500))
def test_a_random_program_gives_what_it_does_in_float64(chosen, seed, monkeypatch):
    monkeypatch.setattr(host, "kernels", lambda: host.Kernels(chosen, chosen.name))
    program = Program(seed)
    function = program.with_gradients if seed % 3 == 0 else program
    expected = run_once(function, *(x.astype(np.float64) for x in program.arrays))
    results, _ = evaluate(lambda *given: lower.inline(partial(function, *given), CPU), program.arrays, chosen)
    for n, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        # A few programs magnify any rounding, as float32 in plain XLA then shows.
        if (missed := error(actual, wanted)) > 1e-4 or np.isnan(missed):
            assert missed <= 4 * error(run_once(function, *program.arrays)[n], wanted)


@pytest.mark.parametrize("name", COSTLY)
@pytest.mark.parametrize("chosen", NATIVE, ids=lambda each: each.name)
def test_a_function_is_within_a_few_roundings_everywhere(chosen, name):
    sizes = np.r_[np.geomspace(1e-37, 3e38, 20_001), np.linspace(0, 90, 40_001), 88.72, 88.73, np.inf, np.nan]
    x = np.r_[sizes, -sizes].astype(np.float32)
    expected = (
        getattr(torch, {"logistic": "sigmoid"}.get(name, name))(torch.tensor(x).double()).float().numpy()
    )
    (actual,), _ = fused(lambda x: [getattr(lax, name)(x)], [x], chosen)
    np.testing.assert_allclose(actual, expected, rtol=5e-7, atol=3e-38)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((2, 24, 21, 17), (0, 1, 2)),
        ((3, 2100, 8), (1,)),
        ((2, 3, 2062, 2), (0, 2)),
        ((9, 40_000), (1,)),
        ((5, 37), (1,)),
    ],
)
def test_sums_and_extremes_keep_a_nan_and_an_inf(shape, axes):
    x = noise(*shape)
    x.flat[0], x.flat[-1] = np.nan, np.inf
    results, made = fused(lambda x: [each(x, axes) for each in (jnp.sum, jnp.max, jnp.min)], [x])
    assert made
    for actual, each in zip(results, (np.sum, np.max, np.min), strict=True):
        assert relative_error(actual, each(x.astype(np.float64), axes).astype(np.float32)) <= 1e-6


def test_a_softmax_of_masked_and_poisoned_rows_is_pytorchs():
    x = noise(5, 37) * 1e3
    x[0, 5:], x[1], x[2, 36], x[3, 0] = -np.inf, -np.inf, np.nan, np.inf
    (actual,), (_,) = fused(lambda x: [softmax(x)], [x])
    np.testing.assert_allclose(actual, torch.softmax(torch.tensor(x), -1), atol=1e-7)


@pytest.mark.parametrize("chosen", isa.INSTRUCTION_SETS.values(), ids=isa.INSTRUCTION_SETS)
def test_a_handler_compiles_for_every_instruction_set(chosen):
    traced = jax.make_jaxpr(lambda *a: fuse(lambda a: [jnp.tanh(a[0] @ a[1])], a, 0, chosen))
    handlers = [
        each.params["handler"]
        for each in traced(noise(9, 20), noise(20, 70)).eqns
        if "handler" in each.params
    ]
    library = machine.compile([*handlers, replace(handlers[0], one_run=True)])
    elf_machine = {"x86_64": 62, "aarch64": 183}[chosen.architecture]
    assert threads.Run(chosen).name in library
    assert {code.data[18] for code in library.values()} == {elf_machine}

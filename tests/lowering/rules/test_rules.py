"""The ATen rules outside the resize and pad family: one row each, forward and backward against PyTorch."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tapwise_export.reference.comparison import relative_error
from tapwise_export.runtime.loaded_model import LoadedModel
from tapwise_export.sources.pytorch.source import from_model
from tapwise_lowering.interpreter import interpret
from tapwise_lowering.ir.dtypes import is_float, x64
from tapwise_lowering.kernels import blocks
from tests.support.references import (
    Call,
    Call2,
    Many,
    assert_matches,
    assert_verified,
    in_torch,
    noise,
    torch_grads,
)

aten = torch.ops.aten
INDEX = [2, 0, 1, 2]


def assigned(x):
    y = x.clone()
    y[:, 1], y[..., 1::2], y[0, :, 1:3] = x[:, 0], 3.0, x[1, :, :2]
    return y


def under_a_mask(x):
    y, rows = x.clone(), torch.tensor([True, False, True, False])
    y[x > 1], y[:, rows], y[x[..., 0] < -1] = 0, x[:, :2] * 2, x[0, 0, 0]
    return y


FAMILIES = {
    "elementwise": {
        **{
            n: getattr(torch, n)
            for n in ("exp", "expm1", "sin", "cos", "tanh", "atan", "erf", "sigmoid", "abs")
        },
        **{n: getattr(torch, n) for n in ("neg", "floor", "ceil", "round", "trunc", "isnan", "isinf")},
        **{
            n: lambda x, n=n: getattr(torch, n)(x * x + 1)
            for n in ("log", "log1p", "log2", "log10", "sqrt", "rsqrt")
        },
        **{
            n: getattr(F, n)
            for n in ("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "hardswish", "softplus")
        },
        "tan": lambda x: torch.tan(x / 9),
        "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
        "arithmetic": lambda x: torch.sub(x, x[0], alpha=2) * 3 + 1 / (x**2 + 1) - 2**x + (x.abs() + 1) ** x,
        "rounding": lambda x: x.long() // 2 + torch.div(x.long(), -2, rounding_mode="trunc") + x.long() % 3,
        "promotion": lambda x: x.half() * torch.tensor(2.0, dtype=torch.float64) + x.int(),
        "int_division": lambda x: x.int() / 2,
        "logic": lambda x: (x > 0) & ~(x >= 1) | (x == x[0]) ^ torch.logical_and(x < 1, torch.logical_not(x)),
        "kinks": lambda x: x.round().clamp(-1, 1) + (x - x.detach()).clamp(0, 1) + (x - x.detach()).abs(),
        "choice": lambda x: torch.where(x > 0, x, 0.5) + torch.maximum(x, x[0]) + torch.minimum(x, x[1]),
    },
    "shape": {
        "views": lambda x: (
            x.permute(0, 2, 3, 1).reshape(2, -1).unsqueeze(-1).expand(-1, -1, 2).flip(1)[:1].squeeze()
        ),
        "slices": lambda x: x[-1, 1:, -5:99:2, :-1],
        "joins": lambda x: torch.cat([*x.split([1, 3], 1)[::-1], x.repeat(1, 2, 1, 1).int()], 1),
        "assigned": assigned,
        "picks": lambda x: x[:, INDEX, INDEX] + x.index_select(2, torch.tensor([1]))[:, :, 0],
        "embedding": lambda x: F.embedding(torch.tensor(INDEX), x[0, 0], padding_idx=1),
        "made": lambda x: torch.arange(7) * 0.5 + torch.ones_like(x) + x.new_zeros(7) + torch.full((7,), 2),
    },
    "indexing": {
        "under_a_mask": under_a_mask,
        "repeated_places": lambda x: x.scatter(1, torch.zeros(2, 4, 6, 7, dtype=torch.long), x * 2),
        "by_frequency": lambda x: F.embedding(torch.tensor(INDEX), x[0, 0], scale_grad_by_freq=True),
        "item": lambda x: x.int() * x.max().item() + x[:, (x[0, 0, 0, 0] > 99).long().item(), None],
        "storage": lambda x: x[1:].mT.as_strided((3, 4), (5, 2)),
        "permuted_storage": lambda x: (x.mT * 2).as_strided((3, 4), (5, 2), 1),
        "ties": lambda x: (
            x.round().cummax(3).indices + x.round().sort(dim=3, descending=True, stable=True)[1]
        ),
    },
    "backward_ops": {
        "convolution": lambda x: aten.convolution_backward(
            x[:, :2, :5, :6], x, x[:, :, :2, :2], [2], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True] * 3
        ),
        "pool": lambda x: aten.avg_pool2d_backward(
            x[..., :3, :3], x, [2, 2], [2, 2], [0, 0], False, True, None
        ),
        "embedding": lambda x: aten.embedding_dense_backward(x[0, :, 0], torch.tensor(INDEX), 3, -1, False),
    },
    "reduction": {
        "sums": lambda x: (
            x.sum() + x.mean((1, 2), keepdim=True) + (x > 0).sum(1, keepdim=True) + x.var(-1, keepdim=True)
        ),
        "extremes": lambda x: x.amax(1) + x.amin(1) + x.max(1).values + x.min(1).values + x.max() + x.min(),
        "positions": lambda x: x.argmax(1) + x.argmin() + x.max(1).indices + (x > 1).any(1),
        "softmax": lambda x: x.softmax(1) + x.log_softmax(-1),
    },
    "linear": {
        "products": lambda x: x @ x.mT + torch.addmm(x[0, 0, 0, :6], x[0, 0], x[0, 1].T, beta=2, alpha=3),
        "linear": lambda x: F.linear(x, x[0, 0], x[0, 1, :, 0]),
        "attention": lambda x: F.scaled_dot_product_attention(x, x.flip(0), x.flip(1)),
        "causal": lambda x: F.scaled_dot_product_attention(
            x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True
        ),
        "masked": lambda x: F.scaled_dot_product_attention(x, x, x, x[..., :6] > 1, scale=0.2),
    },
    "convolution": {
        "strided": lambda x: F.conv2d(x, x[:, :2, :3, :2], x[:, 0, 0, 0], (2, 1), (1, 2), (1, 2), groups=2),
        "patches": lambda x: F.conv2d(x.repeat(1, 1, 2, 2), x[..., :5, :4], stride=(5, 4)),
        "pointwise": lambda x: F.conv2d(x, x[:, :, :1, :1], stride=2),
        "volume": lambda x: F.conv3d(x[None], x[None, :, :2, :3, :2], padding=1),
        "same": lambda x: F.conv1d(x[0], x[1, :, :, :4], padding="same"),
        "transposed": lambda x: F.conv_transpose2d(
            x, x.transpose(0, 1)[..., :3, :2], None, 2, 1, 1, 2, (1, 2)
        ),
    },
    "pooling": {
        "max": lambda x: F.max_pool2d(x.round().detach() + (x - x.detach()), 3, 2, 1, ceil_mode=True),
        "max_indices": lambda x: F.max_pool2d(x, 2, 1, 1, 2, return_indices=True)[1],
        "max_wide": lambda x: F.max_pool2d(x.round().detach() + (x - x.detach()), (5, 4), 1, 2),
        "max_wide_indices": lambda x: F.max_pool2d(
            x.round().log(), (3, 4), 1, 1, (2, 1), return_indices=True
        )[1],
        "max3d": lambda x: F.max_pool3d(x, 2),
        "average": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        "average_inside": lambda x: F.avg_pool3d(x, 3, 2, 1, count_include_pad=False),
        "average_divisor": lambda x: F.avg_pool2d(x, 2, divisor_override=3),
    },
    "normalization": {
        "layer": lambda x: F.layer_norm(x, (6, 7), x[0, 0], x[0, 1]),
        "group": lambda x: F.group_norm(x, 2, x[0, :, 0, 0], x[1, :, 0, 0]),
        "instance": nn.InstanceNorm2d(4),
    },
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "float32") for name in FAMILIES), ("convolution", "float64")]
)
def test_family_of_rules(name, dtype):
    inputs = {"x": noise(2, 4, 6, 7, dtype=dtype) * 2}
    source = from_model(Many(FAMILIES[name]), (inputs["x"],), None, None)
    capture, expected = source.capture(), source.run(inputs)
    runner = LoadedModel.of_graph(capture.graph, capture.roles, capture.weights)
    for key, actual in runner.run(inputs).items():
        assert_matches(actual, expected[key], 2**-10 if key == "promotion" else None)
    grads = {
        key: noise(*y.shape, dtype=y.dtype)
        for key, y in expected.items()
        if is_float(y.dtype) and key != "promotion"
    }
    actual, expected = runner.backward(inputs, grads)["x"], source.gradients(inputs, grads, ["x"])["x"]
    assert_matches(actual, expected, 1e-4 if dtype == "float32" else None)


def test_strides_follow_a_dynamic_size():
    def frames(x):
        rest = x[1:]
        return rest.as_strided((rest.shape[0], 2), (rest.stride(0), 2), rest.storage_offset() + 1)

    capture = from_model(Call(frames), (noise(4, 5),), None, {"x": {0: "rows", 1: "columns"}}).capture()
    actual = LoadedModel.of_graph(capture.graph, capture.roles, capture.weights).run({"x": noise(6, 9)})[
        "output"
    ]
    assert_matches(actual, frames(torch.tensor(noise(6, 9))).numpy())


@pytest.mark.parametrize(
    "window",
    [
        pytest.param({"kernel_size": (2, 3), "stride": (2, 3)}, id="tiles"),
        pytest.param({"kernel_size": 2, "stride": 2, "padding": 1}, id="padded tiles"),
        pytest.param({"kernel_size": (3, 2), "stride": (1, 3), "padding": 1, "dilation": 2}, id="overlaps"),
        pytest.param({"kernel_size": (2, 35), "stride": (1, 2), "padding": (0, 12)}, id="long"),
    ],
)
def test_unfold_and_fold_at_any_size(export, window):
    def both(x):
        cut = F.unfold(x, **window)
        return F.fold(cut.cumsum(1), x.shape[2:], **window) + x[:, :1].repeat(1, 3, 1, 1)

    bundle = export(Call(both), noise(2, 3, 13, 17), dynamic={"x": {0: "batch", 2: "height", 3: "width"}})
    assert_verified(bundle)
    assert ("scatter" in bundle.stablehlo()) == (np.max(window["kernel_size"]) > blocks.MAX_SLICES)
    x = noise(3, 3, 20, 22)
    assert_matches(bundle.run({"x": x})["output"], in_torch(both, x))


def test_an_index_out_of_range_gives_nan():
    def use(x, y):
        return x.gather(0, y), x.scatter(0, y, 1.0), x.scatter_add(0, y, x), x.index_put((y,), x[:2])

    capture = from_model(Call2(use), (noise(3), np.int64([0, 1])), None, None).capture()
    read, *written = (
        LoadedModel.of_graph(capture.graph, {}, {}).run({"x": noise(3), "y": np.int64([0, 3])}).values()
    )
    assert np.isnan(read).tolist() == [False, True]
    assert np.isnan(written).all()


def test_index_select_does_not_count_from_the_end():
    capture = from_model(
        Call2(lambda x, y: x.index_select(1, y)), (noise(2, 3), np.int64([0, 1])), None, None
    ).capture()
    (read,) = (
        LoadedModel.of_graph(capture.graph, {}, {}).run({"x": noise(2, 3), "y": np.int64([2, -1])}).values()
    )
    assert np.isnan(read).tolist() == [[False, True]] * 2


def served(function, x):
    capture = from_model(Call(function), (x,), None, None).capture()
    return LoadedModel.of_graph(replace(capture.graph, shortcuts=True), capture.roles, capture.weights)


def extremes(x):
    return (
        x.amax((2, 3)),
        x.amin(1),
        x.max(),
        x.clamp(0, 6).sum(3),
        torch.maximum(x.sum(2), x[:, :, 0]),
        torch.linalg.vector_norm(x, float("inf"), 3),
        x.softmax(3),
        x.logsumexp(3),
        x.log_softmax(1),
        torch.nn.functional.scaled_dot_product_attention(x, x, x),
    )


@pytest.mark.parametrize(
    "function",
    [extremes, lambda x: (torch.cond(x[0, 0, 0, 0] < 9, lambda x: x.amax(3), lambda x: x.amin(3), (x,)),)],
)
def test_large_maxima_and_minima_keep_a_nan(function):
    runner, x = served(function, noise(2, 8, 64, 64)), noise(2, 8, 64, 64)
    x[0, 1, 2, 3] = x[1, 7, 63, 0] = np.nan
    for actual, expected in zip(runner.run({"x": x}).values(), function(torch.tensor(x)), strict=True):
        assert relative_error(actual, expected.numpy()) <= 1e-5


def test_a_computed_number_beside_a_broadcast():
    def function(x):
        ramp = torch.arange(16.0).reshape(4, 4) * x.mean()
        return torch.cat([ramp.T + x, torch.ones_like(x) * x.std(), (x * x[0, 0]).mean() * ramp @ x], 1)

    runner, x, g = served(function, noise(4, 4)), noise(4, 4), noise(4, 12)
    assert_matches(runner.run({"x": x})["output"], in_torch(function, x))
    assert_matches(runner.backward({"x": x}, {"output": g})["x"], torch_grads(function, [x], g)[0])


@pytest.mark.parametrize("options", [{"stride": 2, "dilation": 3, "output_padding": 2}, {"stride": 3}])
def test_odd_transposed_convolutions(options):
    def function(x):
        return torch.nn.functional.conv_transpose1d(x, torch.tensor([[[1.0, 2], [3, 4]]]), **options)

    assert_matches(
        served(function, noise(2, 1, 5)).run({"x": noise(2, 1, 5)})["output"],
        in_torch(function, noise(2, 1, 5)),
    )


class Noisy(nn.Module):
    def forward(self, x):
        if not self.training:
            return x * 2
        return {
            "randn": torch.randn(x.shape),
            "randn_like": torch.randn_like(x),
            "rand_like": torch.rand_like(x),
            "uniform": torch.empty_like(x).uniform_(2, 5),
            "normal": torch.empty_like(x).normal_(1, 3),
            "around": torch.normal(x + 2, 0.5),
            "of_size": torch.normal(2.0, 0.5, x.shape),
            "randint": torch.randint(3, 9, x.shape),
            "randperm": torch.randperm(4000) / 4000,
            "bernoulli": torch.bernoulli(x + 0.2),
            "drop_path": torch.empty_like(x).bernoulli_(0.7),
            "rrelu": F.rrelu(x - 1, training=True),
            "dropout1d": F.dropout1d(x[:, None] + 1, 0.3),
        }


def test_random_ops_draw_from_pytorchs_distributions():
    x, model = np.zeros(4000, np.float32), Noisy()
    graph = from_model(model, (x,), None, None).capture_training().graph
    with x64():
        outputs = jax.jit(lambda x: interpret(graph, {}, [x], jax.random.key(0)).outputs)(x)
    for ours, (name, theirs) in zip(outputs, model(torch.tensor(x)).items(), strict=True):
        ours, theirs = np.asarray(ours), theirs.numpy()
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
        # Five standard errors of a difference of two means.
        within = 5 * theirs.std() * np.sqrt(2 / x.size)
        assert (ours.mean(), ours.std()) == pytest.approx((theirs.mean(), theirs.std()), abs=within), name


def test_ranges_powers_and_special_functions_at_their_edges():
    def edges(x):
        types = (torch.int64, torch.int32)
        ranges = [torch.arange(*ends, dtype=t) for t in types for ends in ((3.1,), (-0.9, 7.9, 1.5))]
        powers = torch.arange(-2, 4)[:, None] ** (x * 65).long()
        special = (
            torch.igamma(x[:, None], x),
            torch.special.zeta(x[:, None], x),
            torch.special.zeta(x * 1e12, 3),
        )
        return *ranges, powers, *special, torch.xlogy(x, 1.5)

    model, x = Call(edges), np.float32([0, 0.5, 1, 2, -1])
    graph = from_model(model, (x,), None, None).capture().graph
    with x64():
        outputs = jax.jit(lambda x: interpret(graph, {}, [x]).outputs)(x)
    for ours, theirs in zip(outputs, edges(torch.tensor(x)), strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), 1e-5, strict=True)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_a_huge_product_does_not_overflow_an_exponential(name):
    model, x = Call(lambda x: getattr(x.mean((2, 3)), name)(1)), np.float32(1e13) * noise(8, 9, 13, 13)
    graph = from_model(model, (x,), None, None).capture().graph
    with x64():
        (ours,) = jax.jit(lambda x: interpret(graph, {}, [x]).outputs)(x)
    assert_matches(ours, in_torch(model, x))

"""What makes a whole model fast, on models that are large enough to get it."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tapwise
from tapwise_export.compiler import executable, tuner
from tapwise_export.compiler.builder import Builder
from tapwise_export.compiler.cache import FolderCache
from tapwise_export.compiler.program import Gradients, Program
from tapwise_export.hardware.devices import CPU, without_hardware
from tapwise_export.hardware.targets import named
from tapwise_export.runtime.loaded_model import LoadedModel
from tapwise_lowering import microbatches
from tapwise_lowering.codegen.primitive import handlers
from tapwise_lowering.errors import InputError
from tapwise_lowering.passes.equations import multiply_adds
from tapwise_server.training import publishing
from tests.support.references import assert_matches, in_torch, noise

SHAPE = (64, 32, 32)


class Head(nn.Module):
    """A wide 3×3 with batch norm, and a 1×1 over it and an enlarged half."""

    def __init__(self):
        super().__init__()
        self.wide, self.norm, self.mix = (
            nn.Conv2d(64, 64, 3, padding=1),
            nn.BatchNorm2d(64),
            nn.Conv2d(128, 8, 1),
        )
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        y = F.gelu(self.norm(self.wide(x)))
        return self.mix(torch.cat([y, F.interpolate(F.avg_pool2d(y, 2), scale_factor=2, mode="bilinear")], 1))


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Head().eval(), tmp_path_factory.mktemp("head") / "head"
    return model, tapwise.export(
        model, (torch.randn(2, *SHAPE),), path, dynamic={"x": {0: "batch"}}, formats=[]
    )


def forward(bundle, **changes):
    return Program(replace(bundle.graph, **changes), bundle.manifest.weights)


def lowered(program, batch=2):
    return program.lower({"batch": batch}, "cpu")


def test_channels_are_moved_only_at_the_ends_and_weights_only_at_load(head):
    assert (head[1].graph.shortcuts, head[1].graph.separate_rows) == (True, True)
    made = lowered(forward(head[1]))
    kernels = [type(handler.kernel).__name__ for handler in handlers(made.main.jaxpr)]
    assert kernels == ["Pack", "Winograd", "Direct", "Direct", "Pack"]
    assert {equation.primitive.name for equation in made.main.jaxpr.eqns} <= {"kernel", "reshape"}
    assert [each.strategy for each in made.survey().convolutions] == ["winograd 4", "direct", "direct"]
    plain = lowered(forward(head[1], shortcuts=False))
    assert not any("winograd" in each.strategy for each in plain.survey().convolutions)
    assert multiply_adds(plain.traced.jaxpr) - multiply_adds(made.traced.jaxpr) == 2 * 8 * 64 * (
        32**2 - 16**2
    )


class Logits(nn.Module):
    """It writes to a slice of its maps, and enlarges them last."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 5, 1)

    def forward(self, x):
        y = self.first(x)
        y[:, 4:12] += 1
        return F.interpolate(self.last(y), scale_factor=4, mode="bilinear").sigmoid()


def test_channels_are_moved_within_the_last_enlargement_and_not_for_a_write_to_a_slice(export):
    model, x = Logits().eval(), noise(2, 3, 20, 24)
    bundle = export(model, x, dynamic={"x": {0: "batch"}}, formats=[], quick=True)
    kernels = [handler.kernel for handler in handlers(lowered(forward(bundle)).main.jaxpr)]
    moved = [
        each.outputs[0] for each in kernels if type(each).__name__ == "Pack" and each.outputs[0] > x.size
    ]
    assert moved == [2 * 5 * 20 * 4 * 24]
    assert_matches(bundle.run({"x": x})["output"], model(torch.tensor(x)).detach().numpy())


def test_portable_files_keep_plain_convolutions(head):
    assert len(re.findall(r"stablehlo\.convolution", text := head[1].stablehlo())) == 2
    assert "dot_general" not in text.partition("stablehlo.convolution")[0]


def test_gradients_are_pytorchs(head):
    (model, bundle), x, g = head, noise(2, *SHAPE), noise(2, 8, 32, 32, seed=1)
    leaves = {"x": torch.tensor(x, requires_grad=True), **dict(model.named_parameters())}
    expected = torch.autograd.grad(model(leaves["x"]), list(leaves.values()), torch.tensor(g))
    actual = bundle.backward({"x": x}, {"output": g})
    for name, wanted in zip(leaves, expected, strict=True):
        assert_matches(actual[name], wanted.numpy())


def test_a_batch_runs_in_microbatches_that_share_the_prepared_weights(head, monkeypatch):
    (model, bundle), x = head, noise(6, *SHAPE)
    assert lowered(forward(bundle), 6).microbatches == 1
    monkeypatch.setattr(microbatches, "MIN_WORK", 100e6)
    assert lowered(forward(bundle), 6).microbatches == 2
    assert lowered(forward(bundle, separate_rows=False), 6).microbatches == 1
    gradients = Gradients.everything(bundle.graph, bundle.manifest.weights)
    assert lowered(replace(forward(bundle), gradients=gradients), 6).microbatches == 1

    runner = LoadedModel.of_graph(bundle.graph, bundle.manifest.weights, bundle.weights)
    x[4, 0, 0, 0] = np.nan
    y, expected = runner.run({"x": x})["output"], in_torch(model, x)
    assert np.array_equal(np.isnan(y), np.isnan(expected))
    assert_matches(np.nan_to_num(y), np.nan_to_num(expected))
    prepared = dict(runner.engine.replicas[0].prepared)
    assert prepared
    runner.run({"x": noise(8, *SHAPE)})
    assert {name: id(value) for name, value in runner.engine.replicas[0].prepared.items()} == {
        n: id(v) for n, v in prepared.items()
    }


class Cancelling(nn.Module):
    """A large value beside the small ones that are asked for. Only a tile mixes them."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(64, 64, 3, padding=1)

    def forward(self, x):
        return self.conv(x)[..., 2:, 2:]


def loud(scale):
    x = torch.randn(2, *SHAPE)
    x[..., 0, 0] *= scale
    return x


def test_a_model_that_cannot_bear_winograd_does_not_get_it(tmp_path):
    model, x = Cancelling().eval(), loud(1e7)
    bundle = tapwise.export(model, (x,), tmp_path / "loud", formats=[])
    assert not bundle.graph.shortcuts
    assert "round too much" in bundle.manifest.formats["xla"].reason
    assert "shortcuts" not in json.loads((bundle.path / "graph.json").read_text())
    assert_matches(bundle.run({"x": x.numpy()})["output"], in_torch(model, x.numpy()))

    # As for a trained version, whose parent did bear it.
    bundle.graph = replace(bundle.graph, shortcuts=True)
    builder = Builder(bundle, CPU, FolderCache(tmp_path / "cache"))
    report = builder.build(forward(bundle), {})
    assert "the first one failed" in report.recompiled_because
    assert "winograd" not in report.convolutions[0]["strategy"]
    assert builder.build(forward(bundle), {}).cached


def test_a_trained_version_that_cannot_bear_winograd_gives_it_up(tmp_path):
    parent = tapwise.export(Cancelling().eval(), (loud(1e7),), tmp_path / "parent", formats=[], tolerance=1e9)
    parent.manifest = replace(parent.manifest, tolerance_override=None)
    (tmp_path / "trained").mkdir()
    publishing.write(parent, parent.weights, None, tmp_path / "trained")
    assert (parent.graph.shortcuts, tapwise.load(tmp_path / "trained").graph.shortcuts) == (True, False)


def test_shortcuts_can_be_declined(tmp_path):
    bundle = tapwise.export(Cancelling().eval(), (loud(1),), tmp_path / "plain", formats=[], shortcuts=False)
    assert (bundle.graph.shortcuts, bundle.manifest.formats["xla"].reason) == (False, "")


def test_tuning_keeps_the_quickest_with_the_executable(head, tmp_path, monkeypatch):
    (model, bundle), measured, real = head, [], tuner.measure

    def slow_winograd(*arguments):
        measured.append(seconds := real(*arguments))
        return {name: value * (1000 if "winograd" in name else 1) for name, value in seconds.items()}

    monkeypatch.setattr(tuner, "measure", slow_winograd)
    monkeypatch.setattr(tuner, "ROUNDS", 1)
    builder, sizes = Builder(bundle, CPU, FolderCache(tmp_path)), {"batch": 2}
    first, tuned = (each.build(forward(bundle), sizes) for each in (builder, replace(builder, tune=True)))
    assert (first.tuned, first.convolutions[0]["strategy"]) == (False, "winograd 4")
    assert (tuned.tuned, tuned.key, tuned.verdict.checked) == (True, first.key, True)
    assert tuned.convolutions[0]["strategy"] == "direct"
    assert any(" on " in name for seconds in measured for name in seconds)  # the resize's plans
    stored = builder.build(forward(bundle), sizes)
    assert (stored.cached, stored.sha256) == (True, tuned.sha256)
    x, loaded = noise(2, *SHAPE), executable.load(builder.cache.read(stored), stored, CPU)
    (y,) = loaded(*((bundle.weights | {"x": x})[spec.name] for spec in forward(bundle).arguments))
    assert_matches(y, in_torch(model, x))


def test_tuning_needs_the_device(head, tmp_path):
    with pytest.raises(InputError, match="tuning needs the device, and tpu:v5e is not attached"):
        Builder(head[1], without_hardware(named("tpu:v5e")), FolderCache(tmp_path), tune=True)

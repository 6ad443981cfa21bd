"""`tapwise.register_rule`, in the process and from an installed plug-in."""

import os
import sys
from functools import partial

import jax
import numpy as np
import pytest
import torch
from onnxscript import opset18

import tapwise
from tapwise_export.compiler.keys import executable_key
from tapwise_export.compiler.program import Program
from tapwise_export.hardware.targets import named
from tapwise_lowering.interpreter import check_supported
from tapwise_lowering.rules import RULES, plugins
from tests.support.cluster import command
from tests.support.references import Call, assert_matches, in_torch, noise


@torch.library.custom_op("tapwise_tests::swish", mutates_args=())
def swish(x: torch.Tensor, beta: float = 2.0) -> torch.Tensor:
    return x * torch.sigmoid(beta * x)


def swish_backward(context, grad):
    (x,), beta = context.saved_tensors, context.beta
    share = torch.sigmoid(beta * x)
    return grad * (share + beta * x * share * (1 - share)), None


def keep(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.beta = inputs[1]


swish.register_fake(lambda x, beta=2.0: torch.empty_like(x))
swish.register_autograd(swish_backward, setup_context=keep)
NAME = "tapwise_tests.swish.default"
PLUG_IN = """
import jax, tapwise

@tapwise.register_rule("tapwise_tests::swish")
def swish(x, beta):
    return x * jax.nn.sigmoid(beta * x)
"""


def in_jax(x, beta):
    return x * jax.nn.sigmoid(beta * x)


def in_onnx(x, beta: float = 2.0):
    return opset18.Mul(x, opset18.Sigmoid(opset18.Mul(x, opset18.CastLike(beta, x))))


def forget():
    RULES.pop(NAME, None)
    plugins.ADDED.pop(NAME, None)
    plugins._loaded.discard("swish_rules")
    sys.modules.pop("swish_rules", None)


@pytest.fixture(autouse=True)
def without_the_rule():
    yield
    forget()


def installed(folder, code):
    (folder / "swish_rules.py").write_text(code)
    (about := folder / "swish_rules-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: swish-rules\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("[tapwise.rules]\nswish = swish_rules\n")
    return folder


def test_a_rule_gives_an_op_every_format_and_a_gradient(export):
    with pytest.raises(tapwise.UnsupportedError, match=rf"register_rule.*\n  {NAME}"):
        export(Call(swish), noise(3))
    tapwise.register_rule(swish, onnx=in_onnx)(in_jax)
    statuses = export(Call(lambda x: swish(x) + swish(x, beta=0.5)), noise(3)).manifest.formats
    assert {statuses[form].state for form in ("xla", "onnx", "stablehlo/cpu-backward")} == {"verified"}


def test_another_process_has_the_rule_only_from_a_plug_in(export, tmp_path, monkeypatch):
    tapwise.register_rule("tapwise_tests::swish")(in_jax)
    bundle, x = export(Call(swish), noise(3), formats=[]), noise(3, seed=1)
    key = partial(executable_key, Program(bundle.graph, {}), {}, named("cpu"))
    own = key()
    forget()
    with pytest.raises(tapwise.UnsupportedError, match="installed plug-in"):
        check_supported(bundle.graph.nodes)  # as the server does with an upload

    np.save(tmp_path / "x.npy", x)
    paths = os.pathsep.join([str(installed(tmp_path, PLUG_IN)), *sys.path])
    arguments = ["run", bundle.path, "--input", f"x={tmp_path / 'x.npy'}", "-o", tmp_path / "y.npz"]
    command(*arguments, env=os.environ | {"PYTHONPATH": paths})
    assert_matches(np.load(tmp_path / "y.npz")["output"], in_torch(swish, x))
    monkeypatch.syspath_prepend(tmp_path)
    assert key() != own  # so an executable made with the other rule is not reused


def test_a_broken_plug_in_is_named(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(installed(tmp_path, "import no_such_package"))
    with pytest.raises(tapwise.TapwiseError, match=r"plug-in swish .* No module named 'no_such_package'"):
        plugins.load()


def test_a_rule_that_fails_is_named(export):
    tapwise.register_rule(torch.ops.tapwise_tests.swish.default)(lambda x: x)
    with pytest.raises(tapwise.UnsupportedError, match=r"the rule .*test_own_rules.* fails: TypeError"):
        export(Call(swish), noise(3), formats=["stablehlo"])


def test_a_rule_replaces_only_itself():
    for _ in range(2):
        tapwise.register_rule(NAME)(in_jax)
    with pytest.raises(tapwise.InputError, match=r"already has a rule, from .*in_jax"):
        tapwise.register_rule(NAME)(lambda x, beta: x)
    with pytest.raises(tapwise.InputError, match="already has a rule, from Tapwise"):
        tapwise.register_rule("aten::tanh")(in_jax)
    with pytest.raises(tapwise.InputError, match="library::name"):
        tapwise.register_rule(in_jax)

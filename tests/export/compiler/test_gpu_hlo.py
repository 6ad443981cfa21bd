"""What XLA's GPU compiler makes of a U-Net and a transformer, read from its optimised HLO."""

import copy
import re
from dataclasses import replace

import pytest
import torch
from jax import lax

from benchmarks.device_check import models
from tapwise_export.compiler import executable, local
from tapwise_export.compiler.program import Gradients, Program
from tapwise_export.compiler.steps import StepCompiler
from tapwise_export.errors import BrokenExecutableError
from tapwise_export.hardware import devices
from tapwise_export.hardware.targets import Target
from tapwise_export.sources.pytorch.source import from_model
from tapwise_lowering import boundary
from tapwise_lowering.passes import weight_folding
from tapwise_server.training.trainer import Trainer
from tests.support.references import assert_matches, in_torch, noise, torch_grads
from tests.support.services import need_compiler
from tests.support.training import Job, tensors

X = noise(2, 3, 16, 16)
_PRODUCT = r" (?:dot|convolution|custom-call)\((.*?)\)"


@pytest.fixture(scope="module")
def h100():
    need_compiler("cuda")
    return devices.without_hardware(Target("cuda:h100"))


@pytest.fixture(scope="module", params=["unet", "transformer"])
def subject(request, unet, export_once):
    if request.param == "unet":
        return unet
    model = models.Transformer(width=16, depth=1).eval()
    return model, export_once("transformer", model, X, formats=[])


def compiled(program, device):
    main = program.lower({"batch": 2, "height": 16, "width": 16}, "cuda").main
    return local.compile_for("cuda", local.trace_on(device.handle, main)).as_text()


def assert_plain(text, operand):
    """`operand` is the type that both sides of every product and convolution must have."""
    assert "f64[" not in text
    assert " scatter(" not in text
    assert {call.partition("$")[0] for call in re.findall(r'custom_call_target="([^"]+)"', text)} <= {
        "__cudnn",
        "__cublas",
    }
    assert not re.search(r" (infeed|outfeed|send|recv)\(", text)
    types = dict(re.findall(r"(%\S+) = (\w+)\[", text))
    products = [re.findall(r"%[\w.-]+", found)[:2] for found in re.findall(_PRODUCT, text)]
    assert len(products) >= 6
    assert {types[name] for pair in products for name in pair} == {operand}


@pytest.mark.parametrize(("precision", "operand"), [("full", "f32"), ("bf16", "bf16")])
def test_the_forward_pass(h100, subject, precision, operand):
    bundle = subject[1]
    assert_plain(compiled(Program(bundle.graph, bundle.manifest.weights, precision=precision), h100), operand)


def test_channels_stay_last_and_give_pytorchs_numbers(unet, monkeypatch):
    """Only the input and the output are turned. The filters are turned at load."""
    monkeypatch.setattr(weight_folding, "MIN_PREPARED", 0)  # this model has too few weights to repay it
    (model, bundle), sizes = unet, {"batch": 2, "height": 16, "width": 16}
    forward = Program(bundle.graph, bundle.manifest.weights)
    backward = replace(forward, gradients=Gradients(("output",), ("x",)))
    grad = noise(2, 2, 16, 16, seed=1)
    values = bundle.weights | {"x": X, "grad.output": grad}
    for program, expected in ((backward, torch_grads(model, [X], grad)[0]), (forward, in_torch(model, X))):
        lowered = program.lower(sizes, "cuda")
        on_cpu = local.build(
            lowered,
            devices.CPU.handle,
            lambda traced, **_: boundary.compile(boundary.to_stablehlo(traced), {}),
        )
        assert_matches(on_cpu(*(values[spec.name] for spec in program.arguments))[0], expected)
    equations = lowered.main.eqns
    # A ReLU's zeros are one number, whose transposition moves nothing.
    filled = {
        e.outvars[0]
        for e in equations
        if e.primitive is lax.broadcast_in_dim_p and not e.invars[0].aval.shape
    }
    turned = [e.outvars[0] for e in equations if e.primitive is lax.transpose_p and e.invars[0] not in filled]
    assert [value.aval.shape for value in turned] == [(2, 18, 18, 3), (2, 2, 16, 16)]


def test_a_training_step(h100, subject, tmp_path):
    data = tensors(x=X, y=(X.sum(1) > 0).astype("int64"))
    plan = Job(tmp_path, subject[1], data, loss="cross_entropy", batch_size=2, precision="fp16").plan
    trainer = Trainer(plan.step_for(h100), h100.handles, StepCompiler(h100))
    trainer.outline(subject[1].weights)
    assert_plain(trainer.prepare(plan.parts.training.batch(2)).as_text(), "f16")


def test_a_half_precision_model_stays_half_in_both_directions(h100, subject):
    half = copy.deepcopy(subject[0]).half()
    capture = from_model(half, (torch.tensor(X).half(),), None, None).capture()
    gradients = Gradients.everything(capture.graph, capture.roles)
    assert_plain(compiled(Program(capture.graph, capture.roles, gradients), h100), "f16")


def test_an_executable_with_untuned_convolutions_cannot_be_loaded(h100, scalers):
    bundle = scalers[0][1]
    payload, report = executable.compile_program(
        Program(bundle.graph, bundle.manifest.weights), {"batch": 2}, h100
    )
    with pytest.raises(BrokenExecutableError, match="compiled without the card"):
        executable.load(payload, report, devices.CPU)

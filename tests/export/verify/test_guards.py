"""Shape guards: what is refused, and what is admitted once it has been verified."""

import pytest
import torch
import torch.nn.functional as F

from tapwise import ExportError, GuardError, InputError
from tests.support.references import Call, Call2, assert_matches, in_torch, noise, run_onnx


def pad_to_eight(x):
    if x.shape[-1] % 8:
        x = F.pad(x, (0, 8 - x.shape[-1] % 8))
    return x + 1


def test_a_python_branch_on_a_size_is_refused_in_every_form(export):
    bundle = export(Call(pad_to_eight), noise(1, 64), dynamic={"x": {1: "width"}})
    x = noise(1, 40)
    assert_matches(run_onnx(bundle, {"x": x})["output"], in_torch(pad_to_eight, x))
    with pytest.raises(GuardError, match=r"width=61 .*width % 8 == 0.*width=56 or 64"):
        bundle.run({"x": noise(1, 61)})
    with pytest.raises(Exception, match="shape guard: width % 8 == 0"):
        run_onnx(bundle, {"x": noise(1, 61)})


def test_a_pad_by_a_dynamic_amount(export):
    def function(x):
        return F.pad(x, (0, -x.shape[-1] % 8), "reflect")

    bundle = export(Call(function), noise(1, 2, 61), dynamic={"x": {2: "width"}})
    for width in (20, 35):
        x = noise(1, 2, width)
        for outputs in (bundle.run({"x": x}), run_onnx(bundle, {"x": x})):
            assert_matches(outputs["output"], in_torch(function, x), 0)


def test_nearest_valid_sizes_for_each_axis(unet):
    with pytest.raises(GuardError, match=r"height=28 or 32; width=16 or 20"):
        unet[1].run({"x": noise(1, 3, 30, 17)})


def test_a_sample_of_batch_one(export):
    bundle = export(Call(F.relu), noise(1, 3), dynamic={"x": {0: "batch"}})
    assert bundle.sample_inputs["x"].shape == (1, 3)
    for batch in (0, 1, 5):
        assert_matches(bundle.run({"x": noise(batch, 3)})["output"], in_torch(F.relu, noise(batch, 3)))


@pytest.mark.parametrize(
    "function", [lambda x: x * 2 if x.shape[0] == 1 else x * 3, lambda x: x.squeeze() + 1]
)
def test_batch_one_stays_refused_where_the_model_differs(export, function):
    bundle = export(Call(function), noise(2, 3) * 0, dynamic={"x": {0: "batch"}}, formats=[])
    with pytest.raises(GuardError, match="batch=1"):
        bundle.run({"x": noise(1, 3)})


def test_a_native_size_that_capture_excludes_is_admitted(export):
    def function(x):
        return x * 1 if x.shape[2] * x.shape[3] == 49 else F.interpolate(x, size=7, mode="bicubic")

    bundle = export(Call(function), noise(1, 1, 4, 4), dynamic={"x": {2: "h", 3: "w"}})
    x = noise(1, 1, 7, 7)
    for outputs in (bundle.run({"x": x}), run_onnx(bundle, {"x": x})):
        assert_matches(outputs["output"], x)
    with pytest.raises(GuardError):
        bundle.run({"x": noise(1, 1, 1, 49)})


def test_axes_that_the_model_ties(export):
    dynamic = {"x": {0: "batch", 1: "n"}, "y": {0: "batch", 1: "m"}}
    bundle = export(Call2(lambda x, y: x.repeat(1, 2) + y), noise(2, 3), noise(2, 6), dynamic=dynamic)
    assert {"batch": 3, "n": 6, "m": 12} in [check.sizes for check in bundle.manifest.formats["xla"].checks]
    with pytest.raises(GuardError, match="m=1 or 8"):
        bundle.run({"x": noise(2, 4), "y": noise(2, 7)})
    with pytest.raises(InputError, match="batch is 2"):
        bundle.run({"x": noise(2, 4), "y": noise(3, 8)})


def test_an_axis_that_the_model_fixes(export):
    with pytest.raises(ExportError, match=r"axis 1 of input 'x' cannot be dynamic.* 6"):
        export(Call(lambda x: x.reshape(2, 3)), noise(1, 6), dynamic={"x": {1: "width"}})


def checking(accepts):
    def function(x):
        if not torch.compiler.is_exporting() and not accepts(*x.shape):
            raise ValueError("wrong size")
        return x + 1

    return Call(function)


def test_a_multiple_that_only_the_untraced_model_checks_is_found(export):
    model = checking(lambda height, width: height % 16 == width % 16 == 0)
    bundle = export(model, noise(64, 64), dynamic={"x": {0: "height", 1: "width"}}, formats=[], quick=True)
    assert_matches(bundle.run({"x": noise(16, 48)})["output"], noise(16, 48) + 1)
    with pytest.raises(GuardError, match="width % 16 == 0"):
        bundle.run({"x": noise(16, 40)})


def test_other_rejected_sizes_fail_before_any_compile_and_say_what_to_do(export):
    model, stages = checking(lambda height, width: width <= 8), []
    with pytest.raises(ExportError, match=r"(?s)width=9.*wrong size.*width:8:MIN\.\.MAX"):
        export(model, noise(2, 8), dynamic={"x": {1: "width"}}, progress=stages.append)
    assert stages == ["Capturing the model"]

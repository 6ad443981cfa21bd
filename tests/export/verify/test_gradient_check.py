import pytest
import torch

from tapwise import VerificationError
from tapwise_export.verify import gradient_check
from tests.support.references import Call, noise


def model(casts, off_in_float64=0):
    """A hook stands for the rounding that moves a deep model's float32 gradient."""

    def function(x):
        if x.requires_grad and not torch.compiler.is_exporting():
            x.register_hook(lambda grad: grad * (1 + (0.01 if x.dtype == torch.float32 else off_in_float64)))
        return x.float().sin().to(x.dtype) if casts else x.sin()

    return Call(function)


@pytest.mark.parametrize(("casts", "tolerance"), [(False, 1e-9), (True, 1e-4)])
def test_one_run_in_float64_is_held_to_the_models_narrowest_dtype(export, monkeypatch, casts, tolerance):
    runs, backward = [], gradient_check._backward
    monkeypatch.setattr(gradient_check, "_backward", lambda *given: runs.append(1) or backward(*given))
    bundle = export(model(casts), noise(2, 8), formats=["stablehlo"])
    status = bundle.manifest.formats["stablehlo/cpu-backward"]
    assert status.reason.startswith("in float64;")
    assert ([check.tolerance for check in status.checks], len(runs)) == ([tolerance], 1)


@pytest.mark.parametrize(("casts", "off"), [(False, 1e-6), (True, 1e-3)])
def test_a_gradient_that_also_differs_in_float64_is_refused(export, casts, off):
    with pytest.raises(VerificationError, match="look for a hook that changes a gradient"):
        export(model(casts, off), noise(2, 8), formats=["stablehlo"])

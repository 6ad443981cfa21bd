"""Every Core ATen op with static output shapes, against PyTorch."""

import pytest
import torch

from tests import core_aten, family, op_sweep


def test_the_table_has_every_core_op():
    tagged = core_aten.tagged()
    assert len(tagged) > 180
    assert tagged - core_aten.calls().keys() == core_aten.RANDOM | core_aten.DATA_DEPENDENT


@family.quick_and_whole(40)
def test_forward_and_gradient(count):
    outcomes = op_sweep.run_calls(family.some(core_aten.calls(), count, "core"))
    assert {name: outcome for name, outcome in outcomes.items() if not outcome.passed} == {}


@family.slow
@pytest.mark.parametrize("part", range(6))
def test_onnx_files(export, part):
    calls = dict([*core_aten.calls().items()][part::6])
    batch = op_sweep.Batch(op_sweep.samples_of(calls))
    bundle = export(batch, torch.ones(1), batch.tensors(), formats=["onnx"])
    assert bundle.manifest.formats["onnx"].state == "verified"

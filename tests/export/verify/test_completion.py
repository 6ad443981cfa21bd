"""A quick export, and the full one that completes it."""

import pytest
from torch import nn

import tapwise
from tests.support.references import assert_matches, assert_verified, in_torch, noise


def test_a_quick_bundle_serves_says_what_it_lacks_and_is_completed_by_its_own_source(tmp_path):
    model, path = nn.Linear(3, 2), tmp_path / "bundle"

    def export(model, **options):
        return tapwise.export(model, noise(2, 3), path, dynamic={"input": {0: "batch"}}, **options)

    quick = export(model, quick=True)
    assert_verified(quick, ["xla", "onnx", "batching"])
    assert {quick.manifest.formats[name].state for name in ("stablehlo", "training")} == {"not run"}
    assert_matches(quick.run({"input": noise(1, 3)})["output"], in_torch(model, noise(1, 3)))
    with pytest.raises(tapwise.BundleError, match="same export again without"):
        _ = quick.train_graph
    with pytest.raises(tapwise.ExportError, match="already holds a bundle"):
        export(model, quick=True)
    with pytest.raises(tapwise.ExportError, match="its weight 'weight' differs"):
        export(nn.Linear(3, 2))
    assert tapwise.load(path).manifest == quick.manifest

    assert_verified(export(model), ["stablehlo/cpu-backward", "training"])
    with pytest.raises(tapwise.ExportError, match="already holds a bundle"):
        export(model)

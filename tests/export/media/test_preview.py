"""What a viewer gets of each kind of result."""

import json
import zlib

import nibabel
import numpy as np
import pytest

from tapwise_export.media import preview
from tests.support.pictures import AFFINE, photo, saved
from tests.support.processing import unchanged


def previewed(rig, source):
    prediction, spec = rig(source), rig.spec
    head, *contents = preview.encode(prediction, spec.formats[0], spec.input)
    about = json.loads(head, parse_constant=pytest.fail)
    for part, data in zip(about["parts"], contents, strict=True):
        assert len(data) == part["size"]
        shape = part["shape"]
        about[part["name"]] = np.frombuffer(zlib.decompress(data), np.uint8).reshape(shape) if shape else data
    assert about["file"] == prediction.encode(spec.formats[0])
    return about


@pytest.mark.parametrize(("kind", "channels"), [("classes", 3), ("mask", 1), ("mask", 3), ("depth", 1)])
def test_a_large_photo_and_its_result_are_reduced(kind, channels):
    about = previewed(unchanged((1, channels, 8, 8), kind, fit="crop"), saved(photo(40, 3200)))
    assert (about["extent"], about["input"].shape) == ([1, 40, 3200], (1, 20, 1600, 3))
    assert about["codes"].shape == (1, 40, 1600, 1)
    assert kind == "depth" or sum(each["share"] for each in about["classes"]) == pytest.approx(1)


def test_a_tensor_has_no_picture_and_an_image_is_its_own():
    assert "codes" not in previewed(unchanged((1, 3, 8, 8)), saved(photo()))
    about = previewed(unchanged((1, 3, 8, 8), "image", fit="none"), saved(photo()))
    np.testing.assert_array_equal(about["result"][0], photo())


@pytest.mark.parametrize("orientation", [None, "RAS", "SPR"])
@pytest.mark.parametrize(("kind", "part"), [("mask", "codes"), ("depth", "codes"), ("image", "result")])
def test_a_scan_and_its_result_are_turned_alike(orientation, kind, part):
    voxels = np.random.default_rng(0).integers(0, 2, (4, 5, 6)).astype(np.float32)
    scan = nibabel.Nifti1Image(voxels, AFFINE)
    about = previewed(unchanged((1, 1, 4, 4, 4), kind, fit="none", orientation=orientation), scan.to_bytes())
    as_read = nibabel.as_closest_canonical(scan).get_fdata()[::-1, ::-1, ::-1].T
    for name in ("input", part):
        np.testing.assert_array_equal(about[name][..., 0] > 0, as_read)
    assert (about["sides"], about["extent"]) == ([4, 5, 6], pytest.approx([6 * 2.5, 4 * 0.75, 5 * 0.7]))

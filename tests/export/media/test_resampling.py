"""Tap tables on the CPU and on a device, against Pillow, OpenCV and PyTorch."""

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

from tapwise_export.media.resampling import device, tables
from tapwise_export.media.resampling.device import DeviceResampler
from tapwise_export.media.resampling.host import HostResampler
from tapwise_export.media.resampling.tables import Span
from tapwise_lowering.codegen import isa
from tests.support.pictures import opened, saved
from tests.support.processing import Around, unchanged
from tests.support.references import noise

RESAMPLERS = [*map(HostResampler, isa.available()), DeviceResampler(None)]
SIZES = [
    ((97, 131), (32, 48)),
    ((20, 31), (64, 45)),
    ((90, 20), (30, 41)),
    ((64, 96), (32, 32)),
    ((1, 7), (5, 3)),
]
SIZES += [((900, 5), (16, 16)), ((6, 900), (16, 16))]


def pixels(sides, channels=3):
    return np.random.default_rng(0).integers(0, 256, (*sides, channels), np.uint8)


@pytest.mark.parametrize("resample", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_pillows_resize_to_the_bit(resample):
    for sides, size in SIZES:
        rig = unchanged((1, 3, *size), resample=resample, range=[0, 255])
        colour, method = Image.fromarray(pixels(sides)), Image.Resampling[resample.upper()]
        for image in (colour, colour.convert("L")):
            expected = np.array(image.convert("RGB").resize(size[::-1], method))
            assert np.array_equal(rig(saved(image)).array.transpose(1, 2, 0), expected), (sides, size)
        floats = pixels(sides, 1)[..., 0] / np.float32(255)
        expected = np.array(Image.fromarray(floats).resize(size[::-1], method))
        assert np.abs(rig(floats).array[0] / 255 - expected).max() < 1e-6


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_photo_is_resized_as_it_lies(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(Image.fromarray(pixels((75, 110))), "jpeg", exif=exif)
    expected = ImageOps.exif_transpose(opened(data)).resize((24, 32), Image.Resampling.BICUBIC)
    for resampler in RESAMPLERS:
        ours = unchanged((1, 3, 32, 24), resample="bicubic", range=[0, 255])(data, resampler).array
        assert np.array_equal(ours.transpose(1, 2, 0), expected)


@pytest.mark.parametrize(
    ("resample", "flag"),
    [
        ("nearest", "NEAREST"),
        ("bilinear", "LINEAR"),
        ("bicubic", "CUBIC"),
        ("lanczos", "LANCZOS4"),
        ("area", "AREA"),
    ],
)
def test_opencvs_resize(resample, flag):
    for sides, size in SIZES:
        rig, whole = unchanged((1, 3, *size), resample=resample, antialias=False), pixels(sides)
        # OpenCV has float32 coordinates for floats, and 11-bit weights with a rounding for bytes.
        for values, white, tolerance in ((whole / np.float32(255), 1, 1e-4), (whole, 255, 1.01 / 255)):
            expected = cv2.resize(values, size[::-1], interpolation=getattr(cv2, f"INTER_{flag}")) / white
            ours = rig(np.moveaxis(values, -1, 0)[None] if sides[0] > 4 else values.repeat(2, 0)).array
            assert np.abs(ours.transpose(1, 2, 0) - expected).max() < tolerance, (sides, size, white)


@pytest.mark.parametrize("resampler", RESAMPLERS, ids=lambda each: type(each).__name__)
@pytest.mark.parametrize(
    ("shape", "sides"),
    [
        ((150, 9, 12), (300, 421)),
        ((300, 7, 5), (20, 33)),
        ((3, 40, 50), (9, 70)),
        ((2, 1, 1), (3, 40)),
        ((5, 6, 7, 8), (9, 20, 5)),
    ],
)
def test_the_argmax_of_resized_logits(resampler, shape, sides):
    mode, axes = "bilinear" if len(sides) == 2 else "trilinear", zip(shape[1:], sides, strict=True)
    axes = [tables.linear(Span(0, size, count), size) for size, count in axes]
    rough = noise(*shape)
    for y in (rough, rough + 5 * noise(shape[0], *[1] * len(sides))):
        logits = F.interpolate(torch.tensor(y, dtype=torch.float64)[None], sides, mode=mode)[0].numpy()
        ids = np.concatenate(list(resampler.argmax(y, axes)))
        assert (logits.max(0) - np.take_along_axis(logits, ids[None].astype(int), 0)).max() < 1e-5
        assert np.abs(np.concatenate(list(resampler.stripes(y[:2], axes)), 1) - logits[:2]).max() < 1e-5
    tied = np.zeros(shape, np.float32)
    tied[0] = -1
    assert (np.concatenate(list(resampler.argmax(tied, axes))) == 1).all()


def test_photos_of_like_sizes_share_a_devices_executables():
    rig, programs = unchanged((1, 3, 16, 16), "classes"), (device._resample, device._largest)
    rig(saved(Image.fromarray(pixels((70, 100)))), RESAMPLERS[-1])
    before = [program._cache_size() for program in programs]
    for sides in ((65, 128), (120, 70), (99, 101)):
        data = saved(Image.fromarray(pixels(sides)))
        assert (rig(data, RESAMPLERS[-1]).array != rig(data).array).mean() < 1e-3
    assert [program._cache_size() for program in programs] == before


def test_a_model_that_ends_in_argmax():
    def rig(kind="classes", dtype="int64", model=lambda x: x.argmax(1), **options):
        return Around(
            model, {"x": (1, 3, 16, 16)}, {"y": (dtype, 1, "h", "w")}, input=options, output={"kind": kind}
        )

    values, resized = pixels((45, 70)), rig()
    ours, ids = resized(values).array, torch.tensor(resized.calls[0]["x"].argmax(1, keepdims=True)).float()
    assert ours.dtype == np.uint8
    assert np.array_equal(ours, F.interpolate(ids, (45, 70), mode="nearest-exact")[0, 0])
    assert np.array_equal(rig(fit="tile")(values).array, values.argmax(-1))
    assert np.array_equal(
        rig("mask", "bool", lambda x: x[:, 0] > 0.5, fit="none")(values).array, values[..., 0] > 127
    )

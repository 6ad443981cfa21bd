"""Augmentation against PyTorch and Pillow, and the rules that it keeps for labels and for resuming."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance

import tapwise
from tapwise_export.media.processing import Input
from tapwise_server.datasets.jitter import Jitter, Shades
from tapwise_server.datasets.warping import View, Warp
from tests.support.datasets import PAIR, PHOTO, batches_of, model, volume
from tests.support.pictures import photo, saved
from tests.support.references import noise
from tests.support.training import Job, tensors

EVERYTHING = {
    "scale": [0.5, 2.0],
    "rotate": 30,
    "color": 0.2,
    "intensity": 0.1,
    "foreground": 0.5,
    "flip": True,
}


@pytest.mark.parametrize(
    "view",
    [
        View((30, 41), (16, 20), (14.2, 22.9), 1.7, 0, ()),
        View((30, 41), (24, 20), (11.3, 20.1), 0.6, 23, (0, 1)),
        View((12, 15, 9), (8, 6, 7), (5.1, 9.4, 4.3), 1.3, -140, (0, 2)),
        View((12, 15, 9), (8, 6, 7), (5.1, 9.4, 4.3), 0.7, 12, (1, 2)),
    ],
)
def test_a_warp_is_pytorchs_grid_sample(view):
    x, rank, angle = noise(2, *view.sides), len(view.size), math.radians(view.degrees)
    turn = np.eye(rank)
    if view.plane:
        turn[np.ix_(view.plane, view.plane)] = [
            [np.cos(angle), np.sin(angle)],
            [-np.sin(angle), np.cos(angle)],
        ]
    offsets = np.moveaxis(np.indices(view.size), 0, -1) + 0.5 - np.divide(view.size, 2)
    places = view.centre + offsets @ turn.T / view.scale
    grid = torch.tensor((2 * places / view.sides - 1)[None, ..., ::-1].copy(), dtype=torch.float32)

    def sampled(values, mode, padding):
        return F.grid_sample(torch.tensor(values)[None], grid, mode, padding, align_corners=False)[0].numpy()

    warp = Warp(view, view.sides)
    np.testing.assert_allclose(warp.linear(x), sampled(x, "bilinear", "border"), atol=1e-4)
    assert (warp.nearest(x) == sampled(x, "nearest", "border")).all()
    assert (warp.inside == sampled(np.ones_like(x), "nearest", "zeros")[0]).all()


@pytest.mark.parametrize("color", ["rgb", "bgr"])
@pytest.mark.parametrize("factors", [(1.3, 0.7, 1.4), (0.8, 1.3, 0.6)])
def test_colour_is_pillows_whatever_the_normalisation(color, factors):
    options = Input(color=color, range=(-1, 1), mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.25))
    mean, std = (np.reshape(each, (3, 1, 1)) for each in (options.mean, options.std))

    def normalised(image):
        return (
            np.moveaxis(np.asarray(image), -1, 0)[:: -1 if color == "bgr" else 1] / 127.5 - 1 - mean
        ) / std

    wanted = photo()
    for enhancer, factor in zip(
        (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color), factors, strict=True
    ):
        wanted = enhancer(wanted).enhance(factor)
    found = Jitter(factors, 0, 0).applied(normalised(photo()), Shades.of(options))
    assert (
        np.abs((found - normalised(wanted)) * std * 127.5).max() < 4
    )  # Pillow rounds down to a byte each time


def blocks(*shape):
    ids = np.random.default_rng(0).integers(0, 3, shape, np.uint8)
    return np.kron(ids, np.ones([8] * len(shape), np.uint8))


@pytest.mark.parametrize("kind", ["files", "tensors", "volumes"])
def test_labels_stay_on_their_pixels_and_what_comes_from_outside_is_ignored(read, kind):
    ids, subject = blocks(3, 4), model(fit="tile", size=16, window=[0, 1], fill=-5)
    if kind == "files":
        data = {"images/a.png": saved(Image.fromarray(ids)), "masks/a.png": saved(Image.fromarray(ids))}
        subject = model(fit="tile", size=16, range=[0, 255], fill=-5)
    elif kind == "tensors":
        data = tensors(x=np.float32([[ids] * 3]), y=np.int64([ids]))
    else:
        data = dict.fromkeys(["images/a.nii", "labels/a.nii"], volume(blocks(2, 3, 2)))
        subject = model("volume", fit="tile", window=[0, 2], range=[0, 2], fill=-5)
    augment = {
        "scale": [0.4, 2],
        "rotate": 40,
        "flip": ["horizontal", "vertical"],
        "crop": 8 if kind == "volumes" else 16,
    }
    found, column = read(subject, data, steps=20, augment=augment), "y" if kind == "tensors" else "label"
    x, label, valid = (
        np.concatenate([b[name] for b in found]) for name in ("x", f"label:{column}", f"valid:{column}")
    )
    x = x[:, 0]
    assert ((x != -5) == valid).all()
    assert 0.3 < valid.mean() < 1
    is_plain = valid & (np.abs(x - x.round()) < 1e-5)  # not blended between two blocks
    assert is_plain.sum() > 0.6 * valid.sum()
    assert (x.round()[is_plain] == label[is_plain]).all()


def test_a_target_image_gets_its_inputs_geometry_and_colours(read):
    large = photo(128, 128)
    data = {"lr/a.png": saved(large.reduce(2)), "hr/a.png": saved(large)}
    augment = {"scale": [0.8, 1.5], "rotate": 45, "color": 0.4}
    for batch in read(model("scaler", "image", fit="tile", size=32), data, steps=5, augment=augment):
        target, valid = (
            F.avg_pool2d(torch.tensor(np.float32(batch[n])), 2).numpy()
            for n in ("label:label", "valid:label")
        )
        assert np.abs(target - batch["x"])[0][:, valid[0] == 1].mean() < 0.005


def test_a_row_depends_on_the_seed_and_its_epoch_alone(tmp_path):
    files = {name.replace("a.png", f"{n}.png"): data for n in range(6) for name, data in PAIR.items()}

    def rows(seed=0, **options):
        job = Job(
            tmp_path, model(), files, steps=6, batch_size=4, shuffle=True, seed=seed, augment=EVERYTHING
        )
        return [
            [b"".join(a[n].tobytes() for a in b.values()) for n in range(len(b["x"]))]
            for b in batches_of(job, **options)
        ]

    whole = rows()
    assert len({row for batch in whole + rows(seed=1) for row in batch}) == 2 * 18
    assert rows(steps=range(3, 6)) == whole[3:]
    assert rows(own_rows=lambda count: slice(count // 2, count)) == [b[len(b) // 2 :] for b in whole]


@pytest.mark.parametrize("more", [{}, {"rotate": 20, "scale": [1, 1.5]}])
def test_crops_favour_the_foreground(read, more):
    ids = np.zeros((64, 64), np.uint8)
    ids[:20, :20], ids[50:53, 40:43], ids[30:40] = 1, 2, 255
    data = {"images/a.png": saved(photo(64, 64)), "masks/a.png": saved(Image.fromarray(ids))}

    def seen(share):
        fields = {"augment": {"foreground": share, **more}, "loss": {"name": "ce", "ignore_index": 255}}
        return np.bincount(
            [b["label:label"].max() for b in read(model(fit="tile"), data, steps=40, **fields)], minlength=3
        )

    assert seen(0)[0] > 20
    assert seen(1)[0] == 0
    assert seen(1)[2] > 10  # as often as the large object, though it has a fortieth of its pixels


def test_intensity_scales_and_shifts_each_channel_by_itself(read):
    x = noise(1, 2, 8, 8, 8)
    data = tensors(x=x, y=np.zeros((1, 8, 8, 8), np.uint8))
    found = read(model("modalities"), data, steps=10, augment={"intensity": 0.2})
    fits = [np.polyfit(x[0, c].ravel(), b["x"][0, c].ravel(), 1, full=True) for b in found for c in range(2)]
    gains, shifts = np.transpose([fit[0] for fit in fits])
    assert max(fit[1][0] for fit in fits) < 1e-8
    assert len(set(gains.round(4))) == 20
    assert 0.1 < np.abs(gains - 1).max() <= 0.2
    assert 0.1 < np.abs(shifts / gains).max() <= 0.2 * x.std((2, 3, 4)).max()


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        ({"scale": 0.2}, r"augment\.scale: expected \[least, greatest\]"),
        ({"scale": [2, 0.5]}, r"augment\.scale: expected"),
        ({"rotate": -15}, r"augment\.rotate: should be greater than or equal to 0"),
        ({"color": True}, r"augment\.color: should not be true or false"),
        ({"foreground": 0.5}, r"augment\.foreground: it needs masks"),
    ],
)
def test_what_is_refused(tmp_path, augment, message):
    with pytest.raises(tapwise.InputError, match=message):
        Job(
            tmp_path, model("classifier", "classes"), {f"{n}/1.png": PHOTO for n in range(3)}, augment=augment
        )

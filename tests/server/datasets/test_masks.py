"""However a mask was saved, it gives the labels that it shows, or a message that says why not."""

import nibabel
import numpy as np
import pytest
from PIL import Image

import tapwise
from tests.support.datasets import IDS, MASK, PAIR, PHOTO, model, paletted, volume
from tests.support.pictures import AFFINE, photo, saved
from tests.support.training import Job

SHAPE = IDS > 0
GREY = Image.fromarray(np.uint8(SHAPE) * 255)
BLACK, WHITE, RED = [0] * 3, [255] * 3, [255, 0, 0]
BINARY = {"classes": {"0": 0, "255": 1}}


def labels(read, mask, picture=PHOTO, **fields):
    return read(model(fit="none"), {"images/a.png": picture, "masks/a.png": mask}, **fields)[0][
        "label:label"
    ][0]


@pytest.mark.parametrize(
    "mask",
    [
        saved(GREY),
        saved(GREY, "bmp"),
        saved(GREY, "gif"),
        saved(GREY, "webp", lossless=True),
        paletted(SHAPE, BLACK + WHITE),
        paletted(~SHAPE, WHITE + BLACK),
        paletted(~SHAPE, WHITE + BLACK, "gif"),
        paletted(~SHAPE, WHITE + BLACK, "bmp"),
        paletted(~SHAPE, WHITE + BLACK, "tiff"),
    ],
    ids=range(9),
)
def test_black_and_white_gives_the_labels_and_the_question_of_the_grey_form(read, mask):
    assert (labels(read, mask, **BINARY) == SHAPE).all()
    with pytest.raises(tapwise.InputError, match="it holds 255, which means foreground"):
        labels(read, mask)


def test_other_forms_of_two_colours(read):
    for kind in ("png", "tiff", "bmp"):
        for fields in ({}, BINARY, {"classes": {"0": 0, "1": 1}}):
            assert (labels(read, saved(Image.fromarray(SHAPE), kind), **fields) == SHAPE).all()
    assert (labels(read, paletted(~SHAPE, WHITE + BLACK + RED), **BINARY) == SHAPE).all()
    assert labels(read, paletted(0 * IDS, WHITE), **BINARY).all()


def test_a_palette_of_classes_keeps_its_indices(read):
    for palette in (BLACK + WHITE + RED, BLACK * 3, BLACK + RED + [128] * 3):
        for ids in (IDS, IDS % 2, IDS // 2 * 2):
            assert (labels(read, paletted(ids, palette)) == ids).all()
    ramp = paletted(IDS, BLACK + [128] * 3 + WHITE)
    for keys in (("0", "1", "2"), ("0", "128", "255")):
        assert (labels(read, ramp, classes=dict(zip(keys, range(3), strict=True))) == IDS).all()


def test_palettes_in_different_orders_are_refused_until_colours_are_named(read):
    files = {"images/a.png": PHOTO, "images/b.png": PHOTO, "masks/a.png": paletted(SHAPE, BLACK + RED)}
    for other in (paletted(SHAPE, [*BLACK, 0, 0, 255]), paletted(~SHAPE, RED + BLACK)):
        files["masks/b.png"] = other
        with pytest.raises(
            tapwise.InputError, match=r"masks/a\.png and masks/b\.png have different palettes"
        ):
            read(model(), files)
    assert (read(model(), files, classes={"#000000": 0, "#ff0000": 1})[0]["label:label"] == SHAPE).all()


@pytest.mark.parametrize(
    ("kind", "options"), [("jpeg", {}), ("webp", {"quality": 100}), ("tiff", {"compression": "jpeg"})]
)
def test_a_lossy_mask_trains_only_as_black_and_white(read, kind, options):
    disc = np.uint8(np.hypot(*np.ogrid[-16:16, -16:16]) < 9)
    for fields in ({}, BINARY, {"classes": {"0": 0, "1": 1}}):
        with pytest.raises(tapwise.InputError, match=r"masks/a\.png: it is a JPEG or has other lossy"):
            labels(read, saved(Image.fromarray(disc), kind, **options), saved(photo(32, 32)), **fields)
    files = {
        "images/a.png": saved(photo(32, 32)),
        "masks/a.jpg": saved(Image.fromarray(disc * 255), kind, **options),
    }
    (batch,) = read(model(size=32), files, **BINARY)
    assert (batch["label:label"][0] == disc).all()


def test_a_mask_of_several_pages_is_refused(read):
    page = Image.fromarray(IDS)
    with pytest.raises(tapwise.InputError, match=r"masks/a\.png: it has 3 frames or pages"):
        labels(read, saved(page, "tiff", save_all=True, append_images=[page, page]))


def test_a_label_must_lie_on_its_scan_in_any_orientation(read):
    ids = np.random.default_rng(0).integers(0, 3, (8, 8, 8)).astype(np.int16)
    subject, scan = model("volume", window=[0, 2], range=[0, 2], orientation="RAS"), volume(ids)
    turned = nibabel.Nifti1Image(ids, AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]]).to_bytes()
    (batch,) = read(subject, {"images/a.nii": scan, "labels/a.nii": turned})
    assert (batch["x"][:, 0] == batch["label:label"]).all()
    for affine in (AFFINE + np.eye(4, k=3) * 5, AFFINE @ np.diag([-1, 1, 1, 1])):
        with pytest.raises(tapwise.InputError, match=r"labels/a\.nii: its affine differs.*images/a\.nii"):
            read(subject, {"images/a.nii": scan, "labels/a.nii": volume(ids, affine)})


def test_the_check_before_compiling_reads_every_mask(tmp_path):
    files = {name.replace("a.png", f"{n:02}.png"): data for n in range(40) for name, data in PAIR.items()}
    assert files["masks/37.png"] == MASK
    job = Job(tmp_path, model(), files | {"masks/37.png": saved(Image.fromarray(IDS * 2))})
    with pytest.raises(tapwise.InputError, match=r"masks/37\.png: it holds the value 4.*classes are 0 to 2"):
        job.plan.parts.training.check(job.path, tmp_path)


def test_the_check_before_compiling_holds_each_label_against_its_input(tmp_path):
    ids, scans = np.stack([IDS] * 8), model("volume", window=[0, 2])
    moved = {"images/a.nii": volume(ids), "labels/a.nii": volume(ids, AFFINE + np.eye(4, k=3) * 5)}
    for subject, files, problem in (
        (
            model(),
            PAIR | {"images/a.png": saved(photo(16, 16))},
            "its size is 8×8, and its input needs 16×16",
        ),
        (scans, moved, "its affine differs"),
    ):
        job = Job(tmp_path, subject, files)
        with pytest.raises(tapwise.InputError, match=problem):
            job.plan.parts.training.check(job.path, tmp_path)

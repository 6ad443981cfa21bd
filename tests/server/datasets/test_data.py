"""Datasets as people make them, and what is refused. No model runs here."""

import tracemalloc

import nibabel
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import tapwise
from tapwise_server.datasets import columns, splits
from tapwise_server.training import terms
from tapwise_server.training.recipe import Loss
from tests.support.datasets import IDS, MASK, PAIR, PHOTO, batches_of, model, npz
from tests.support.pictures import AFFINE, photo, saved, sideways
from tests.support.references import assert_matches, noise
from tests.support.training import Job, tensors

PALETTE = [9, 9, 9, 255, 0, 0, 0, 128, 0]


def with_palette():
    image = Image.fromarray(IDS).convert("P")
    image.putpalette(PALETTE)
    return image


def test_tensor_files_give_their_rows_in_order_and_start_over(read):
    x, y = noise(5, 3, 8, 8), np.stack([IDS] * 5)
    odd = npz(x=np.asfortranarray(x), y=y.astype(">u2").astype("u1"), notes=np.array([{}], object))
    for data in (tensors(x=x, y=y), npz(x=x.astype(">f4"), y=y), npz(np.savez_compressed, x=x, y=y), odd):
        found = read(model(), data, label="y", batch_size=2, steps=4)
        assert_matches(np.concatenate([batch["x"] for batch in found]), x[[0, 1, 2, 3, 4, 0, 1]], 0)


def test_columns_are_found_beside_tensors_of_types_that_are_not_read(tmp_path):
    kinds = (torch.bool, torch.uint8, torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.complex64)
    stored = {str(kind): torch.arange(15.0).reshape(5, 3).to(kind) for kind in kinds}
    safetensors.torch.save_file(stored | {"none": torch.ones(5, 0)}, path := tmp_path / "data", {"a": "note"})
    with columns.opened(path, "safetensors", stored, tmp_path) as found:
        assert found["none"].row(4).shape == (0,)
        for name in map(str, kinds[:4]):
            assert [found[name].row(n).tolist() for n in range(5)] == stored[name].tolist()


def test_an_archive_as_people_make_it_gives_what_a_clean_one_does(read):
    (clean,) = read(model(), PAIR)
    assert_matches(clean["label:label"][0], IDS.astype(np.int32))
    assert_matches(clean["x"][0], np.moveaxis(np.asarray(photo(8, 8)), -1, 0) / np.float32(255))
    clutter = dict.fromkeys(
        ["__MACOSX/set/Images/._A.PNG", "set/.DS_Store", "set/Images/Thumbs.db", "set/read.txt"], b"?"
    )
    forms = [
        {
            "set/Images/A.PNG": PHOTO,
            "set/Masks/a.png": saved(with_palette()),
            "set/preview.png": PHOTO,
            **clutter,
        },
        {
            "a\\b\\img\\é.JPG": sideways(photo(8, 8), "png"),
            "a\\b\\gt\\e\u0301_mask.tif": saved(Image.fromarray(IDS), "tiff"),
        },
        {"train/images/a.png": PHOTO, "train/masks/a.png": saved(Image.fromarray(IDS).convert("RGB"))},
        {
            f"{folder}/{split}/a.png": data
            for folder, data in (("x", PHOTO), ("y", MASK))
            for split in ("train", "val")
        },
    ]
    for form in forms:
        (batch,) = read(model(), form)
        for name, array in clean.items():
            assert_matches(batch[name], array, 0)


def test_masks_follow_a_map_of_values_or_colours(read):
    named = model(output={"classes": ["road", "car", "tree"]})
    by_colour = {"#090909": "tree", "255, 0, 0": 0, "(0,128,0)": "ignore"}
    cases = [
        (with_palette(), by_colour),
        (with_palette().convert("RGB"), by_colour),
        (Image.fromarray(np.uint8([0, 128, 255])[IDS]), {"0": 2, "128": "road", "255": "ignore"}),
    ]
    for mask, classes in cases:
        (batch,) = read(named, {**PAIR, "masks/a.png": saved(mask)}, classes=classes)
        assert (batch["label:label"][0] == np.choose(IDS, [2, 0, 0])).all()
        assert (batch["valid:label"][0] == (IDS != 2)).all()


def test_a_mask_of_0_and_255_is_a_question(tmp_path, read):
    data = {**PAIR, "masks/a.png": saved(Image.fromarray(np.uint8(IDS > 0) * 255))}
    with pytest.raises(tapwise.InputError, match=r"masks/a\.png: it holds 255.*foreground.*ignore"):
        Job(tmp_path, model(), data)
    (ignored,) = read(model(), data, loss=[{"name": "ce", "ignore_index": 255}, "dice"])
    (kept,) = read(model(), data, classes={"0": 0, "255": 1})
    assert (ignored["valid:label"][0] == (IDS == 0)).all()
    assert (kept["label:label"][0] == (IDS > 0)).all()


@pytest.mark.parametrize("fit", ["resize", "crop", "letterbox", "tile", "pad"])
def test_a_mask_stays_on_its_picture_through_any_fit_crop_and_flip(read, fit):
    ids = np.random.default_rng(0).integers(0, 3, (4, 8), np.uint8).repeat(4, 0).repeat(4, 1)
    data = {
        "images/a.png": saved(Image.fromarray(ids * 100).convert("RGB")),
        "masks/a.png": saved(Image.fromarray(ids)),
    }
    fields = {"steps": 12, "augment": {"crop": 6, "flip": ["horizontal", "vertical"]}}
    found = read(model(fit=fit, resample="nearest"), data, **fields)
    for batch in found:
        valid = batch["valid:label"]
        assert (np.rint(batch["x"][:, 0] * 2.55)[valid] == batch["label:label"][valid]).all()
        assert valid.all() == (fit != "letterbox")
    assert len({batch["x"].tobytes() for batch in found}) > 6
    again = read(model(fit=fit, resample="nearest"), data, **fields)
    assert [batch["x"].tobytes() for batch in again] == [batch["x"].tobytes() for batch in found]


def test_target_images_are_cropped_at_their_own_scale(read):
    small = photo(20, 30)
    data = {"lr/a.png": saved(small), "hr/a.png": saved(small.resize((60, 40), Image.Resampling.NEAREST))}
    for batch in read(
        model("scaler", "image", fit="tile", range=[-1, 1]), data, steps=3, augment={"flip": True}
    ):
        assert_matches(batch["label:label"], batch["x"].repeat(2, 2).repeat(2, 3), 0)
    with pytest.raises(tapwise.InputError, match=r"hr/a\.png: its size is 20×30, and its input needs 40×60"):
        read(model("scaler", "image", fit="tile"), {**data, "hr/a.png": saved(small)})


def test_volumes(read):
    ids = np.random.default_rng(0).integers(0, 3, (12, 9, 6)).astype(np.int16)
    scan, moved = (nibabel.Nifti1Image(ids, affine).to_bytes() for affine in (AFFINE, np.eye(4)))
    subject = model("volume", fit="tile", window=[0, 2], range=[0, 2], orientation="RAS")
    (batch,) = read(subject, {"imagesTr/a_0000.nii": scan, "labelsTr/a.nii": scan}, augment={"flip": "depth"})
    assert (batch["valid:label"].sum(), (batch["x"][:, 0] == batch["label:label"]).all()) == (8 * 8 * 6, True)
    assert read(subject, {"ct/a.nii": scan, "labelsTr/a.nii": scan})[0]["x"].shape == batch["x"].shape
    with pytest.raises(tapwise.InputError, match=r"labels/a\.nii: its affine differs"):
        read(model("volume", fit="tile"), {"images/a.nii": scan, "labels/a.nii": moved})


def test_class_folders(tmp_path, read):
    data = {f"pets/{name}/1.png": PHOTO for name in ("Cat", "dog", "ant")}
    plain, named = (
        model("classifier", "classes", output) for output in (None, {"classes": ["ant", "dog", "cat"]})
    )
    assert read(plain, data)[0]["label:label"].tolist() == [0, 1, 2]
    assert Job(tmp_path, plain, data).plan.parts.class_names == ["Cat", "ant", "dog"]
    assert read(named, data)[0]["label:label"].tolist() == [2, 0, 1]
    with pytest.raises(tapwise.InputError, match="class folders are 'Cat', 'ant', 'bee', 'dog'"):
        read(named, {**data, "pets/bee/1.png": PHOTO})


X, Y = noise(4, 3, 8, 8), np.stack([IDS] * 4)
GOOD = tensors(x=X, y=Y)


@pytest.mark.parametrize(
    ("data", "fields", "message"),
    [
        (tensors(image=X, y=Y), {"label": "y"}, "no column for the model's input 'x'; it has"),
        (GOOD, {"label": "yy"}, "unknown label column 'yy'.*Did you mean 'y'"),
        (
            tensors(x=X.astype(np.float64), y=Y),
            {},
            r"'x' is float64\[4, 3, 8, 8\], and the model takes float32",
        ),
        (tensors(x=X[:, :2], y=Y), {}, r"expected shape \[batch, 3, height, width\], got \[4, 2, 8, 8\]"),
        (tensors(x=X, y=Y[:3]), {}, "'x' has 4, 'y' has 3"),
        (tensors(x=X, y=Y[:, :5]), {}, "their sizes differ"),
        (tensors(x=X, y=Y.astype(np.float32)), {}, "class ids must be integers"),
        (GOOD, {"loss": "mse"}, "the label must be float32 too"),
        (GOOD, {"batchsize": 2}, "batchsize is not a known field. Did you mean 'batch_size'"),
        (GOOD, {"learning_rate": 1}, "Did you mean 'optimizer.lr'"),
        (GOOD, {"optimizer": {"momentun": 1}}, "optimizer.momentun is not.*Did you mean 'momentum'"),
        (GOOD, {"optimizer": {"name": "adam", "momentum": 0.9}}, "adam has no such setting"),
        (GOOD, {"optimizer": {"lr": True}}, "optimizer.lr: should not be true or false"),
        (GOOD, {"optimizer": {"lr": "nan"}}, "optimizer.lr: should be"),
        (GOOD, {"loss": "hinge"}, "should be 'cross_entropy', "),
        (GOOD, {"loss": {"name": "ce", "class_weights": [1]}}, "expected 3 numbers"),
        (GOOD, {"freeze": ["cnov.*"]}, "matches no parameter. Did you mean 'conv'"),
        (GOOD, {"freeze": "conv"}, "nothing is left to learn"),
        (GOOD, {"epochs": 1, "steps": 1}, "either `steps` or `epochs`"),
        (GOOD, {"keep": "best"}, "needs `validation`"),
        (
            GOOD,
            {"validation": 0.5, "metric": "psnr"},
            "measures loss, accuracy, mean_iou, dice, and not psnr",
        ),
        (GOOD, {"augment": {"crop": 9}}, "does not fit within"),
        (tensors(x=X, y=Y[:, :5, :2]), {"augment": {"flip": True}, "loss": "l1"}, "no multiple of"),
        (GOOD[:-9], {}, "not a whole safetensors file"),
        (npz(x=X, y=Y)[:-30], {}, "not a whole zip file"),
        (b"\x1f\x8b", {}, "the dataset is gzip; expected"),
        ({**PAIR, "images/b.png": PHOTO}, {}, r"images/b\.png has no file of the same name in 'masks'"),
        ({**PAIR, "images/a.jpg": PHOTO}, {}, "have the same name"),
        ({"a/a.png": MASK, "b/a.png": MASK}, {}, 'Write `input: "a"` with `label: "b"`, or'),
        ({"a.png": PHOTO}, {}, "no files of the dataset pair up"),
        ({**PAIR, "masks/a.png": saved(Image.fromarray(IDS + 1))}, {}, r"masks/a\.png: it holds the value 3"),
        ({**PAIR, "masks/a.png": saved(with_palette().convert("RGB"))}, {}, r"a\.png: it holds the colour #"),
        (PAIR, {"classes": {"red": 0}}, "expected a value such as 255 or a colour"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_refused_at_submission(tmp_path, data, fields, message):
    with pytest.raises(tapwise.InputError, match=message):
        Job(tmp_path, model(), data, **fields)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tensors(x=X, y=Y * np.uint8([1, 1, 7, 1])[:, None, None]), "row 2 of column 'y' holds the label 7"),
        ({**PAIR, "images/a.png": PHOTO[:60]}, r"images/a\.png: it is damaged or cut short"),
        ({**PAIR, "masks/a.png": MASK[:60]}, r"masks/a\.png: it is damaged or cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_fails_later_names_its_file_or_row(tmp_path, read, data, message):
    Job(tmp_path, model(), data)
    with pytest.raises(tapwise.InputError, match=message):
        read(model(), data)


def test_memory_does_not_grow_with_the_dataset(tmp_path):
    def peak(rows):
        data = npz(
            np.savez_compressed,
            x=np.zeros((rows, 3, 128, 128), np.float32),
            y=np.zeros((rows, 128, 128), np.uint8),
        )
        job = Job(tmp_path, model(), data, epochs=1, batch_size=2, shuffle=True)
        tracemalloc.start()
        try:
            assert sum(len(batch["x"]) for batch in batches_of(job)) == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(400) < 1.5 * peak(40)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("images/train/a masks/train/a images/val/b images/test/c viz/p", "a a p | b | c"),
        ("set/train/images/a set/train/masks/a set/val/images/b set/previews/p", "a a p | b |"),
        ("images/a masks/a val/images/b val/masks/b", "a a | b b |"),
        ("cat/a dog/b test/c Val/cat/d", "a b | d | c"),
        ("bus/a train/b", "a b | |"),
        ("images/val/a masks/val/a", "a a | |"),
    ],
)
def test_validation_and_test_folders_never_train(names, expected):
    found = splits.by_folders(names.split(), may_be_classes=True)
    listed = (
        " ".join(file.name[-1] for file in found.get(kind, ())) for kind in ("train", "validation", "test")
    )
    assert " | ".join(listed).split() == expected.split()


@pytest.mark.parametrize(
    ("x", "y", "label", "loss", "axis"),
    [
        ((2, 3, 8, 8), (2, 8, 8, 8), (2, 8, 8), "cross_entropy", 1),
        ((2, 8, 8, 3), (2, 8, 8, 5), (2, 8, 8), "cross_entropy", -1),
        ((2, 7), (2, 7, 5), (2, 7), "cross_entropy", -1),
        ((2, 8, 8, 3), (2, 8, 8, 5), (2, 8, 8, 5), "mse", 1),
        ((2, 64, 64, 3), (2, 16, 16, 3), (2, 64, 64), "cross_entropy", None),
        ((2, 7), (2, 7, 7), (2, 7), "cross_entropy", None),
        ((2, 8, 8, 3), (2, 8, 8, 5), (2, 8, 8, 5), "dice", None),
    ],
)
def test_the_class_axis_is_asked_for_where_the_shapes_do_not_tell(x, y, label, loss, axis):
    x, y, label = (np.empty(shape) for shape in (x, y, label))

    def found(**settings):
        return terms.term(Loss(loss, label="y", **settings), None, y, {"x": x, "label:y": label}).class_axis

    if axis is None:
        with pytest.raises(tapwise.InputError, match="class_axis is missing"):
            found()
    assert (found() if axis else found(class_axis=-1)) == (axis or -1)


def test_channels_last_tensors_are_not_flipped_on_a_guess(tmp_path, export):
    x = noise(2, 8, 8, 3)
    with pytest.raises(tapwise.InputError, match="looks channels-last"):
        Job(
            tmp_path,
            export(torch.nn.Linear(3, 3), x, formats=[]),
            tensors(input=x, y=x),
            loss="mse",
            augment={"flip": True},
        )

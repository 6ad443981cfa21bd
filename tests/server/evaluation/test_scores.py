"""Every score, from files and from tensors, against MONAI, scikit-learn and PyTorch."""

from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from monai import metrics as monai
from PIL import Image
from sklearn import metrics as sklearn

from tapwise import InputError
from tapwise_export.format.validation import validate
from tapwise_export.hardware.devices import CPU
from tapwise_lowering.ir.dtypes import DTYPES
from tapwise_lowering.ir.graph import Graph, TensorSpec
from tapwise_server.datasets import contents
from tapwise_server.evaluation import planning
from tapwise_server.evaluation.options import Options
from tests.support.pictures import AFFINE, photo
from tests.support.processing import Around

RANDOM = np.random.default_rng
SIZES = [(45, 70), (33, 20), (64, 64), (21, 39)]
COLORS = ["red", "green", "blue"]


def evaluated(model, path, **options):
    """`model` has a `run`, and a `spec` or a `graph`."""
    graph, sizes = (model.spec.graph, model.spec.sample_sizes) if model.spec else (model.graph, {})
    manifest, runner = (
        SimpleNamespace(formats={}, classes=None),
        SimpleNamespace(run=model.run, engine=SimpleNamespace(device=CPU)),
    )
    evaluation = planning.plan(
        validate(Options, options), manifest, graph, model.spec, sizes, contents.of(path), 10**7
    )
    return evaluation.run(runner, path, path.parent, lambda *_: None)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, content)
    else:
        (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(path)


def photos(folder, label_of, labels="masks", suffix="png"):
    """Gives each photo's bytes, and its label."""
    made = []
    for number, size in enumerate(SIZES):
        write(path := folder / f"images/{number}.png", image := photo(*size, number))
        write(folder / f"{labels}/{number}.{suffix}", label := label_of(np.asarray(image), number))
        made.append((path.read_bytes(), label))
    return made


def noisy_ids(pixels, seed):
    ids = (pixels + RANDOM(seed).normal(0, 20 + 40 * (seed == 1), pixels.shape)).argmax(-1).astype(np.uint8)
    ids[:3] = 255
    return ids


def brightest(fit="resize", planes=3, **output):
    output = {"kind": "classes", "classes": COLORS} | output
    model = lambda x: np.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)], constant_values=-1)[:, :planes] - 0.5  # noqa: E731
    return Around(
        model, {"x": (1, 3, 16, 16)}, {"y": (1, planes, "h", "w")}, input={"fit": fit}, output=output
    )


def column(metrics, key):
    return [entry[key] for entry in metrics["classes"]]


def one_hot(ids, count):
    return F.one_hot(torch.as_tensor(ids.astype(np.int64)), count).movedim(-1, 0)[None]


@pytest.mark.parametrize("fit", ["resize", "letterbox", "tile", "crop"])
def test_segmentation_scores_the_served_mask_at_the_labels_size(tmp_path, fit):
    model = brightest(fit, 4, classes=[*COLORS, "absent"])
    pairs = [(model(data).array[3:], ids[3:]) for data, ids in photos(tmp_path / "data", noisy_ids)]
    result = evaluated(model, tmp_path / "data", ignore_index=255, worst=2)
    said, true = (np.concatenate([each.ravel() for each in side]) for side in zip(*pairs, strict=True))
    metrics, each = result["metrics"], {"labels": range(3), "average": None}
    iou, dice = sklearn.jaccard_score(true, said, **each), sklearn.f1_score(true, said, **each)
    assert (result["split"], result["samples"], column(metrics, "name")[:3]) == ("all", 4, COLORS)
    assert column(metrics, "iou") == pytest.approx([*iou, None])
    assert column(metrics, "dice") == pytest.approx([*dice, None])
    assert column(metrics, "pixels") == np.bincount(true, minlength=4).tolist()
    assert metrics["confusion"] == sklearn.confusion_matrix(true, said, labels=range(4)).tolist()
    assert [metrics[key] for key in ("mean_iou", "mean_dice", "accuracy")] == pytest.approx(
        [iou.mean(), dice.mean(), sklearn.accuracy_score(true, said)]
    )
    assert metrics.get("coverage") == (pytest.approx(np.mean(said < 4)) if fit == "crop" else None)
    by_case = monai.DiceMetric(include_background=False)
    for mask, ids in pairs:
        by_case(one_hot(mask, 256)[:, :4], one_hot(ids, 4))
    assert metrics["case_dice"] == pytest.approx(by_case.aggregate().item())
    own = [sklearn.jaccard_score(ids.ravel(), mask.ravel(), **each).mean() for mask, ids in pairs]
    assert [(entry["input"], entry["score"]) for entry in result["worst"]] == [
        (f"images/{number}.png", pytest.approx(own[number])) for number in np.argsort(own)[:2]
    ]


def test_a_model_that_gives_ids_scores_as_one_that_gives_logits(tmp_path):
    photos(tmp_path / "data", noisy_ids)
    processing = {"input": {"fit": "none"}, "output": {"kind": "classes", "classes": COLORS}}
    ids = Around(lambda x: x.argmax(1), {"x": (1, 3, 16, 16)}, {"y": ("int64", 1, "h", "w")}, **processing)
    first, second = (
        evaluated(each, tmp_path / "data", ignore_index=255) for each in (ids, brightest("none"))
    )
    assert first == second


def test_one_mask_is_scored_on_its_foreground(tmp_path):
    model = brightest(planes=1, kind="mask", classes=["rest", "lesion"])
    pairs = photos(tmp_path / "data", lambda pixels, _: (pixels[..., 0] > 100).astype(np.uint8) * 255)
    metrics = evaluated(model, tmp_path / "data", classes={"0": 0, "255": 1})["metrics"]
    said = np.concatenate([model(data).array.ravel() for data, _ in pairs])
    true = np.concatenate([mask.ravel() // 255 for _, mask in pairs])
    iou, dice = pytest.approx(sklearn.jaccard_score(true, said)), pytest.approx(sklearn.f1_score(true, said))
    assert metrics["classes"] == [{"name": "lesion", "iou": iou, "dice": dice, "pixels": true.sum()}]
    assert (metrics["mean_iou"], metrics["confusion"]) == (iou, sklearn.confusion_matrix(true, said).tolist())


def test_a_volume_is_scored_in_its_own_orientation_and_spacing(tmp_path):
    def model(x):
        return np.concatenate([-x, x], 1)

    processing = {
        "input": {"fit": "none", "orientation": "RAS", "spacing": 1.0},
        "output": {"kind": "classes"},
    }
    around = Around(model, {"x": (1, 1, 8, 8, 8)}, {"y": (1, 2, "d", "h", "w")}, **processing)
    values = RANDOM(0).normal(size=(12, 10, 6)).astype(np.float32)
    for folder, voxels in (("imagesTr", values), ("labelsTr", (values > 0).astype(np.uint8))):
        (tmp_path / "data" / folder).mkdir(parents=True)
        nibabel.save(nibabel.Nifti1Image(voxels, AFFINE), tmp_path / "data" / folder / "a.nii.gz")
    said = around((tmp_path / "data/imagesTr/a.nii.gz").read_bytes()).array
    expected = monai.compute_iou(one_hot(said, 2), one_hot(values > 0, 2))[0]
    assert expected.min() > 0.5
    assert column(evaluated(around, tmp_path / "data")["metrics"], "iou") == pytest.approx(expected.tolist())


def test_a_classifier_and_its_splits(tmp_path):
    names, weights = list("gfedcba"), RANDOM(0).normal(size=(48, 7)).astype(np.float32)
    processing = {"input": {"fit": "resize"}, "output": {"kind": "classes", "classes": names}}
    model = Around(
        lambda x: (x.reshape(1, -1) - 0.5) @ weights, {"x": (1, 3, 4, 4)}, {"y": (1, 7)}, **processing
    )
    true, logits = np.arange(21) % 7, []
    for number, index in enumerate(true):
        write(path := tmp_path / f"data/val/{names[index]}/{number}.png", photo(8, 8, number))
        write(tmp_path / f"data/train/{names[index]}/{number % 14}.png", photo(8, 8, 99))
        logits.append(model(path.read_bytes()).array)
    result, said = evaluated(model, tmp_path / "data", top_k=3), np.argmax(logits, 1)
    metrics, shares = result["metrics"], torch.tensor(np.array(logits)).softmax(1).numpy()[range(21), true]
    assert [metrics[key] for key in ("accuracy", "top3_accuracy", "mean_f1")] == pytest.approx(
        [
            sklearn.accuracy_score(true, said),
            sklearn.top_k_accuracy_score(true, logits, k=3),
            sklearn.f1_score(true, said, average="macro"),
        ]
    )
    assert metrics["confusion"] == sklearn.confusion_matrix(true, said).tolist()
    assert column(metrics, "recall") == pytest.approx(sklearn.recall_score(true, said, average=None))
    assert result["worst"][0] == {
        "input": f"val/{names[true[(at := shares.argmin())]]}/{at}.png",
        "metric": "probability",
        "score": pytest.approx(shares[at], rel=1e-4),
        "label": names[true[at]],
        "predicted": names[said[at]],
    }
    chosen = [
        evaluated(model, tmp_path / "data", **o)
        for o in ({}, {"split": "Training"}, {"split": "all"}, {"holdout": 0.5})
    ]
    assert [(each["split"], each["samples"]) for each in chosen] == [
        ("validation", 21),
        ("train", 14),
        ("all", 35),
        ("holdout 0.5, seed 0", 7),
    ]
    with pytest.raises(InputError, match="no labels for test; it has "):
        evaluated(model, tmp_path / "data", split="test")


def by_monai(said, true, data_range=1.0):
    said, true = (torch.as_tensor(each).float() for each in (said, true))
    ssim = monai.SSIMMetric(true.ndim - 2, data_range)(said, true)
    return [monai.PSNRMetric(data_range)(said, true).mean().item(), ssim.mean().item()]


@pytest.mark.parametrize("fit", ["none", "crop"])
def test_super_resolution(tmp_path, fit):
    def twice(x):
        return x.repeat(2, 2).repeat(2, 3)

    processing = {"input": {"fit": fit, "color": "bgr"}, "output": {"kind": "image"}}
    model = Around(
        twice, {"x": (1, 3, 32, 32)}, {"y": (1, 3, ("mul", 2, "h"), ("mul", 2, "w"))}, **processing
    )
    expected = []
    for number, size in enumerate([(64, 80), (96, 64)]):
        write(tmp_path / f"data/hr/{number}.png", large := photo(*size, number))
        write(path := tmp_path / f"data/lr/{number}.png", large.reduce(2))
        said, true = (
            torch.tensor(np.array(each)).movedim(-1, 0) for each in (model(path.read_bytes()).array, large)
        )
        top, left = (np.subtract(true.shape, said.shape) // 2)[1:]
        expected.append(
            by_monai(said[None], true[None, :, top : top + said.shape[1], left : left + said.shape[2]], 255)
        )
    metrics = evaluated(model, tmp_path / "data")["metrics"]
    assert metrics["psnr"] > 25
    assert [metrics["psnr"], metrics["ssim"]] == pytest.approx(np.mean(expected, 0), rel=1e-4)


def test_depth_and_its_alignments(tmp_path):
    def depths(pixels, seed):
        depth = (1 + pixels[..., 0] / 255) * RANDOM(seed).uniform(0.7, 1.4, pixels.shape[:2])
        return np.where(pixels[..., 1] < 60, 0, depth).astype(np.float32)

    def of(function):
        processing = {"input": {"fit": "none"}, "output": {"kind": "depth"}}
        return Around(
            lambda x: function(1 + x[:, 0]), {"x": (1, 3, 16, 16)}, {"y": (1, "h", "w")}, **processing
        )

    model, expected = of(lambda depth: depth), []
    for data, depth in photos(tmp_path / "data", depths, "depth", "npy"):
        said, true = model(data).array[depth > 0], depth[depth > 0]
        errors = (
            sklearn.mean_absolute_percentage_error(true, said),
            sklearn.root_mean_squared_error(true, said),
        )
        expected.append([*errors, np.mean(np.maximum(said / true, true / said) < 1.25)])
    result = evaluated(model, tmp_path / "data")
    assert list(result["metrics"]) == ["abs_rel", "rmse", "delta1"]
    assert list(result["metrics"].values()) == pytest.approx(np.mean(expected, 0), rel=1e-5)
    assert result["worst"][0]["input"] == f"images/{np.argmax(expected, 0)[0]}.png"
    photos(tmp_path / "exact", lambda pixels, _: 1 + pixels[..., 0] / np.float32(255), "depth", "npy")
    for align, relative in (("median", lambda depth: 7 * depth), ("disparity", lambda depth: 3 / depth - 1)):
        assert evaluated(of(relative), tmp_path / "exact", align=align)["metrics"]["abs_rel"] < 1e-5


def tensors(folder, y, label, /, **options):
    """With a model that gives its input, `y`, and takes only batches of 4."""
    x = TensorSpec("x", DTYPES[y.dtype.name], (4, *y.shape[1:]))
    graph = Graph((x,), (TensorSpec("y", x.dtype, x.shape),), (), (), {}, (), ())
    np.savez(folder / "data.npz", x=y, label=label)
    model = SimpleNamespace(spec=None, graph=graph, run=lambda inputs: {"y": inputs["x"]})
    return evaluated(model, folder / "data.npz", **options)


def normal(*shape, seed=0):
    return RANDOM(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("classes", [5, 300])
def test_logits_are_resized_to_their_label_tensors(tmp_path, classes):
    y, label = normal(6, classes, 8, 7), RANDOM(0).integers(0, classes, (6, 20, 15))
    label[5], label[:, 0] = -100, -100
    said = F.interpolate(torch.tensor(y), (20, 15), mode="bilinear").argmax(1).numpy()[label >= 0]
    result = tensors(tmp_path, y, label)
    assert (result["samples"], "confusion" in result["metrics"]) == (5, classes == 5)
    assert result["metrics"]["mean_iou"] == pytest.approx(
        sklearn.jaccard_score(label[label >= 0], said, average="macro")
    )


def test_the_task_of_tensors_follows_from_their_labels(tmp_path):
    def metrics(y, label, **options):
        return tensors(tmp_path, y, label, **options)["metrics"]

    y, ids = normal(9, 7), np.arange(9) % 7
    assert metrics(y, ids)["top5_accuracy"] == sklearn.top_k_accuracy_score(ids, y, k=5)
    assert metrics(y, np.eye(7, dtype=np.float32)[ids], task="classes") == metrics(y, ids[:, None])
    assert metrics(y[:, :1], ids % 2)["accuracy"] == sklearn.accuracy_score(ids % 2, y[:, 0] > 0)
    tags = normal(9, 7, seed=1) > 0
    assert column(metrics(y, tags), "dice") == pytest.approx(sklearn.f1_score(tags, y > 0, average=None))
    assert metrics(y[:, :1], y[:, 1]) == pytest.approx(
        {
            "rmse": sklearn.root_mean_squared_error(y[:, 1], y[:, 0]),
            "mae": sklearn.mean_absolute_error(y[:, 1], y[:, 0]),
        }
    )
    tokens, words = normal(5, 6, 3), RANDOM(0).integers(0, 3, (5, 6))
    assert metrics(tokens, words)["accuracy"] == np.mean(tokens.argmax(-1) == words)
    logits, mask = normal(5, 1, 6, 6), normal(5, 6, 6, seed=1) > 0
    assert metrics(logits, mask)["mean_iou"] == pytest.approx(
        sklearn.jaccard_score(mask.ravel(), logits.ravel() > 0)
    )
    scans = 1000 + 50 * normal(5, 1, 12, 13, 14)
    blurred = scans + 20 * normal(*scans.shape, seed=1)
    found = metrics(blurred, scans, data_range=2000)
    assert [found["psnr"], found["ssim"]] == pytest.approx(by_monai(blurred, scans, 2000), rel=1e-3)


@pytest.mark.parametrize(
    ("y", "label", "options", "cause"),
    [
        (
            normal(4, 3, 5, 5),
            np.full((4, 5, 5), 3),
            {},
            "row 0 of column 'label' holds the label 3; expected 0 to 2",
        ),
        (normal(4, 3, 5, 5), np.full((4, 5, 5), -100), {}, "nothing is left to score"),
        (normal(4, 3, 5, 5), np.zeros((4, 7), int), {}, r"float32\[3, 5, 5\] cannot be compared"),
        (normal(4, 3, 3), np.zeros((4, 3), int), {}, "class_axis is missing"),
        (normal(4, 3) * np.nan, np.zeros(4, int), {}, "row 0: the model's output holds NaN"),
        (normal(4, 3), normal(4, 3) * np.inf, {}, "row 0: its label holds NaN or infinite"),
        (normal(4, 3), np.full(4, 0.5), {"task": "classes"}, "not whole numbers"),
        (normal(4, 3), np.zeros(4, int), {"align": "median"}, "align: this is only for a depth model"),
        (normal(4, 3), np.zeros(4, int), {"split": "test"}, "has no splits"),
        (normal(4, 3), np.zeros(4, int), {"label": "lable"}, "lable"),
    ],
)
def test_tensors_that_cannot_be_scored(tmp_path, y, label, options, cause):
    with pytest.raises(InputError, match=cause):
        tensors(tmp_path, y, label, **options)


def test_a_bad_file_ends_it_and_is_named(tmp_path):
    photos(tmp_path / "data", noisy_ids)
    write(tmp_path / "data/masks/2.png", np.zeros((8, 8), np.uint8))
    with pytest.raises(InputError, match=r"masks/2\.png: its size is 8×8"):
        evaluated(brightest(), tmp_path / "data", ignore_index=255)


def test_masks_whose_palettes_differ_are_not_scored(tmp_path):
    def paletted(pixels, number):
        image = Image.fromarray(np.uint8(pixels.argmax(-1))).convert("P")
        image.putpalette(np.roll(np.eye(3, dtype=np.uint8) * 255, number == 2, 0).tobytes())
        return image

    photos(tmp_path / "data", paletted)
    with pytest.raises(InputError, match="have different palettes"):
        evaluated(brightest(), tmp_path / "data")
    assert evaluated(brightest(), tmp_path / "data", classes={"0": 0, "1": 1, "2": 2})["samples"] == 4

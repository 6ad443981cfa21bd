"""Boxes, overlays, several inputs and video."""

import json
import sys
import tracemalloc
import types
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor, DetrImageProcessorPil

import tapwise
from tapwise_export.media import drawing
from tapwise_export.sources.huggingface import image_processor, pretrained
from tests.support.pictures import opened, photo, saved
from tests.support.processing import Around, unchanged


def detector(outputs, options=(), **output):
    shapes = {name: (array.dtype.name, *array.shape) for name, array in outputs.items()}
    return Around(
        lambda x: outputs,
        {"x": (1, 3, 64, 64)},
        shapes,
        input=dict(options),
        output={"kind": "boxes", **output},
    )


def test_detrs_own_processing(tmp_path):
    (processor := DetrImageProcessorPil(size={"shortest_edge": 80, "longest_edge": 133})).save_pretrained(
        tmp_path
    )
    config = types.SimpleNamespace(id2label=dict(enumerate("abcdefg")))
    model = type("DetrForObjectDetection", (), {"main_input_name": "pixel_values", "config": config})()
    processing, random = (
        image_processor.processing_for(f"hf:{tmp_path}", model, None),
        np.random.default_rng(1),
    )
    outputs = {"logits": random.normal(0, 3, (1, 20, 8)), "pred_boxes": random.uniform(0, 1, (1, 20, 4))}
    rig = detector(
        {name: y.astype(np.float32) for name, y in outputs.items()},
        processing["input"],
        **processing["output"],
    )
    for image in (photo(120, 160), photo(333, 100), photo(80, 99)):
        ours = rig(saved(image)).boxes
        assert np.abs(rig.calls[-1]["x"] - processor(image, return_tensors="np")["pixel_values"]).max() < 1e-5
        given = types.SimpleNamespace(**{name: torch.tensor(y) for name, y in outputs.items()})
        (theirs,) = processor.post_process_object_detection(given, 0.5, [image.size[::-1]])
        order = theirs["scores"].argsort(descending=True)
        assert [(box["index"], box["label"]) for box in ours] == [
            (i, "abcdefg"[i]) for i in theirs["labels"][order]
        ]
        assert np.abs(np.array([box["box"] for box in ours]) - theirs["boxes"][order].numpy()).max() < 1e-3
        assert [box["score"] for box in ours] == pytest.approx(theirs["scores"][order].tolist(), abs=1e-6)


@pytest.mark.conformance
def test_detr_finds_the_boxes_that_transformers_does(tmp_path):
    name, image = "facebook/detr-resnet-50", photo(480, 640)
    bundle = tapwise.export(
        f"hf:{name}", (), tmp_path / "detr", formats=[], processing={"output": {"threshold": 0}}
    )
    processor = AutoImageProcessor.from_pretrained(name, backend="pil")
    with torch.no_grad():
        outputs = pretrained.load_model(f"hf:{name}")(**processor(image, return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(outputs, 0, [image.size[::-1]])
    ours, order = bundle.predict(saved(image)).array, theirs["scores"].argsort(descending=True)
    assert ours[:, 4] == pytest.approx(theirs["scores"][order].numpy(), abs=1e-4)
    assert ours[0, 5] == theirs["labels"][order[0]]
    assert np.abs(ours[:, None, :4] - theirs["boxes"].numpy()).max(-1).min(-1).max() < 0.1


def test_suppression_as_opencvs_in_every_layout():
    random = np.random.default_rng(0)
    low, sides = random.uniform(16, 32, (2, 200, 2)).astype(np.float32) * [[[1]], [[0.5]]]
    ids, best = random.integers(0, 3, 200), random.uniform(0, 1, 200)
    scores = np.eye(3)[ids] * best[:, None]
    kept = cv2.dnn.NMSBoxesBatched(np.hstack([low, sides]).tolist(), best.tolist(), ids.tolist(), 0.3, 0.4)
    corners, centred = np.hstack([low, low + sides]), np.hstack([low + sides / 2, sides])
    expected = (corners[kept] - [0, 16, 0, 16]) * 4  # a photo of 128×256 has bars of 16 above and below
    assert 10 < len(kept) < 100
    for outputs, output in (
        ({"s": scores, "b": corners}, {"logits": False}),
        (
            {"b": centred / 64, "s": np.log((scores + 1e-9) / (1 - scores))},
            {"box_format": "cxcywh", "box_units": "relative"},
        ),
        ({"b": corners, "s": best, "labels": ids}, {}),
        ({"y": np.hstack([centred, scores]).T}, {}),
        ({"y": np.hstack([centred, best[:, None], np.eye(3)[ids]])}, {"objectness": True}),
    ):
        outputs = {
            name: y[None].astype(np.float32 if y.dtype.kind == "f" else int) for name, y in outputs.items()
        }
        found = detector(outputs, {"fit": "letterbox"}, nms=0.4, threshold=0.3, **output)(
            saved(photo(128, 256))
        )
        assert [box["index"] for box in found.boxes] == ids[kept].tolist()
        assert (
            np.abs(np.array([box["box"] for box in json.loads(found.encode())["boxes"]]) - expected).max()
            < 1e-3
        )
    outputs = {"s": np.float32(scores[None] * 9), "b": np.float32(corners[None])}
    for output, cause in (
        ({}, "does not look like box_units: relative"),
        ({"logits": False}, "set processing.output.activation"),
    ):
        with pytest.raises(tapwise.InputError, match=cause):
            detector(outputs, **output)(saved(photo()))


def test_overlays():
    pixels = np.full((200, 300, 3), (90, 10, 10), np.uint8)
    pixels[:, 150:] = 10, 90, 10
    mask = unchanged((1, 3, 200, 300), "classes")(saved(Image.fromarray(pixels)))
    drawn = np.array(opened(mask.encode("png", "overlay")))
    assert np.array_equal(drawn[:100, :150], pixels[:100, :150])
    assert np.abs(drawn[100:, 150:] - (pixels[100:, 150:] / 2 + drawing.PALETTE[1] / 2)).max() <= 1
    assert (drawn[-20:, :20] == drawing.PALETTE[1]).all(-1).any()  # the legend's swatch
    outputs = {"b": np.float32([[[16, 32, 48, 56]]]), "s": np.float32([[0.9]])}
    boxed = detector(outputs)(pixels).draw()
    assert (boxed[140, 75] == drawing.PALETTE[1]).all()
    assert np.array_equal(boxed[120:170, 80:220], pixels[120:170, 80:220])
    ramp = np.linspace(0, 1, 300, dtype=np.float32)[None].repeat(200, 0)
    colours = Image.fromarray(unchanged((1, 1, 200, 300), "depth")(ramp).draw("colormap"))
    assert (np.diff(np.array(colours.convert("L"), int)[0, ::10]) > 0).all()
    with pytest.raises(tapwise.InputError, match="of the kind image, has no overlay"):
        unchanged((1, 3, 8, 8), "image")(pixels).draw()


@pytest.mark.parametrize("fit", ["none", "tile"])
def test_several_inputs(tmp_path, fit):
    rig = Around(
        lambda image, mask: image * mask,
        {"image": (1, 3, 16, 16), "mask": (1, 1, 16, 16)},
        {"y": (1, 3, "h", "w")},
        input={"fit": fit},
        inputs={"mask": {"range": [1, 2]}},
    )
    image, mask = photo(), photo(seed=1).convert("L")
    expected = np.array(image).transpose(2, 0, 1) / 255 * (np.array(mask) / 255 + 1)
    for name, each in {"image/a.png": image, "mask/a.bmp": mask, "image/b.png": image}.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        each.save(tmp_path / "in" / name)
    assert np.abs(rig({"mask": saved(mask), "image": saved(image)}).array - expected).max() < 1e-6
    for number, source in enumerate(
        (tmp_path / "in", {name: tmp_path / "in" / name for name in ("mask", "image")})
    ):
        summary = rig.files(source, tmp_path / str(number))
        assert np.abs(np.load(tmp_path / str(number) / "a.npy") - expected).max() < 1e-6
        assert summary.failed == {
            tmp_path / "in/image/b.png": "it has no file of the same name for the input 'mask'"
        }
    with pytest.raises(
        tapwise.InputError, match="input 'mask': its size is 20×20, and that of 'image' is 45×70"
    ):
        rig({"image": saved(image), "mask": saved(photo(20, 20))})
    with pytest.raises(tapwise.InputError, match="give a file for each, by name"):
        rig(saved(image))


def film(path, count, sides=(48, 64), rotation=0):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", Fraction(30000, 1001), {"preset": "ultrafast"})
        stream.height, stream.width = sides
        stream.set_display_rotation(rotation)
        for number in range(count):
            container.mux(stream.encode(av.VideoFrame.from_image(photo(*sides, number))))
        container.mux(stream.encode())
    return path


def by_opencv(path):
    capture, frames = cv2.VideoCapture(str(path)), []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    return np.array(frames, int), capture.get(cv2.CAP_PROP_FPS)


@pytest.mark.parametrize("rotation", [0, -90])
def test_a_video(tmp_path, rotation):
    source, rig = (
        film(tmp_path / "clip.mp4", 5, rotation=rotation),
        unchanged((1, 3, 8, 8), "image", fit="none"),
    )
    expected, rate = by_opencv(source)
    rig.files(source, tmp_path / "frames")
    frames = [np.array(Image.open(tmp_path / "frames" / f"{number:06}.png")) for number in range(5)]
    assert np.abs(frames - expected).mean() < 1
    for suffix, tolerance in ((".mkv", 1), (".mp4", 8), (".webm", 8), (".avi", 8)):
        assert not rig.files(source, tmp_path / f"out{suffix}").failed
        ours, own_rate = by_opencv(tmp_path / f"out{suffix}")
        assert (np.abs(ours - expected).mean() < tolerance, own_rate) == (True, pytest.approx(rate, 0.01)), (
            suffix
        )


def test_a_long_video_takes_no_more_memory_and_a_bad_one_leaves_nothing(tmp_path, monkeypatch):
    rig, source = unchanged((1, 3, 8, 8), "classes"), film(tmp_path / "long.mov", 60, (240, 320))
    rig.files(film(tmp_path / "first.mov", 1), tmp_path / "warm.mp4")
    tracemalloc.start()
    try:
        assert rig.files(source, tmp_path / "masks.mp4").written
        assert tracemalloc.get_traced_memory()[1] < 20 * 240 * 320 * 3
    finally:
        tracemalloc.stop()
    (cut := tmp_path / "cut.mp4").write_bytes(source.read_bytes()[:9000])
    assert "damaged or cut short" in rig.files(cut, tmp_path / "none.mp4").failed[cut]
    monkeypatch.setitem(sys.modules, "av", None)
    assert "its `video` extra" in rig.files(source, tmp_path / "none.mp4").failed[source]
    assert not list(tmp_path.glob("*none*"))

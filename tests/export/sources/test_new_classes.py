"""`classes`: a checkpoint in a model with another head."""

import pytest
import torch
import transformers
from torch import nn

import tapwise
from tapwise_export.format import class_names
from tapwise_export.sources.huggingface.pretrained import load_model
from tapwise_export.sources.pytorch import checkpoints

NAMES = ["road", "car", "person"]
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def net(classes, width=6, head="fc", body=1):
    layers = nn.Sequential(nn.Linear(4, width), *(nn.Linear(width, width) for _ in range(body)))
    return nn.ModuleDict({"body": layers} | ({head: nn.Linear(width, classes)} if head else {}))


@pytest.mark.parametrize("saved", [{}, {"head": None}, {"head": "classifier"}])
def test_only_the_head_is_made_afresh(saved, tmp_path, caplog):
    old, model = net(10, **saved), net(3)
    torch.save(old.state_dict(), tmp_path / "old.pt")
    result = checkpoints.with_weights(model, tmp_path / "old.pt", classes=3)
    torch.testing.assert_close(result.body.state_dict(), old.body.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(result.fc.state_dict(), model.fc.state_dict(), rtol=0, atol=0)
    assert "made afresh: fc.weight, fc.bias\n" in caplog.text


@pytest.mark.parametrize(
    ("saved", "classes", "message"),
    [
        ({"width": 12}, 3, r"body.0.weight is \[12, 4\], not \[6, 4\]"),
        ({"body": 0}, 3, "2 missing: body.1.weight"),
        ({"body": 2}, 3, "2 not in the model: body.2.weight"),
        ({}, None, "--classes NAME,NAME"),
    ],
)
def test_any_other_difference_is_still_refused(saved, classes, message, tmp_path):
    torch.save(net(10, **saved).state_dict(), tmp_path / "old.pt")
    with pytest.raises(tapwise.ExportError, match=message):
        checkpoints.with_weights(net(3), tmp_path / "old.pt", classes=classes)


def test_a_width_in_the_ratio_of_the_classes_is_no_head(tmp_path):
    torch.save(net(6, width=12).state_dict(), tmp_path / "old.pt")
    with pytest.raises(tapwise.ExportError, match=r"body.1.weight is \[12, 12\], not \[6, 6\]"):
        checkpoints.with_weights(net(3), tmp_path / "old.pt", classes=3)


def test_a_factory_is_told_the_count_and_the_bundle_has_the_names(tmp_path):
    (tmp_path / "model.py").write_text(
        "from torch import nn\n"
        "def build(num_classes=5): return nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, num_classes, 1))\n"
        "def fixed(): return build()\n"
    )
    old = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 5, 1)).state_dict()
    torch.save(old, tmp_path / "old.pt")
    options = {"weights": tmp_path / "old.pt", "classes": NAMES, "quick": True, "formats": []}
    options["processing"] = {"output": {"kind": "classes", "classes": list("abcde")}}
    x = torch.randn(1, 3, 4, 4)
    bundle = tapwise.export(f"{tmp_path}/model.py:build", x, tmp_path / "new", **options)
    assert list(bundle.processing_spec.output.classes) == bundle.manifest.classes == NAMES
    assert (bundle.weights["0.weight"] == old["0.weight"].numpy()).all()
    with pytest.raises(tapwise.InputError, match=r"names 3 classes.*float32\[1, 5, 4, 4\].*num_classes"):
        tapwise.export(f"{tmp_path}/model.py:fixed", x, tmp_path / "other", **options)
    with pytest.raises(tapwise.InputError, match="`head: "):
        tapwise.export("model.onnx", None, tmp_path / "other", classes=NAMES)


@pytest.mark.parametrize("kind", ["Dinov2Model", "Dinov2ForImageClassification"])
def test_a_hugging_face_checkpoint(kind, tmp_path, caplog):
    old = getattr(transformers, kind)(transformers.Dinov2Config(image_size=14, num_labels=7, **SMALL))
    old.save_pretrained(tmp_path)
    state = torch.get_rng_state()
    model, again = (load_model(f"hf:{tmp_path}", NAMES) for _ in range(2))
    assert torch.equal(state, torch.get_rng_state())
    assert (list(model.config.id2label.values()), model.classifier.out_features) == (NAMES, 3)
    torch.testing.assert_close(model.dinov2.state_dict(), old.base_model.state_dict(), rtol=0, atol=0)
    assert torch.equal(model.classifier.weight, again.classifier.weight)
    assert "made afresh: classifier.bias, classifier.weight\n" in caplog.text


def test_names_as_people_type_them():
    assert class_names.parse(' road , "car, parked",007,\n', "") == ("road", "car, parked", "007")
    assert class_names.parse([0, 1], "") == ("0", "1")
    for given, message in [
        ("", "got 0"),
        ("10", "not their count"),
        ("a,,b", "class 1"),
        ("a,a", "twice"),
        ({"a"}, "a list"),
    ]:
        with pytest.raises(tapwise.InputError, match=message):
            class_names.parse(given, "classes")

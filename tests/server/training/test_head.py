"""New classes for an exported model. PyTorch's own model, built with that many, says what is right."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tapwise
from tapwise_server.training import head, publishing
from tapwise_server.training.plan import Subject
from tests.support.onnx_files import in_onnx_runtime, noise, parsed, saved
from tests.support.training import Job, tensors

NAMES = ("road", "car", "person")
slow = pytest.mark.conformance


class Segmenter(nn.Module):
    """Its hidden width is its old count of classes, and so are its picture's sides. It has three heads."""

    def __init__(self, classes):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU())
        self.main, self.aux, self.unused = (nn.Conv2d(4, classes, 1) for _ in range(3))

    def forward(self, x):
        features = self.body(x)
        y = F.interpolate(self.main(features), x.shape[2:], mode="bilinear")
        rows = y.view(y.shape[0], self.main.out_channels, -1).log_softmax(1).view(y.shape)
        return {"out": rows, "features": features} | ({"aux": self.aux(features)} if self.training else {})


class Fcn(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 4, 3, 2, 1), nn.Conv2d(4, 4, 3, 2, 1)
        self.near, self.far = nn.Conv2d(4, classes, 1), nn.Conv2d(4, classes, 1)
        self.up, self.last = (nn.ConvTranspose2d(classes, classes, 2, 2, bias=False) for _ in range(2))

    def forward(self, x):
        x = self.first(x).relu()
        return self.last(self.near(x) + self.up(self.far(self.second(x).relu())))


class Tokens(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.hidden = nn.Linear(4, 4)
        self.w, self.b = nn.Parameter(torch.randn(classes, 4)), nn.Parameter(torch.randn(classes))

    def forward(self, x):
        return self.hidden(x).tanh() @ self.w.T + self.b


def monai_unet(classes):
    from monai.networks.nets import UNet

    return UNet(3, 2, classes, (4, 8), (2,), num_res_units=1, norm=("instance", {"affine": True}))


def ending(*layers):
    return nn.Sequential(nn.Conv2d(2, 4, 1), nn.ReLU(), *layers)


POOLED = (nn.AdaptiveAvgPool2d(1), nn.Flatten())
MODELS = {
    "linear": (lambda n: ending(*POOLED, nn.Dropout(), nn.Linear(4, n), nn.Softmax(1)), (2, 2, 4, 4), 4),
    "pooled": (
        lambda n: ending(nn.Conv2d(4, n, 1), nn.BatchNorm2d(n), nn.PReLU(n), *POOLED),
        (2, 2, 4, 4),
        2,
    ),
    "binary": (lambda n: ending(nn.Conv2d(4, n, 1, bias=False), *POOLED), (1, 2, 4, 4), 1),
    "same count": (lambda n: ending(nn.ConvTranspose2d(4, n, 2, 2)), (2, 2, 4, 4), 3),
    "sound": (lambda n: nn.Sequential(nn.Conv1d(2, n, 3), nn.GroupNorm(1, n)), (2, 2, 8), 5),
    "fcn": (Fcn, (2, 2, 8, 8), 4),
    "tokens": (Tokens, (2, 4, 4), 4),
    "monai": (monai_unet, (2, 2, 4, 4, 4), 2),
}


def assert_is(model, bundle, x):
    """The weights load strictly, and then the graph and the ONNX file give PyTorch's first output."""
    model.load_state_dict({name: torch.tensor(array) for name, array in bundle.state_dict().items()})
    expected = model.eval()(torch.tensor(x))
    expected = (expected["out"] if isinstance(expected, dict) else expected).detach()
    inputs = {bundle.graph.inputs[0].name: x}
    np.testing.assert_allclose(bundle.run(inputs)[bundle.graph.outputs[0].name], expected, atol=1e-5)
    onnx.checker.check_model(bundle.path / "model.onnx", full_check=True)
    np.testing.assert_allclose(in_onnx_runtime(bundle.path / "model.onnx", inputs)[0], expected, atol=1e-5)


def replaced(bundle, folder, names=NAMES, seed=0):
    folder.mkdir()
    return head.replace(bundle, names, seed, folder)


@pytest.fixture(scope="module")
def segmenter(export_once):
    torch.manual_seed(0)
    processing = {"output": {"kind": "classes", "classes": list("abcd")}}
    dynamic = {"x": {0: "batch", 2: "height", 3: "width"}}
    return export_once(
        "segmenter", Segmenter(4), torch.randn(4, 2, 4, 4), dynamic=dynamic, processing=processing
    )


def test_a_model_gets_new_classes_trains_and_is_published(segmenter, tmp_path):
    bundle, fresh = replaced(segmenter, tmp_path / "new")
    assert set(fresh) == {
        f"{name}.{part}" for name in ("main", "aux", "unused") for part in ("weight", "bias")
    }
    assert all(np.array_equal(w, bundle.weights[n]) for n, w in segmenter.weights.items() if n not in fresh)
    outline = head.outline(Subject.of(segmenter), segmenter.sample_sizes, NAMES)
    assert (outline.graph, outline.train_graph) == (bundle.graph, bundle.train_graph)

    x, labels = noise(2, 2, 4, 4), np.arange(32).reshape(2, 4, 4) % 3
    losses = [{"name": "cross_entropy"}, {"name": "cross_entropy", "output": "aux"}]
    job = Job(tmp_path, bundle, tensors(x=x, y=labels), loss=losses)
    (tmp_path / "trained").mkdir()
    publishing.write(bundle, job.run().weights, None, tmp_path / "trained")
    model = Segmenter(3)
    model.load_state_dict({name: torch.tensor(array) for name, array in bundle.state_dict().items()})
    y, target = model(torch.tensor(x)), torch.tensor(labels)
    aux = F.interpolate(y["aux"], (4, 4), mode="bilinear")
    assert job.losses[0] == pytest.approx(
        (F.cross_entropy(y["out"], target) + F.cross_entropy(aux, target)).item(), 1e-5
    )

    trained = tapwise.load(tmp_path / "trained")
    assert_is(Segmenter(3), trained, noise(3, 2, 6, 10))
    assert (trained.processing_spec.output.classes, trained.manifest.formats["xla"].state) == (
        NAMES,
        "verified",
    )
    assert not [name for name in trained.manifest.files if "stablehlo" in name]
    assert (trained.manifest.stablehlo, trained.sample_gradients) == ([], ({}, {}))


@slow
@pytest.mark.parametrize("name", MODELS)
def test_the_weights_load_into_pytorch_with_that_many_classes(name, export_once, tmp_path):
    build, shape, count = MODELS[name]
    model = build(count)
    dynamic = {"input" if isinstance(model, nn.Sequential) else "x": {0: "batch"}}
    parent = export_once(f"head/{name}", model, torch.randn(shape), dynamic=dynamic, formats=["onnx"])
    bundle, fresh = replaced(parent, tmp_path / "new")
    assert_is(build(3), bundle, noise(3, *shape[1:]))
    old, wider = model.state_dict(), build(count + 7).state_dict()
    assert set(fresh) == {name for name in old if old[name].shape != wider[name].shape}
    assert bundle.manifest.classes == list(NAMES)
    assert_is(build(2), replaced(bundle, tmp_path / "again", ["a", "b"])[0], noise(*shape))


def onnx_bundle(folder, text, processing=None, **shapes):
    path = saved(parsed(text, **{name: noise(*shape) for name, shape in shapes.items()}), folder)
    return tapwise.export(path, None, folder / "bundle", quick=True, processing=processing)


FILES = {
    "gemm": (
        "(float[n, 4] x) => (float[n, 4] y) { h = Gemm(x, v) r = Relu(h) y = Gemm<transB = 1>(r, w, b) }",
        {"v": (4, 4), "w": (4, 4), "b": (4,)},
        lambda x, v, w, b: (x @ v).relu() @ w.T + b,
    ),
    "matmul": (
        "(float[2, 4] x) => (float[2, 4] y) { h = MatMul(x, w) z = Add(b, h) y = Softmax(z) }",
        {"w": (4, 4), "b": (4,)},
        lambda x, w, b: (x @ w + b).softmax(1),
    ),
    "conv": (
        """(float[4, 4, 2, 2] x) => (float[4, 4, 16] y)
        <int64[4] s = {4, 4, 4, 4}, int64[3] t = {-1, 4, 16}> {
          h = Conv(x, w, b) z = Resize(h, , , s) y = Reshape(z, t) }""",
        {"w": (4, 4, 1, 1), "b": (4,)},
        lambda x, w, b: F.interpolate(F.conv2d(x, w, b), (4, 4)).flatten(2),
    ),
}


@pytest.mark.parametrize("name", [pytest.param("gemm", marks=slow), "matmul", "conv"])
def test_an_onnx_file(name, tmp_path):
    text, shapes, in_torch = FILES[name]
    bundle, fresh = replaced(onnx_bundle(tmp_path, text, **shapes), tmp_path / "new")
    inputs = bundle.sample_inputs
    expected = in_torch(**{name: torch.tensor(array) for name, array in (inputs | bundle.weights).items()})
    assert (sorted(fresh), expected.shape[1]) == (["b", "w"], 3)
    np.testing.assert_allclose(bundle.run(inputs)["y"], expected, atol=1e-5)
    np.testing.assert_allclose(in_onnx_runtime(bundle.path / "model.onnx", inputs)[0], expected, atol=1e-5)


def test_new_weights_are_seeded_and_spread_as_pytorchs(tmp_path):
    text = "(float[1, 50, 2, 2] x) => (float[1, 2, 3, 3] y) { y = ConvTranspose(x, w, b) }"
    parent, names = onnx_bundle(tmp_path, text, w=(50, 2, 2, 2), b=(2,)), [f"c{n}" for n in range(400)]
    first, again, other = (replaced(parent, tmp_path / str(n), names, n // 2)[0].weights for n in range(3))
    for name, theirs in zip("wb", nn.ConvTranspose2d(50, 400, 2).parameters(), strict=True):
        assert np.array_equal(first[name], again[name])
        assert not np.array_equal(first[name], other[name])
        assert np.abs(first[name]).max() == pytest.approx(theirs.abs().max().item(), 0.03)
        assert first[name].std() == pytest.approx(theirs.std().item(), 0.1)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            "<float[4] prior = {1, 2, 3, 4}> { h = MatMul(x, w) y = Mul(h, prior) }",
            "count of classes at 4, with onnx.Mul",
        ),
        ("<int64[4] order = {0, 2, 1, 1}> { h = MatMul(x, w) y = Gather<axis = 1>(h, order) }", "would be"),
        pytest.param("{ h = MatMul(x, w) r = Relu(h) y = MatMul(r, w) }", "'w' is also used", marks=slow),
        pytest.param("{ n = LpNormalization(w) y = MatMul(x, n) }", "does not come from a plain", marks=slow),
        ("{ h = MatMul(x, w) i = MatMul(h, v) r = Relu(i) j = MatMul(r, u) y = Add(h, j) }", "a backbone"),
    ],
)
def test_a_graph_that_cannot_take_new_classes_is_refused_from_its_outline(body, cause, tmp_path):
    shapes = {name: (4, 4) for name in "wvu" if f"{name})" in body}
    bundle = onnx_bundle(tmp_path, f"(float[2, 4] x) => (float[2, 4] y) {body}", **shapes)
    with pytest.raises(tapwise.InputError, match=f"{cause}.*`tapwise export --classes"):
        head.outline(Subject.of(bundle), bundle.sample_sizes, NAMES)


def test_the_kind_of_output_follows_the_count_of_channels(tmp_path):
    text = "(float[1, 3, 4, 4] x) => (float[1, 1, 4, 4] y) { y = Conv(x, w) }"
    bundle = onnx_bundle(tmp_path, text, processing={"output": {"kind": "mask"}}, w=(1, 3, 1, 1))
    several = head.outline(Subject.of(bundle), {}, NAMES)
    assert several.processing_spec.output.kind == "classes"
    assert head.outline(several, {}, ["tumour"]).processing_spec.output.kind == "mask"


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Conv<group = 2>(x, w)", (2, 1, 1, 1)),
        ("h = Conv(x, w) y = DepthToSpace<blocksize = 2>(h)", (8, 2, 1, 1)),
    ],
)
def test_a_grouped_or_shuffled_last_layer_is_refused(body, shape, tmp_path):
    bundle = onnx_bundle(tmp_path, f"(float[1, 2, 4, 4] x) => (float[1, 2, h, w] y) {{ {body} }}", w=shape)
    with pytest.raises(tapwise.InputError, match="`tapwise export --classes"):
        head.outline(Subject.of(bundle), {}, NAMES)

"""What PyTorch models are made of, through a whole export: each format, forward and backward."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tapwise
from tapwise_export.runtime.onnx_runtime import OnnxRuntimeEngine
from tests.support.references import (
    FORMS,
    Call,
    Many,
    assert_matches,
    assert_verified,
    in_torch,
    noise,
    onnx_ops,
    run_onnx,
    to_numpy,
    torch_grads,
)

slow = pytest.mark.conformance


def assert_plainly_verified(bundle, forms=FORMS):
    """With no remark, such as that finite differences stood in for PyTorch's gradient."""
    assert_verified(bundle, forms)
    assert {form: bundle.manifest.formats[form].reason for form in forms} == dict.fromkeys(forms, "")


def assert_same(bundle, model, x):
    """The first output from XLA and from the ONNX file, and its gradient."""

    def first(x):
        return torch.utils._pytree.tree_leaves(model(x))[0]

    name, given = bundle.graph.outputs[0].name, bundle.graph.inputs[0].name
    expected = in_torch(first, x)
    assert_matches(bundle.run({given: x})[name], expected)
    if bundle.manifest.formats["onnx"].state != "absent":
        assert_matches(run_onnx(bundle, {given: x})[name], expected)
    grad = noise(*expected.shape, seed=1)
    assert_matches(
        bundle.backward({given: x}, {name: grad}, [given])[given], torch_grads(first, [x], grad)[0]
    )


RECURRENT = [
    pytest.param(
        lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, dropout=0.1), "LSTM", id="lstm"
    ),
    pytest.param(lambda: nn.GRU(3, 4, batch_first=True, bidirectional=True), "GRU", marks=slow, id="gru"),
    pytest.param(lambda: nn.RNN(3, 4, batch_first=True, bias=False), "RNN", marks=slow, id="tanh"),
    pytest.param(lambda: nn.RNN(3, 4, 2, "relu", batch_first=True), "RNN", marks=slow, id="relu"),
]


@pytest.mark.parametrize(("build", "onnx_op"), RECURRENT)
def test_a_recurrent_layer_takes_any_length(export, build, onnx_op):
    model = build().eval()
    bundle = export(model, noise(2, 5, 3), dynamic={"input": {0: "batch", 1: "length"}})
    assert_plainly_verified(bundle)
    assert onnx_op in onnx_ops(bundle)
    assert bundle.manifest.train_graph is not None
    assert_same(bundle, model, noise(3, 40, 3))


@slow
def test_an_lstm_with_a_projection_is_unrolled(export):
    assert_plainly_verified(export(nn.LSTM(3, 4, proj_size=2), noise(3, 2, 3)))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        return torch.cond(
            x.sum() > 0,
            lambda x: F.softplus(self.linear(x)),
            lambda x: F.pad(x[:, 1:], (1, 0), "reflect"),
            (x,),
        )


def test_cond_takes_the_branch_that_the_data_picks(export):
    model, x = Branching(), abs(noise(2, 3))
    bundle = export(model, x, dynamic={"x": {0: "batch"}})
    assert_plainly_verified(bundle)
    assert_same(bundle, model, -x)


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor([1.05, 1.02]))

    def forward(self, x):
        turns, x = torch.while_loop(
            lambda turns, x: x.sum() < 10,
            lambda turns, x: (turns + 1, x * self.rate + x.sin() / 99),
            (torch.tensor(0), x),
        )
        return x, turns

    def in_python(self, x):
        while x.sum() < 10:
            x = x * self.rate + x.sin() / 99
        return x


@slow
def test_while_loop_turns_as_often_as_the_data_says(export):
    model, start = Growing(), abs(noise(2)) + 4
    bundle = export(model, start)
    assert_plainly_verified(bundle)
    assert bundle.run({"x": start * 9})["output_1"] == 0
    assert bundle.run({"x": start * 0.01})["output_1"] >= 65  # more than two turns for each checkpoint
    for scale in (9, 0.01):
        assert_same(bundle, model.in_python, start * scale)


@slow
def test_scan_and_map(export):
    from torch._higher_order_ops import map as map_
    from torch._higher_order_ops.scan import scan

    functions = {
        "scan": lambda x: scan(lambda total, row: (total.tanh() + row, total * row), torch.zeros(3), x),
        "map": lambda x: map_(lambda row: row.cumsum(0), x),
    }
    assert_plainly_verified(export(Many(functions), noise(4, 3), formats=["stablehlo"]), FORMS[2:])


@slow
def test_stft_and_fft(export):
    def spectra(x):
        power = torch.stft(x, 16, 4, window=torch.hann_window(16), return_complex=True).abs() ** 2
        return power, torch.fft.irfft(torch.fft.rfft(x) * 2, 64)

    model = Call(spectra)
    bundle = export(model, noise(2, 64), dynamic={"x": {0: "batch"}})
    assert_plainly_verified(bundle)
    assert_same(bundle, model, noise(3, 64))


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.bags = nn.Embedding(9, 8, padding_idx=0), nn.EmbeddingBag(9, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.norms = nn.Sequential(
            nn.RMSNorm(8), nn.BatchNorm1d(5), nn.LocalResponseNorm(2), nn.InstanceNorm1d(5)
        )
        self.conv = nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(5, 5, 1))
        self.head = nn.Linear(8, 9, bias=False)
        self.head.weight = self.words.weight
        self.register_buffer("shift", torch.randn(9), persistent=False)

    def forward(self, batch, *, scale=1, activation="none"):
        ids, (extra,) = batch["ids"], batch["more"]
        hidden = self.encoder(self.words(ids) + extra, src_key_padding_mask=ids == 8)
        logits = self.head(F.gelu(self.conv(self.norms(hidden)), approximate=activation)) * scale + self.shift
        return {"logits": logits, "rest": (self.bags(ids), {"big": ids * 2**40 + 1})}


@slow
def test_nested_arguments_tied_weights_and_buffers(export):
    model, batch = Layers().eval(), {"ids": torch.randint(0, 9, (2, 5)), "more": [torch.randn(2, 5, 8)]}
    options = {"scale": 3, "activation": "tanh"}
    bundle = export(model, batch, kwargs=options)
    assert_plainly_verified(bundle)
    assert bundle.manifest.weights["words.weight"].aliases == ["head.weight"]
    outputs = bundle.run({"batch_ids": batch["ids"], "batch_more_0": batch["more"][0]})
    assert list(outputs) == ["logits", "rest_0", "rest_1_big"]
    assert_matches(outputs["rest_1_big"], to_numpy(model(batch, **options)["rest"][1]["big"]))


@slow
def test_embedding_bags_of_every_mode(export):
    ids, offsets, scales = torch.tensor([1, 2, 4, 1, 3, 0, 1]), torch.tensor([0, 2, 2, 6, 7]), torch.rand(7)
    functions = {
        "sum": lambda x: F.embedding_bag(ids, x, offsets, mode="sum", per_sample_weights=scales),
        "mean": lambda x: F.embedding_bag(ids, x, offsets, include_last_offset=True, padding_idx=1),
        "max": lambda x: F.embedding_bag(ids, x, offsets, mode="max", padding_idx=-1),
    }
    assert_plainly_verified(export(Many(functions), noise(5, 3)))


@slow
def test_a_pt2_file_keeps_its_recurrent_layer_whole(tmp_path):
    torch.export.save(torch.export.export(nn.GRU(3, 4), (torch.randn(5, 2, 3),)), tmp_path / "gru.pt2")
    bundle = tapwise.export(tmp_path / "gru.pt2", None, tmp_path / "gru")
    assert_plainly_verified(bundle)
    assert "GRU" in onnx_ops(bundle)


def test_an_output_that_is_named_as_an_input(export, tmp_path):
    conv, x = nn.Conv3d(1, 2, 2, bias=False), noise(1, 1, 3, 3, 3)
    bundle, expected = export(Many({"x": conv}), x, formats=["onnx"]), in_torch(conv, x)
    assert_matches(bundle.run({"x": x})["x"], expected)
    assert_matches(run_onnx(bundle, {"x": x})["x"], expected)
    imported = tapwise.export(bundle.path / "model.onnx", None, tmp_path / "imported", formats=["onnx"])
    assert_matches(run_onnx(imported, {"x": x})["output.x"], expected)


def test_no_gradient_passes_through_no_grad(export):
    def normalised(x):
        with torch.no_grad():
            scale = x.square().mean()
        return x / scale

    with torch.no_grad():  # as people often call an exporter
        bundle = export(Call(normalised), noise(4), formats=[])
    assert_same(bundle, normalised, noise(4))


def test_a_shape_that_depends_on_the_data_is_refused_where_it_begins(export):
    def positives(x):
        return x[x > 0].exp().sum()

    with pytest.raises(tapwise.UnsupportedError, match="depends on the data") as caught:
        export(nn.Sequential(nn.Tanh(), Call(positives)), noise(4))
    _, place = str(caught.value).splitlines()
    assert "aten.index.Tensor in 1 (Call)" in place


def test_a_random_op_in_eval_mode_is_named(export):
    with pytest.raises(tapwise.ExportError, match=r"draws random numbers.*\n  aten\.randn_like.*$"):
        export(nn.Sequential(nn.Dropout(), nn.RReLU(), Call(lambda x: x + torch.randn_like(x))), noise(4))


def test_a_sparse_tensor_is_refused(export):
    with pytest.raises(tapwise.UnsupportedError, match=r"sparse_coo.*to_dense"):
        export(Call(torch.sum), torch.eye(2).to_sparse())


class Rolling(nn.Module):
    def forward(self, x):
        return x.roll((-3, 9, 4), (2, 3, 1)) + x.roll(2, -1), x.roll(x.shape[0] // 2, 0), x.roll(5)


def test_a_roll_stays_whole_so_that_kernels_read_through_it(export):
    bundle = export(Rolling(), noise(2, 4, 5, 7), dynamic={"x": {0: "batch"}})
    assert_plainly_verified(bundle)
    assert sum(node.op == "aten.roll.default" for node in bundle.graph.nodes) == 4
    x = noise(5, 4, 5, 7)
    for actual, expected in zip(bundle.run({"x": x}).values(), Rolling()(torch.tensor(x)), strict=True):
        assert torch.equal(torch.tensor(actual), expected)


class Scores(nn.Module):
    def forward(self, x):
        return torch.einsum("bhxd,bhyd->bhxy", x, x)


def test_an_empty_batch_that_kills_onnx_runtime_runs_on_xla_alone(export):
    bundle = export(Scores(), noise(2, 3, 4, 5), dynamic={"x": {0: "batch"}})
    assert_plainly_verified(bundle)
    assert bundle.run({"x": noise(0, 3, 4, 5)})["output"].shape == (0, 3, 4, 4)
    with pytest.raises(tapwise.TapwiseError, match="crashed on an input with an empty axis"):
        OnnxRuntimeEngine(bundle).run({"x": noise(0, 3, 4, 5)}, 0)


@pytest.mark.parametrize(("function", "decompositions"), [(torch.softmax, 1), (torch.nn.functional.glu, 2)])
def test_onnx_shares_captures_decomposition_unless_it_keeps_an_op_whole(export, function, decompositions):
    decompose = torch.export.ExportedProgram.run_decompositions
    with mock.patch.object(torch.export.ExportedProgram, "run_decompositions", autospec=True) as spy:
        spy.side_effect = decompose
        bundle = export(Call(lambda x: function(x, 1)), noise(2, 4), quick=True)
    assert (bundle.manifest.formats["onnx"].state, spy.call_count) == ("verified", decompositions)

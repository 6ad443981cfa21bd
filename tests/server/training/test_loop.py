"""Whole jobs against the same loop in PyTorch."""

import copy
import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import tapwise
from tapwise_export.errors import VerificationError
from tapwise_export.format.manifest import Status
from tapwise_export.reference.onnx_session import Session
from tapwise_lowering import microbatches
from tapwise_server.training import loss_scale, publishing
from tapwise_server.training.loop import DivergedError
from tests.support.references import assert_matches, in_torch, noise
from tests.support.training import Job, tensors

X, Y = noise(11, 2, 4, 4), noise(11, 2, 4, 4, seed=1)
DATA = tensors(x=X, y=Y)


class Tied(nn.Module):
    """With a fixed batch at export, a tied weight, a frozen one, and one that the output never reads."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 2, 1, bias=False), nn.Conv2d(2, 2, 1)
        self.norm, self.unused, self.dropout = nn.BatchNorm2d(2), nn.Linear(1, 1), nn.Dropout(dropout)
        self.second.weight = self.first.weight
        self.norm.bias.requires_grad_(False)

    def forward(self, x):
        return self.second(self.dropout(self.norm(self.first(x)).tanh()))


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    torch.manual_seed(0)
    model = Tied().eval()
    return model, tapwise.export(model, (X[:4],), tmp_path_factory.mktemp("tied") / "m", formats=["onnx"])


@pytest.fixture(scope="module")
def dropping(tmp_path_factory):
    torch.manual_seed(0)
    return tapwise.export(Tied(0.3).eval(), (X[:4],), tmp_path_factory.mktemp("dropping") / "m", formats=[])


def in_pytorch(model, make_optimizer, steps, loss=F.mse_loss, x=X, y=Y, before_step=lambda model: None):
    """`steps` has the rows of each batch of each step."""
    optimizer, curve = make_optimizer([p for p in model.parameters() if p.requires_grad]), []
    for step in steps:
        optimizer.zero_grad()
        count, total = sum(len(x[rows]) for rows in step), 0
        for rows in step:
            (
                part := loss(model(torch.tensor(x[rows])), torch.tensor(y[rows])) * len(x[rows]) / count
            ).backward()
            total += part.item()
        before_step(model)
        optimizer.step()
        curve.append(total)
    return curve


def in_order(size, count, rows=11):
    return [[slice(start, start + size)] for _ in range(count) for start in range(0, rows, size)][:count]


def assert_same_weights(weights, model, tolerance=2e-5):
    for name, tensor in model.state_dict().items():
        assert_matches(weights[name.replace("second.weight", "first.weight")], tensor.numpy(), tolerance)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"name": "sgd", "lr": 0.1, "momentum": 0.9}, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)),
        ({"name": "adamw", "lr": 1e-3}, lambda p: torch.optim.AdamW(p, 1e-3)),
    ],
    ids=["sgd", "adamw"],
)
def test_50_steps_of_a_unet_follow_pytorch(tmp_path, unet, ours, theirs):
    x = noise(12, 3, 16, 16)
    y = (x.sum(1) > 0).astype(np.int64)
    job = Job(
        tmp_path, unet[1], tensors(x=x, y=y), loss="cross_entropy", optimizer=ours, batch_size=4, steps=50
    )
    job.run()
    curve = in_pytorch(copy.deepcopy(unet[0]).train(), theirs, in_order(4, 50, 12), F.cross_entropy, x, y)
    print(f"largest gap: {np.abs(np.subtract(job.losses, curve)).max() / curve[0]:.1e} of the first loss")
    assert np.abs(np.subtract(job.losses, curve)).max() < 1e-3 * curve[0]
    assert curve[-1] < 0.9 * curve[0]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            {"name": "sgd", "lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
            lambda p: torch.optim.SGD(p, 0.1, 0.8, weight_decay=0.1, nesterov=True),
        ),
        (
            {"name": "adam", "lr": 0.05, "weight_decay": 0.1},
            lambda p: torch.optim.Adam(p, 0.05, weight_decay=0.1),
        ),
        (
            {"name": "adamw", "lr": "5e-2", "betas": [0.5, 0.9]},
            lambda p: torch.optim.AdamW(p, 0.05, (0.5, 0.9)),
        ),
    ],
    ids=["sgd", "adam", "adamw"],
)
def test_optimisers_with_a_last_batch_of_one(tmp_path, tied, ours, theirs):
    job, model = (
        Job(tmp_path, tied[1], DATA, loss="mse", optimizer=ours, batch_size=5, epochs=2),
        copy.deepcopy(tied[0]),
    )
    weights = job.run().weights
    assert job.losses == pytest.approx(in_pytorch(model.train(), theirs, in_order(5, 6)), rel=1e-5)
    assert_same_weights(weights, model)
    assert weights["norm.num_batches_tracked"] == 6


def test_accumulation_clipping_and_freezing(tmp_path, tied):
    fields = {
        "batch_size": 3,
        "accumulate": 2,
        "clip_norm": 0.05,
        "freeze": "second.b*",
        "freeze_batch_norm": True,
    }
    job = Job(tmp_path, tied[1], DATA, loss="mse", optimizer={"name": "sgd", "lr": 1}, steps=3, **fields)
    weights, model = job.run().weights, copy.deepcopy(tied[0]).train()
    model.norm.eval()
    model.second.bias.requires_grad_(False)
    steps = [[slice(0, 3), slice(3, 6)], [slice(6, 9), slice(9, 12)], [slice(0, 3), slice(3, 6)]]
    curve = in_pytorch(
        model,
        lambda p: torch.optim.SGD(p, 1),
        steps,
        before_step=lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.05),
    )
    assert job.losses == pytest.approx(curve, rel=1e-5)
    assert_same_weights(weights, model)


class Apart(nn.Sequential):
    def forward(self, x):
        return super().forward(x)


class Shifting(Apart):
    """Its rows are independent until it trains."""

    def forward(self, x):
        return super().forward(x - x.mean(0) if self.training else x)


class Remembering(Apart):
    """Its rows' results are independent, but a buffer takes them all in."""

    def __init__(self, *layers):
        super().__init__(*layers)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        y = super().forward(x + self.seen)
        if self.training:
            self.seen.add_(x.mean())
        return y


@pytest.mark.parametrize(("kind", "count"), [(Apart, 3), (Shifting, 1), (Remembering, 1)])
def test_a_batch_in_microbatches_learns_what_the_whole_batch_does(tmp_path, export, monkeypatch, kind, count):
    monkeypatch.setattr(microbatches, "MIN_WORK", 1000)  # two rows
    monkeypatch.setattr(microbatches, "USES_IN_TRAINING", 1)
    model = kind(nn.Conv2d(2, 2, 3, padding=1), nn.GroupNorm(1, 2), nn.Conv2d(2, 3, 1)).eval()
    y = np.random.default_rng(0).integers(3, size=(11, 4, 4))
    y[:2], y[2, 1:] = -100, -100  # so the microbatches weigh differently, and the first not at all
    wanted = [{"name": "cross_entropy", "class_weights": [1, 2, 5]}, {"name": "dice", "weight": 0.5}]
    fields = {"optimizer": {"name": "sgd", "lr": 0.5}, "batch_size": 6, "steps": 4, "checkpoint_every": 1}
    job = Job(
        tmp_path,
        export(model, X[:4], dynamic={"x": {0: "batch"}}, formats=[]),
        tensors(x=X, y=y),
        loss=wanted,
        **fields,
    )
    weights = job.run().weights
    assert getattr(job.trainer.prepare(job.plan.parts.training.batch(6)), "count", 1) == count

    def loss(logits, labels):
        known = (labels >= 0)[:, None]
        shares, target = logits.softmax(1) * known, F.one_hot(labels.clamp(0), 3).movedim(-1, 1) * known
        dice = 1 - (2 * (shares * target).sum((2, 3)) + 1e-5) / ((shares + target).sum((2, 3)) + 1e-5)
        return F.cross_entropy(logits, labels, torch.tensor([1.0, 2, 5])) + 0.5 * dice.mean()

    curve = in_pytorch(model.train(), lambda p: torch.optim.SGD(p, 0.5), in_order(6, 4), loss, X, y)
    assert job.losses == pytest.approx(curve, rel=1e-5)
    assert_same_weights(weights, model)
    job.checkpoints.kept = {"last": job.checkpoints.history[1]}
    for name, array in job.run().weights.items():
        assert_matches(array, weights[name], 0)


def test_a_dependence_behind_zero_weights_keeps_the_batch_whole(tmp_path, export, monkeypatch):
    monkeypatch.setattr(microbatches, "MIN_WORK", 1)
    norm = nn.BatchNorm1d(4, track_running_stats=False)
    model, ids = Apart(nn.Embedding(9, 4), norm, nn.Linear(4, 4)).eval(), np.arange(32).reshape(8, 4) % 9
    nn.init.zeros_(model[2].weight)
    bundle, y = export(model, ids, dynamic={"x": {0: "batch"}}, formats=[]), noise(8, 4, 4)
    job = Job(tmp_path, bundle, tensors(x=ids, y=y), loss="mse", optimizer={"name": "sgd", "lr": 1}, steps=2)
    weights = job.run().weights
    in_pytorch(model.train(), lambda p: torch.optim.SGD(p, 1), in_order(8, 2, 8), x=ids, y=y)
    assert_same_weights(weights, model)


def test_bfloat16_compute_keeps_float32_weights(tmp_path, tied):
    full, half = (
        Job(tmp_path, tied[1], DATA, loss="mse", optimizer="sgd", steps=2, batch_size=4, precision=p)
        .run()
        .weights
        for p in ("full", "bfloat16")
    )
    assert half["first.weight"].dtype == np.float32
    assert 0 < np.abs(half["first.weight"] - full["first.weight"]).max() < 1e-4


def test_the_loss_scale_moves_as_pytorchs_does(monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 3)
    scaler, counters = torch.amp.GradScaler("cpu", growth_interval=3), loss_scale.start()
    optimizer = torch.optim.SGD([weight := nn.Parameter(torch.zeros(()))], 1)
    for norm in (np.inf, 1, 1, np.nan, 1, 1, 1, 1, 1, 1, 1, np.inf):
        before = weight.item()
        optimizer.zero_grad()
        scaler.scale(weight * norm).backward()
        scaler.step(optimizer)
        scaler.update()
        counters, skips = loss_scale.after_step(counters, np.float32(norm))
        assert (loss_scale.scale(counters), skips) == (scaler.get_scale(), weight.item() == before)


@pytest.mark.parametrize(("weight", "skips"), [(1e-7, False), (300.0, True)], ids=["tiny", "large"])
def test_fp16_learns_from_tiny_gradients_and_skips_steps_that_overflow(tmp_path, tied, weight, skips):
    fields = {"loss": {"name": "mse", "weight": weight}, "optimizer": {"name": "sgd", "lr": 0.1 / weight}}
    fields |= {
        "batch_size": 11,
        "steps": 14,
        "precision": "fp16",
        "freeze_batch_norm": True,
        "checkpoint_every": 2,
    }
    job, model = Job(tmp_path, tied[1], DATA, **fields), copy.deepcopy(tied[0])
    weights, scaling = job.run().weights, job.trainer.loss_scaling()
    skipped = scaling["skipped_steps"]
    assert (0 < skipped < 12, scaling["loss_scale"]) == (skips, 2.0 ** (16 - skipped))
    in_pytorch(model, lambda parameters: torch.optim.SGD(parameters, 0.1), in_order(11, 14 - skipped))
    assert_same_weights(weights, model, 1e-3)
    job.checkpoints.kept = {"last": job.checkpoints.history[0]}
    for name, resumed in job.run().weights.items():
        assert_matches(resumed, weights[name], 0)


def test_the_models_own_loss(tmp_path, export):
    class Own(nn.Linear):
        def forward(self, x, labels):
            return {"logits": (logits := super().forward(x)), "loss": F.l1_loss(logits, labels)}

    model, x, y = Own(3, 2), noise(8, 3), noise(8, 2, seed=1)
    bundle = export(model, x[:4], y[:4], formats=[])
    job = Job(tmp_path, bundle, tensors(x=x, labels=y), loss="model", optimizer="sgd", batch_size=4, steps=3)
    job.run()
    plain = nn.Linear(3, 2)
    plain.load_state_dict(model.state_dict())
    assert job.losses == pytest.approx(
        in_pytorch(plain, torch.optim.SGD, in_order(4, 3, 8), F.l1_loss, x, y), rel=1e-5
    )


def test_a_resumed_job_ends_on_the_same_bits_and_the_seed_decides_them(tmp_path, dropping):
    fields = {"loss": "mse", "batch_size": 4, "steps": 8, "shuffle": True, "checkpoint_every": 1}
    job = Job(tmp_path, dropping, DATA, **fields, augment={"flip": ["horizontal"]})
    whole = job.run().weights
    job.checkpoints.kept = {"last": job.checkpoints.history[3]}
    for name, array in job.run().weights.items():
        assert_matches(array, whole[name], 0)

    def first_losses(seed):
        frozen = Job(
            tmp_path, dropping, DATA, loss="mse", optimizer={"lr": 0}, batch_size=11, steps=2, seed=seed
        )
        frozen.run()
        return frozen.losses

    assert len({*first_losses(1), *first_losses(2**40)}) == 4  # dropout alone tells them apart


def test_validation_fills_a_fixed_batch_and_keeps_the_best(tmp_path, tied):
    fields = {"validation": 0.45, "validate_every": 1, "keep": "best", "batch_size": 6, "steps": 6}
    job = Job(tmp_path, tied[1], DATA, loss="mse", optimizer={"name": "sgd", "lr": 2.5}, **fields)
    weights, notes = job.run()
    measured = [event["validation"]["loss"] for event in job.events if "validation" in event]
    assert (len(measured), notes["step"]) == (7, np.argmin(measured[1:]) + 1)
    assert notes["step"] < 6
    model, rows = copy.deepcopy(tied[0]), job.plan.parts.validation.rows
    model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()}, strict=False)
    assert (len(rows), len({*rows, *job.plan.parts.training.rows})) == (5, 11)
    assert notes["validation"]["loss"] == pytest.approx(
        np.mean((in_torch(model, X[rows]) - Y[rows]) ** 2), rel=1e-5
    )


def test_groups_a_poly_schedule_and_an_average_follow_pytorch_and_resume(tmp_path, tied):
    groups = [
        {"match": ["*.bias", "norm"], "weight_decay": 0},
        {"match": "second", "lr": 0.01},  # what is left of it is the tied weight, under its other name
    ]
    fields = {
        "optimizer": {"lr": 0.1, "weight_decay": 0.5, "groups": groups},
        "schedule": {"name": "poly", "power": 0.7},
        "ema": 0.6,
        "validation": 0.3,
        "accumulate": 2,
    }
    job = Job(tmp_path, tied[1], DATA, loss="mse", batch_size=4, steps=5, checkpoint_every=2, **fields)
    weights, notes = job.run()

    model, rows = copy.deepcopy(tied[0]).train(), job.plan.parts.training.rows
    plain = {"params": [model.second.bias, model.norm.weight], "weight_decay": 0}
    optimizer = torch.optim.AdamW(
        [plain, {"params": [model.first.weight], "lr": 0.01}], 0.1, weight_decay=0.5
    )
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, 5, 0.7)
    average, curve = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.6), use_buffers=True), []
    for _ in range(5):
        curve += in_pytorch(model, lambda _: optimizer, [[rows[:4], rows[4:]]])
        last_rates = schedule.get_last_lr()
        schedule.step()
        average.update_parameters(model)
    average.module.norm.num_batches_tracked.fill_(10)  # a count is kept, where PyTorch averages it
    assert job.losses == pytest.approx(curve, rel=1e-5)
    assert job.events[-1]["group_lrs"] == pytest.approx(last_rates)
    assert_same_weights(weights, average.module)
    held = job.plan.parts.validation.rows
    error = np.mean((in_torch(average.module.eval(), X[held]) - Y[held]) ** 2)
    assert notes["validation"]["loss"] == pytest.approx(error, rel=1e-5)
    job.checkpoints.kept = {"last": job.checkpoints.history[0]}
    for name, array in job.run().weights.items():
        assert_matches(array, weights[name], 0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"optimizer": {"groups": [{"match": "frist"}]}}, "groups.0.match: 'frist' matches no .* 'first'"),
        ({"optimizer": {"groups": [{"match": "*"}, {"match": "norm"}]}}, "groups.1.match: earlier groups"),
        ({"early_stop": 2}, "`early_stop` needs `validation`"),
        ({"publish": "if_better"}, "`publish: if_better` needs `validation`"),
        ({"metric": "dice", "validation": 0.3}, "measures loss, psnr, and not dice"),
    ],
)
def test_what_could_not_work_is_refused_before_any_compile(tmp_path, tied, fields, message):
    with pytest.raises(tapwise.InputError, match=message):
        Job(tmp_path, tied[1], DATA, loss="mse", batch_size=4, **fields)


def test_early_stopping_counts_as_pytorch_does_and_a_resumed_job_stops_at_the_same_step(tmp_path, tied):
    fields = {"validation": 0.3, "early_stop": {"patience": 3, "min_delta": 0.01}, "checkpoint_every": 1}
    job = Job(tmp_path, tied[1], DATA, loss="mse", optimizer={"lr": 0.05}, batch_size=4, epochs=99, **fields)
    weights, notes = job.run()
    baseline, *measured = [event["validation"]["loss"] for event in job.events if "validation" in event]
    optimizer, cuts = torch.optim.SGD([torch.zeros(1)], 1), []
    # It acts once its patience is exceeded, where early stopping acts once it is used up.
    plateau = ReduceLROnPlateau(optimizer, patience=2, threshold=0.01, threshold_mode="abs")
    for loss in measured:
        plateau.step(loss)
        cuts.append(optimizer.param_groups[0]["lr"] < 1)
    stopped = job.loop.step
    assert (cuts.index(True) + 1, 2 * len(measured)) == (len(measured), stopped)
    assert (notes["step"], notes["validation"]["loss"]) == (2 * np.argmin(measured) + 2, min(measured))
    assert 4 < len(measured) < 99

    best = job.checkpoints.kept["best"]
    for last in job.checkpoints.history[stopped - 2 : stopped]:  # one step short of the end, and at it
        job.checkpoints.kept = {"last": last, "best": best}
        for name, array in job.run().weights.items():
            assert_matches(array, weights[name], 0)
        assert (job.loop.step, job.loop.baseline["loss"]) == (stopped, baseline)


def test_a_nan_stops_the_job_and_keeps_the_last_good_checkpoint(tmp_path, tied):
    spoilt = np.where(np.arange(11)[:, None, None, None] == 7, np.float32("nan"), Y)
    job = Job(
        tmp_path, tied[1], tensors(x=X, y=spoilt), loss="mse", batch_size=2, steps=5, checkpoint_every=1
    )
    with pytest.raises(
        DivergedError, match=r"loss is NaN at step 4, on rows \[6, 7\]. The checkpoint of step 3 is"
    ):
        job.run()
    assert job.checkpoints.notes("last")["step"] == 3
    assert all(np.isfinite(array).all() for array in job.checkpoints.load("last").values())


def test_the_new_bundle_is_checked_by_onnx_runtime(tmp_path, tied, dropping):
    def published(parent, name):
        (folder := tmp_path / name).mkdir()
        return publishing.write(parent, weights, None, folder), tapwise.load(folder)

    model, parent = copy.deepcopy(tied[0]), tapwise.load(tied[1].path)
    weights = {name: a + 1 if a.dtype == np.float32 else a for name, a in parent.weights.items()}
    status, bundle = published(parent, "checked")
    model.load_state_dict({name: torch.tensor(array) for name, array in bundle.state_dict().items()})
    assert (status.state, bundle.manifest.sample_source) == ("verified", "onnxruntime")
    assert_matches(Session(bundle.path / "model.onnx").run({"x": X[:4]})["output"], in_torch(model, X[:4]))
    assert published(dropping, "alone")[0].state == "self-checked"
    parent.manifest = replace(parent.manifest, onnx_initializers={})  # the file would keep the old weights
    with pytest.raises(VerificationError, match="not published"):
        published(parent, "stale")


def test_a_model_without_a_training_graph_trains_only_in_eval_mode(tmp_path, tied):
    bundle = tapwise.load(tied[1].path)
    formats = {**bundle.manifest.formats, "training": Status("absent", "momentum=None")}
    bundle.manifest = replace(bundle.manifest, train_graph=None, formats=formats)
    with pytest.raises(tapwise.InputError, match=r"momentum=None.*`mode: eval`"):
        Job(tmp_path, bundle, DATA, loss="mse")
    job, model = (
        Job(tmp_path, bundle, DATA, loss="mse", mode="eval", batch_size=4, steps=2),
        copy.deepcopy(tied[0]),
    )
    weights = job.run().weights
    in_pytorch(model, torch.optim.AdamW, in_order(4, 2))
    assert_same_weights(weights, model)


DATA_PARALLEL = """
import json, sys
from pathlib import Path
import jax, numpy as np, tapwise
from tests.support.training import Job
folder, bundle = Path(sys.argv[1]), tapwise.load(sys.argv[2])
data = (folder / "data").read_bytes()
jobs = [Job(folder, bundle, data, loss="mse", batch_size=8, steps=4) for _ in range(2)]
one, four = (job.run(jax.devices()[:count]).weights for job, count in zip(jobs, (1, 4)))
text = jobs[1].trainer.prepare(jobs[1].plan.parts.training.batch(8)).as_text()
gap = max(float(np.abs(one[name] - four[name]).max()) for name in one)
print(json.dumps([gap, "all-reduce" in text, "input_output_alias" in text, "torch" in sys.modules]))
"""


@pytest.mark.acceptance
def test_four_devices_give_what_one_does(tmp_path, dropping):
    (tmp_path / "data").write_bytes(DATA)
    command = [sys.executable, "-c", DATA_PARALLEL, tmp_path, dropping.path]
    done = subprocess.run(
        command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    gap, *facts = json.loads(done.stdout)
    assert (gap < 1e-5, facts) == (True, [True, True, False])

"""Losses, metrics and schedules, against PyTorch and MONAI."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from monai.losses import DiceLoss, FocalLoss

from tapwise_lowering.ir.dtypes import x64
from tapwise_server.training import losses, metrics, optimizers
from tapwise_server.training.losses import Term
from tapwise_server.training.recipe import Loss, Optimizer, Recipe, Schedule
from tests.support.references import assert_matches, noise

IDS = np.random.default_rng(1).integers(0, 3, (2, 6, 8))
SOME_IGNORED = np.where(noise(2, 6, 8) > 0.5, 255, IDS)
SHARES = np.random.default_rng(2).random((2, 3, 6, 8), np.float32)
WEIGHTS = (0.5, 2.0, 1.0)


def up(y):
    return F.interpolate(y, (6, 8), mode="bilinear")


CASES = {
    "rows": (Loss("cross_entropy"), (2, 3), IDS[:, 0, 0], F.cross_entropy),
    "pixels": (
        Loss("cross_entropy", ignore_index=255, class_weights=WEIGHTS),
        (2, 3, 6, 8),
        SOME_IGNORED.astype(np.uint8),
        lambda y, t: F.cross_entropy(y, t.long(), torch.tensor(WEIGHTS), ignore_index=255),
    ),
    "small logits": (Loss("cross_entropy"), (2, 3, 3, 2), IDS, lambda y, t: F.cross_entropy(up(y), t)),
    "small probabilities": (
        Loss("cross_entropy", logits=False),
        (2, 3, 3, 2),
        IDS,
        lambda y, t: F.nll_loss(up(y).log(), t),
    ),
    "focal": (  # MONAI also divides by the number of classes
        Loss("focal", gamma=1.5, alpha=0.25),
        (2, 3, 3, 4),
        IDS[:, None],
        lambda y, t: 3 * FocalLoss(to_onehot_y=True, use_softmax=True, gamma=1.5, alpha=0.25)(up(y), t),
    ),
    "focal with no focus": (
        Loss("focal", gamma=0, ignore_index=255, class_weights=WEIGHTS),
        (2, 3, 6, 8),
        SOME_IGNORED,
        lambda y, t: F.cross_entropy(y, t, torch.tensor(WEIGHTS), ignore_index=255),
    ),
    "focal of a mask": (Loss("focal", alpha=0.25), (2, 1, 6, 8), IDS[:, None] // 2, FocalLoss(alpha=0.25)),
    "soft labels": (
        Loss("cross_entropy", class_weights=WEIGHTS),
        (2, 3, 6, 8),
        SHARES / SHARES.sum(1, keepdims=True),
        lambda y, t: F.cross_entropy(y, t, torch.tensor(WEIGHTS)),
    ),
    "binary": (Loss("binary_cross_entropy"), (2, 3, 6, 8), SHARES, F.binary_cross_entropy_with_logits),
    "binary of a mask": (
        Loss("binary_cross_entropy"),
        (2, 1, 3, 4),
        IDS > 0,
        lambda y, t: F.binary_cross_entropy_with_logits(up(y), t[:, None].float()),
    ),
    "dice": (
        Loss("dice", include_background=False),
        (2, 3, 6, 8),
        IDS[:, None],
        DiceLoss(include_background=False, to_onehot_y=True, softmax=True),
    ),
    "binary dice": (Loss("dice"), (2, 1, 6, 8), IDS[:, None] // 2, DiceLoss(sigmoid=True)),
    "mse": (Loss("mse", weight=3), (2, 3, 6, 8), SHARES, lambda y, t: 3 * F.mse_loss(y, t)),
    "l1 with ties": (Loss("l1"), (2, 3, 6, 8), np.maximum(noise(2, 3, 6, 8), 0), F.l1_loss),
}


def value_and_gradient(term, y, label):
    def total(y):
        return losses.total([term], {"y": y}, {"label:t": jax.numpy.asarray(label)})

    with x64():
        return jax.jit(jax.value_and_grad(total))(y)


@pytest.mark.parametrize(("loss", "shape", "label", "theirs"), CASES.values(), ids=CASES)
def test_a_loss_and_its_gradient(loss, shape, label, theirs):
    y = np.abs(noise(*shape)) + 0.1 if loss.logits is False else noise(*shape)
    value, gradient = value_and_gradient(Term(loss, "y", "t", resizes=True), y, label)
    (expected := theirs(tensor := torch.tensor(y, requires_grad=True), torch.tensor(label))).backward()
    assert_matches(value, expected.detach().numpy())
    assert_matches(gradient * y.size, tensor.grad.numpy() * y.size)


def test_probabilities_and_classes_on_the_last_axis():
    term = Term(Loss("binary_cross_entropy", logits=False), "y", "t")
    shares, label = np.float32([[0, 0.25, 1]]), np.float32([[1, 1, 1]])
    expected = F.binary_cross_entropy(torch.tensor(shares), torch.tensor(label))
    assert_matches(value_and_gradient(term, shares, label)[0], expected.numpy())
    y, term = noise(2, 6, 3), Term(Loss("cross_entropy"), "y", "t", class_axis=-1)
    expected = F.cross_entropy(torch.tensor(y).flatten(0, 1), torch.tensor(IDS[..., 0]).flatten())
    assert_matches(value_and_gradient(term, y, IDS[..., 0])[0], expected.numpy())


@pytest.mark.parametrize("label", [np.array([0, 1]), np.float32([[1, 0], [0, 1]])])
def test_focal_loss_has_a_gradient_where_the_model_is_sure(label):
    y = np.float32([[200, -200], [200, -200]])
    value, gradient = value_and_gradient(Term(Loss("focal", gamma=0.5), "y", "t"), y, label)
    assert value == (200 if label.ndim == 1 else 100)
    assert_matches(gradient, np.float32([[0, 0], [1, -1]]) / (2 if label.ndim == 1 else 4))


def test_a_batch_that_is_all_ignored_teaches_nothing():
    value, gradient = value_and_gradient(Term(Loss("cross_entropy"), "y", "t"), noise(2, 3), np.full(2, -100))
    assert (value, np.abs(gradient).max()) == (0, 0)


def test_metrics():
    y, counted = noise(2, 3, 6, 8), SOME_IGNORED != 255
    said, term = y.argmax(1), Term(Loss("cross_entropy", ignore_index=255), "y", "t")

    def figures(term, label):
        return metrics.figures(
            jax.device_get(jax.jit(lambda *a: metrics.counts([term], *a))({"y": y}, {"label:t": label}))
        )

    overlaps = [
        ((said == c) & (c == IDS))[counted].sum() / ((said == c) | (c == IDS))[counted].sum()
        for c in range(3)
    ]
    found = figures(term, SOME_IGNORED)
    assert [found["accuracy"], found["mean_iou"]] == pytest.approx(
        [(said == IDS)[counted].mean(), np.mean(overlaps)]
    )
    found = figures(Term(Loss("l1"), "y", "t", peak=(2.0,)), SHARES)
    assert found["psnr"] == pytest.approx(10 * np.log10(4 / np.mean((y - SHARES) ** 2)), rel=1e-5)


@pytest.mark.parametrize("name", ["cosine", "linear"])
def test_schedules(name):
    recipe = Recipe("m", "d", optimizer=Optimizer(lr=0.5), schedule=Schedule(name, warmup=4, final_lr=0.1))
    optimizer, schedulers = torch.optim.SGD([torch.zeros(1)], 0.5), torch.optim.lr_scheduler
    warm = schedulers.LinearLR(optimizer, 1 / 4, total_iters=3)
    decay = (
        schedulers.CosineAnnealingLR(optimizer, 8, 0.1)
        if name == "cosine"
        else schedulers.LinearLR(optimizer, 1, 0.2, 8)
    )
    scheduler = schedulers.SequentialLR(optimizer, [warm, decay], [4])
    for step in range(12):
        assert optimizers.rates(recipe, step, 12) == pytest.approx(scheduler.get_last_lr())
        optimizer.step()
        scheduler.step()

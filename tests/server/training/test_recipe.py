"""A training job's short forms and refusals, and the form in which it is stored."""

import json
from dataclasses import asdict

import pytest

from tapwise_export.format.validation import validate
from tapwise_lowering.errors import InputError
from tapwise_server.training.recipe import (
    Augment,
    EarlyStop,
    Ema,
    Group,
    Head,
    Loss,
    Optimizer,
    Recipe,
    Schedule,
)

LEAST = {"model": "m", "dataset": "d", "steps": 1}
SHORT_FORMS = [
    ({"loss": "CE + Dice"}, {"loss": (Loss("cross_entropy"), Loss("dice"))}),
    ({"loss": {"name": "MAE", "weight": "2", "output": None}}, {"loss": (Loss("l1", 2),)}),
    ({"loss": ["BCE-with-logits", {"name": "mse"}]}, {"loss": (Loss("binary_cross_entropy"), Loss("mse"))}),
    (
        {"optimizer": "SGD", "schedule": "Cosine"},
        {"optimizer": Optimizer("sgd"), "schedule": Schedule("cosine")},
    ),
    ({"optimizer": {"lr": "1e-2", "eps": None}}, {"optimizer": Optimizer(lr=0.01)}),
    ({"precision": "bfloat16", "metric": "mIoU"}, {"precision": "bf16", "metric": "mean_iou"}),
    (
        {"mode": "Eval", "keep": "BEST", "freeze": "Head"},
        {"mode": "eval", "keep": "best", "freeze": ("Head",)},
    ),
    ({"augment": {"flip": True, "crop": 8}}, {"augment": Augment((8,), ("horizontal",))}),
    ({"augment": {"flip": "Vertical", "crop": [8, "4"]}}, {"augment": Augment((8, 4), ("vertical",))}),
    ({"augment": {"flip": False, "crop": None}, "batch_size": None, "loss": None}, {}),
    ({"early_stop": 3}, {"early_stop": EarlyStop(3), "keep": "best"}),
    ({"early_stop": {}, "keep": None}, {"early_stop": EarlyStop(), "keep": "best"}),
    ({"early_stop": True, "keep": "last"}, {"early_stop": EarlyStop()}),
    ({"early_stop": False, "ema": False, "head": None}, {}),
    ({"ema": "9e-1", "publish": "If better"}, {"ema": Ema(0.9), "publish": "if_better"}),
    ({"head": {"classes": ["007", 7, "Road"]}}, {"head": Head(("007", "7", "Road"))}),
    ({"head": "road, a car"}, {"head": Head(("road", "a car"))}),
    ({"freeze": [0, "1.bias"]}, {"freeze": ("0", "1.bias")}),
    ({"head": ["a"]}, {"head": Head(("a",))}),
    (
        {"optimizer": {"groups": {"match": "encoder", "lr": "1e-4"}}},
        {"optimizer": Optimizer(groups=(Group(("encoder",), 1e-4),))},
    ),
    ({"validation": " .25"}, {"validation": 0.25}),
    ({"validation": "025"}, {"validation": "025"}),
]
REFUSALS = [
    ({"model": None}, "model is missing"),
    ({"steps": None}, "give either `steps` or `epochs`"),
    ({"steps": True}, "steps: should not be true or false, got True"),
    ({"lr": 1}, "lr is not a known field. Did you mean 'optimizer.lr'?"),
    ({"augment": {"flips": True}}, "augment.flips is not a known field. Did you mean 'flip'?"),
    ({"augment": {"crop": True}}, "augment.crop: should not be true or false, got True"),
    ({"augment": "flip"}, "augment: should be a JSON object, got 'flip'"),
    ({"loss": {"name": "mse", "weight": 0}}, "loss.0.weight: should be greater than 0, got 0"),
    ({"loss": ["mse"] * 17}, "at most 16 items"),
    ({"optimizer": "lion"}, "optimizer.name: should be 'sgd', 'adam' or 'adamw', got 'lion'"),
    ({"optimizer": {"name": "sgd", "eps": 1}}, "optimizer.eps: sgd has no such setting"),
    ({"optimizer": {"name": "sgd", "nesterov": True}}, "optimizer.nesterov needs a momentum above 0"),
    ({"optimizer": {"betas": [0.9, 1]}}, "optimizer.betas.1: should be less than 1, got 1"),
    ({"optimizer": {"groups": [{"lr": 1}]}}, "optimizer.groups.0.match is missing"),
    ({"schedule": {"name": "cosine", "power": 2}}, "schedule.power: cosine has no such setting"),
    ({"early_stop": {"patience": 0}}, "early_stop.patience: should be greater than or equal to 1"),
    ({"ema": 1}, "ema.decay: should be less than 1"),
    ({"head": 3}, "head.classes: should be a valid list, got 3"),
    ({"head": "a,b", "publish": "if_better"}, "the parent does not have the classes of `head`"),
    ({"hosts": 0}, "hosts: should be greater than or equal to 1"),
    ({"validation": 1.5}, "validation: a share lies between 0 and 1, got 1.5"),
]


@pytest.mark.parametrize(("written", "meant"), SHORT_FORMS)
def test_a_short_form_means_the_same_in_the_server_and_in_the_worker(written, meant):
    recipe = validate(Recipe, LEAST | written)
    assert recipe == Recipe(**LEAST, **meant)
    assert validate(Recipe, json.loads(json.dumps(asdict(recipe)))) == recipe


@pytest.mark.parametrize(("written", "message"), REFUSALS)
def test_a_refusal_names_the_field(written, message):
    with pytest.raises(InputError) as caught:
        validate(Recipe, LEAST | written)
    assert message in str(caught.value)

"""A training job, as the API checks and documents it and as the worker runs it.

pydantic reads the fields' metadata and validators, which also take the short forms that people write.
"""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, field_validator, model_validator

from tapwise_lowering.errors import InputError
from tapwise_server.datasets.options import Augment, Inputs
from tapwise_server.datasets.sections import Section, Several, about

T = TypeVar("T")
MAX_STEPS = 10**9
MAX_HOSTS = 256
_SYNONYMS = {
    **dict.fromkeys(("ce", "crossentropy"), "cross_entropy"),
    **dict.fromkeys(("bce", "bce_with_logits", "binary_crossentropy"), "binary_cross_entropy"),
    "mae": "l1",
    "bfloat16": "bf16",
    "miou": "mean_iou",
    "mean_dice": "dice",
    "polynomial": "poly",
}


def _canonical(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    word = re.sub(r"[-\s]", "_", value.strip().lower())
    return _SYNONYMS.get(word, word)


_Word = Annotated[T, BeforeValidator(_canonical)]
"""In any case, or by a synonym."""
_Named = Annotated[T, BeforeValidator(lambda value: {"name": value} if isinstance(value, str) else value)]
"""A section, or only its name."""
_Beta = Annotated[float, Field(ge=0, lt=1)]
_Name = Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)]
"""YAML reads a class or a module that is named 0 as a number."""


def _or_only(name: str) -> BeforeValidator:
    """A section, or only the value of its field `name`. `true` takes its defaults, and `false` is none."""

    def section(value: Any) -> Any:
        if isinstance(value, bool):
            return {} if value else None
        return {name: value} if isinstance(value, int | float | str | list) else value

    return BeforeValidator(section)


def _refuse_changed(section: Any, *names: str) -> None:
    """Of the fields that mean nothing to the kind that the section names."""
    for name in names:
        if getattr(section, name) != getattr(type(section), name):
            raise InputError(f"{type(section).__name__.lower()}.{name}: {section.name} has no such setting")


@dataclass(frozen=True)
class Loss(Section):
    name: _Word[Literal["cross_entropy", "binary_cross_entropy", "dice", "focal", "mse", "l1", "model"]]
    weight: float = about(1.0, "In the sum of the losses.", gt=0)
    output: str | None = about(None, "Default: the processing's, or the first; for `model`, `loss`.")
    label: str | None = about(None, "Its column, if not the job's.")
    ignore_index: int | None = about(
        None, "A label that does not count. Default: -100.", ge=-(2**31), lt=2**31
    )
    class_weights: tuple[float, ...] | None = about(None, "For cross-entropy and Dice: one for each class.")
    include_background: bool = about(True, "For Dice: whether class 0 counts.")
    class_axis: Literal[1, -1] | None = about(
        None, "Of the output. Default: by the processing, or the shapes."
    )
    logits: bool | None = about(None, "False if the output is probabilities. Default: the processing's.")
    gamma: float = about(2.0, "For focal loss: how much less an easy case counts.", ge=0)
    alpha: float | None = about(None, "For focal loss: the foreground's share of the weight.", ge=0, le=1)


@dataclass(frozen=True)
class Group(Section):
    """Parameters with a rate or a weight decay of their own."""

    match: Several[_Name] = field(
        metadata={
            "description": "Modules, or patterns such as `*.bias`.",
            "min_length": 1,
            "max_length": 1000,
        }
    )
    lr: float | None = about(None, "Default: the optimiser's.", ge=0)
    weight_decay: float | None = about(None, "Default: the optimiser's.", ge=0)


@dataclass(frozen=True)
class Optimizer(Section):
    name: _Word[Literal["sgd", "adam", "adamw"]] = "adamw"
    lr: float = field(default=1e-3, metadata={"ge": 0})
    weight_decay: float | None = about(None, "Default: 0.01 for AdamW, and otherwise 0.", ge=0)
    momentum: float = about(0.0, "For SGD.", ge=0, lt=1)
    nesterov: bool = about(False, "For SGD.")
    betas: tuple[_Beta, _Beta] = about((0.9, 0.999), "For Adam and AdamW.")
    eps: float = about(1e-8, "For Adam and AdamW.", gt=0)
    groups: Several[Group] = about((), "A parameter belongs to the first that matches it.", max_length=256)

    @model_validator(mode="after")
    def _check(self) -> Self:
        foreign = ("betas", "eps") if self.name == "sgd" else ("momentum", "nesterov")
        _refuse_changed(self, *foreign)
        if self.nesterov and not self.momentum:
            raise InputError("optimizer.nesterov needs a momentum above 0")
        return self


@dataclass(frozen=True)
class Schedule(Section):
    name: _Word[Literal["constant", "cosine", "linear", "poly"]] = "constant"
    warmup: int = about(0, "Steps over which the rate rises.", ge=0, le=MAX_STEPS)
    final_lr: float = about(0.0, "Where cosine, linear and poly end.", ge=0)
    power: float = about(0.9, "For poly.", gt=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name != "poly":
            _refuse_changed(self, "power")
        return self


@dataclass(frozen=True)
class EarlyStop(Section):
    patience: int = about(5, "Validations in a row with no gain, after which the job ends.", ge=1)
    min_delta: float = about(0.0, "A gain must be larger than this.", ge=0)


@dataclass(frozen=True)
class Ema(Section):
    decay: float = about(0.999, "The share of the average that each step keeps.", gt=0, lt=1)


@dataclass(frozen=True)
class Head(Section):
    classes: tuple[_Name, ...] = field(metadata={"description": "Their names, in the order of their ids."})

    @field_validator("classes", mode="before")
    @classmethod
    def _split_text(cls, classes: Any) -> Any:
        return [name.strip() for name in classes.split(",")] if isinstance(classes, str) else classes


@dataclass(frozen=True)
class Recipe(Section):
    model: str
    dataset: str
    version: int | str | None = about(None, "A number or an alias. Default: the latest.")
    label: str | None = about(None, "The column to learn, or the folder or pattern of the label files.")
    input: Inputs | None = about(
        None, "The folder or pattern of the input files; a list for channels, a mapping for several inputs."
    )
    skip_unpaired: bool = about(False, "Leave out files that have no partner, instead of refusing them.")
    classes: dict[str, int | str] | None = about(
        None, "A mask's value or colour, or a folder's name → a class id, a class name or `ignore`."
    )
    head: Annotated[Head | None, _or_only("classes")] = about(
        None, "New classes. The model's last layers are made afresh for them."
    )
    loss: Several[_Named[Loss]] = about(
        (), "A name, one loss or a list. Default: by the processing's kind.", max_length=16
    )
    optimizer: _Named[Optimizer] = about(Optimizer(), "A name will do.")
    schedule: _Named[Schedule] = about(Schedule(), "A name will do.")
    steps: int | None = about(None, "Of the optimiser. Give this or `epochs`.", ge=1, le=MAX_STEPS)
    epochs: int | None = field(default=None, metadata={"ge": 1, "le": MAX_STEPS})
    batch_size: int = field(default=8, metadata={"ge": 1, "le": 1 << 20})
    accumulate: int = about(1, "Batches to a step.", ge=1, le=1 << 16)
    clip_norm: float | None = about(None, "As torch's clip_grad_norm_.", gt=0)
    clip_value: float | None = about(None, "As torch's clip_grad_value_.", gt=0)
    ema: Annotated[Ema | None, _or_only("decay")] = about(
        None, "Validate and publish an exponential average of the weights. Its decay will do."
    )
    freeze: Several[_Name] = about((), "Modules, or patterns such as `encoder.*.bias`.", max_length=1000)
    freeze_batch_norm: bool = about(False, "Use its stored statistics, and leave them.")
    mode: _Word[Literal["train", "eval"]] = about("train", "`eval` trains the inference graph.")
    precision: _Word[Literal["full", "tf32", "bf16", "fp16"]] = about(
        "full", "Of products. Weights stay float32. With fp16 the loss is scaled."
    )
    augment: Augment = Augment()
    shuffle: bool = True
    seed: int = field(default=0, metadata={"ge": 0, "lt": 2**63})
    validation: str | float | None = about(None, "A dataset's id, or the share of rows to hold out.")
    validate_every: int | None = about(None, "Steps. Default: an epoch, or a twentieth of the job.", ge=1)
    keep: _Word[Literal["last", "best"]] = about(
        "last", "The checkpoint that becomes the new version. With `early_stop`, the default is `best`."
    )
    metric: _Word[Literal["loss", "accuracy", "mean_iou", "dice", "psnr"]] = about(
        "loss", "What `best`, `early_stop` and `if_better` go by."
    )
    early_stop: Annotated[EarlyStop | None, _or_only("patience")] = about(None, "Its patience will do.")
    publish: _Word[Literal["latest", "candidate", "if_better"]] = about(
        "latest", "Whether the model's bare name then means the new version."
    )
    checkpoint_every: int | None = about(None, "Steps. Default: once a minute.", ge=1)
    device: str | None = about(
        None,
        "`cpu`, `cuda`, `tpu` or a model such as `cuda:h100`. Default: `cuda` on a GPU server, else `cpu`.",
    )
    devices: int | None = about(
        None, "How many cards share a batch. Default: all that are free.", ge=1, le=1024
    )
    hosts: int = about(1, "How many workers run the job together.", ge=1, le=MAX_HOSTS)
    device_memory: float | None = about(None, "Its share of each GPU. Default: what is free.", gt=0, le=1)
    compile_only: bool = about(False, "Only compile the step, with no device, to learn whether it fits.")

    @model_validator(mode="before")
    @classmethod
    def _early_stop_keeps_the_best(cls, given: Any) -> Any:
        stops = isinstance(given, dict) and given.get("early_stop") not in (None, False)
        return given | {"keep": "best"} if stops and given.get("keep") is None else given

    @field_validator("loss", mode="before")
    @classmethod
    def _split_sum(cls, loss: Any) -> Any:
        return loss.split("+") if isinstance(loss, str) else loss

    @field_validator("validation")
    @classmethod
    def _dataset_or_share(cls, given: str | float | None) -> str | float | None:
        value = float(given) if isinstance(given, str) and re.fullmatch(r"\s*0?\.\d+\s*", given) else given
        if isinstance(value, float) and not 0 < value < 1:
            raise ValueError("a share lies between 0 and 1")
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise InputError("give either `steps` or `epochs`")
        if self.head and self.publish == "if_better":
            raise InputError(
                "`publish: if_better` compares the new version with its parent, and the parent "
                "does not have the classes of `head`. Use `publish: candidate`."
            )
        return self

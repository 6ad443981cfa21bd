"""A training job, as the API checks and documents it and as the worker runs it.

pydantic reads the fields' metadata and validators, which also take the short forms that people write.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from tapwise_lowering.errors import InputError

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
_Several = Annotated[tuple[T, ...], BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [v])]
"""A list, or one value alone."""
_Named = Annotated[T, BeforeValidator(lambda value: {"name": value} if isinstance(value, str) else value)]
"""A section, or only its name."""
_Beta = Annotated[float, Field(ge=0, lt=1)]
_ClassName = Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)]


def _or_only(name: str) -> BeforeValidator:
    """A section, or only the value of its field `name`. `true` takes its defaults, and `false` is none."""

    def section(value: Any) -> Any:
        if isinstance(value, bool):
            return {} if value else None
        return {name: value} if isinstance(value, int | float | str | list) else value

    return BeforeValidator(section)


class _Section:
    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """An empty value, as YAML allows, means the default."""
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given

    def _refuse_changed(self, section: str, kind: str, *names: str) -> None:
        """Of the fields that mean nothing to this `kind` of the section."""
        for name in names:
            if getattr(self, name) != getattr(type(self), name):
                raise InputError(f"{section}.{name}: {kind} has no such setting")


def _about(default: T, description: str, **bounds: Any) -> T:
    return field(default=default, metadata={"description": description, **bounds})


@dataclass(frozen=True)
class Loss(_Section):
    name: _Word[Literal["cross_entropy", "binary_cross_entropy", "dice", "focal", "mse", "l1", "model"]]
    weight: float = _about(1.0, "In the sum of the losses.", gt=0)
    output: str | None = _about(None, "Default: the processing's, or the first; for `model`, `loss`.")
    label: str | None = _about(None, "Its column, if not the job's.")
    ignore_index: int | None = _about(
        None, "A label that does not count. Default: -100.", ge=-(2**31), lt=2**31
    )
    class_weights: tuple[float, ...] | None = _about(None, "For cross-entropy and Dice: one for each class.")
    include_background: bool = _about(True, "For Dice: whether class 0 counts.")
    class_axis: Literal[1, -1] | None = _about(
        None, "Of the output. Default: by the processing, or the shapes."
    )
    logits: bool | None = _about(None, "False if the output is probabilities. Default: the processing's.")
    gamma: float = _about(2.0, "For focal loss: how much less an easy case counts.", ge=0)
    alpha: float | None = _about(None, "For focal loss: the foreground's share of the weight.", ge=0, le=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name != "focal":
            self._refuse_changed("loss", self.name, "gamma", "alpha")
        return self


@dataclass(frozen=True)
class Group(_Section):
    """Parameters with a rate or a weight decay of their own."""

    match: _Several[str] = field(
        metadata={
            "description": "Modules, or patterns such as `*.bias`.",
            "min_length": 1,
            "max_length": 1000,
        }
    )
    lr: float | None = _about(None, "Default: the optimiser's.", ge=0)
    weight_decay: float | None = _about(None, "Default: the optimiser's.", ge=0)


@dataclass(frozen=True)
class Optimizer(_Section):
    name: _Word[Literal["sgd", "adam", "adamw"]] = "adamw"
    lr: float = field(default=1e-3, metadata={"ge": 0})
    weight_decay: float | None = _about(None, "Default: 0.01 for AdamW, and otherwise 0.", ge=0)
    momentum: float = _about(0.0, "For SGD.", ge=0, lt=1)
    nesterov: bool = _about(False, "For SGD.")
    betas: tuple[_Beta, _Beta] = _about((0.9, 0.999), "For Adam and AdamW.")
    eps: float = _about(1e-8, "For Adam and AdamW.", gt=0)
    groups: _Several[Group] = _about((), "A parameter belongs to the first that matches it.", max_length=256)

    @model_validator(mode="after")
    def _check(self) -> Self:
        foreign = ("betas", "eps") if self.name == "sgd" else ("momentum", "nesterov")
        self._refuse_changed("optimizer", self.name, *foreign)
        if self.nesterov and not self.momentum:
            raise InputError("optimizer.nesterov needs a momentum above 0")
        return self


@dataclass(frozen=True)
class Schedule(_Section):
    name: _Word[Literal["constant", "cosine", "linear", "poly"]] = "constant"
    warmup: int = _about(0, "Steps over which the rate rises.", ge=0, le=MAX_STEPS)
    final_lr: float = _about(0.0, "Where cosine, linear and poly end.", ge=0)
    power: float = _about(0.9, "For poly.", gt=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name != "poly":
            self._refuse_changed("schedule", self.name, "power")
        return self


@dataclass(frozen=True)
class EarlyStop(_Section):
    patience: int = _about(5, "Validations in a row with no gain, after which the job ends.", ge=1)
    min_delta: float = _about(0.0, "A gain must be larger than this.", ge=0)


@dataclass(frozen=True)
class Ema(_Section):
    decay: float = _about(0.999, "The share of the average that each step keeps.", gt=0, lt=1)


@dataclass(frozen=True)
class Head(_Section):
    classes: tuple[_ClassName, ...] = field(
        metadata={"description": "Their names, in order.", "min_length": 1, "max_length": 100_000}
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all(name.strip() for name in self.classes):
            raise InputError("head.classes: a name is empty")
        name, count = Counter(self.classes).most_common(1)[0]
        if count > 1:
            raise InputError(f"head.classes: {name[:80]!r} is given {count} times")
        return self


@dataclass(frozen=True)
class Augment(_Section):
    crop: _Several[int] | None = _about(None, "The size of a random crop: one side, or each.")
    flip: _Several[_Word[Literal["horizontal", "vertical", "depth"]]] = _about(
        (), "Each is taken half the time."
    )

    @field_validator("flip", mode="before")
    @classmethod
    def _true_is_horizontal(cls, flip: Any) -> Any:
        return ["horizontal"] * flip if isinstance(flip, bool) else flip


@dataclass(frozen=True)
class Recipe(_Section):
    model: str
    dataset: str
    version: int | str | None = _about(None, "A number or an alias. Default: the latest.")
    label: str | None = _about(None, "The column to learn, or the folder of masks or target images.")
    input: str | None = _about(None, "The folder of input files, if its name is not a usual one.")
    classes: dict[str, int | str] | None = _about(
        None, "A mask's value or colour, or a folder's name → a class id, a class name or `ignore`."
    )
    head: Annotated[Head | None, _or_only("classes")] = _about(
        None, "New classes. The model's last layers are made afresh for them."
    )
    loss: _Several[_Named[Loss]] = _about(
        (), "A name, one loss or a list. Default: by the processing's kind.", max_length=16
    )
    optimizer: _Named[Optimizer] = _about(Optimizer(), "A name will do.")
    schedule: _Named[Schedule] = _about(Schedule(), "A name will do.")
    steps: int | None = _about(None, "Of the optimiser. Give this or `epochs`.", ge=1, le=MAX_STEPS)
    epochs: int | None = field(default=None, metadata={"ge": 1, "le": MAX_STEPS})
    batch_size: int = field(default=8, metadata={"ge": 1, "le": 1 << 20})
    accumulate: int = _about(1, "Batches to a step.", ge=1, le=1 << 16)
    clip_norm: float | None = _about(None, "As torch's clip_grad_norm_.", gt=0)
    clip_value: float | None = _about(None, "As torch's clip_grad_value_.", gt=0)
    ema: Annotated[Ema | None, _or_only("decay")] = _about(
        None, "Validate and publish an exponential average of the weights. Its decay will do."
    )
    freeze: _Several[str] = _about((), "Modules, or patterns such as `encoder.*.bias`.", max_length=1000)
    freeze_batch_norm: bool = _about(False, "Use its stored statistics, and leave them.")
    mode: _Word[Literal["train", "eval"]] = _about("train", "`eval` trains the inference graph.")
    precision: _Word[Literal["full", "tf32", "bf16", "fp16"]] = _about(
        "full", "Of products. Weights stay float32. With fp16 the loss is scaled."
    )
    augment: Augment = Augment()
    shuffle: bool = True
    seed: int = field(default=0, metadata={"ge": 0, "lt": 2**63})
    validation: str | float | None = _about(None, "A dataset's id, or the share of rows to hold out.")
    validate_every: int | None = _about(None, "Steps. Default: an epoch, or a twentieth of the job.", ge=1)
    keep: _Word[Literal["last", "best"]] = _about(
        "last", "The checkpoint that becomes the new version. With `early_stop`, the default is `best`."
    )
    metric: _Word[Literal["loss", "accuracy", "mean_iou", "dice", "psnr"]] = _about(
        "loss", "What `best`, `early_stop` and `if_better` go by."
    )
    early_stop: Annotated[EarlyStop | None, _or_only("patience")] = _about(None, "Its patience will do.")
    publish: _Word[Literal["latest", "candidate", "if_better"]] = _about(
        "latest", "Whether the model's bare name then means the new version."
    )
    checkpoint_every: int | None = _about(None, "Steps. Default: once a minute.", ge=1)
    device: str | None = _about(
        None,
        "`cpu`, `cuda`, `tpu` or a model such as `cuda:h100`. Default: `cuda` on a GPU server, else `cpu`.",
    )
    devices: int | None = _about(
        None, "How many cards share a batch. Default: all that are free.", ge=1, le=1024
    )
    hosts: int = _about(1, "How many workers run the job together.", ge=1, le=MAX_HOSTS)
    device_memory: float | None = _about(None, "Its share of each GPU. Default: what is free.", gt=0, le=1)
    compile_only: bool = _about(False, "Only compile the step, with no device, to learn whether it fits.")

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
        return self

"""What a user may say about an evaluation, as a job's fields or as the command's options."""

from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, field_validator, model_validator

from tapwise_lowering.errors import InputError
from tapwise_server.datasets import batches
from tapwise_server.datasets.options import Inputs

MAX_WORST = 1000
_SPLITS = {"val": "validation", "valid": "validation", "training": "train", "testing": "test"}


class Options(BaseModel, extra="forbid", allow_inf_nan=False):
    split: Literal["train", "validation", "test", "all"] | None = Field(
        None, description="Default: validation if the dataset has it, otherwise test, otherwise all."
    )
    holdout: float | None = Field(
        None, gt=0, lt=1, description="Instead, the rows that a training job with this `validation` held out."
    )
    seed: int = Field(0, ge=0, lt=2**63, strict=True, description="For `holdout`: that training job's seed.")
    input: Inputs | None = Field(None, description="The folder or pattern of the input files.")
    label: str | None = Field(None, description="The folder or pattern of the labels, or their column.")
    classes: dict[str, int | str] | None = Field(
        None, description="A mask's value or colour, or a folder's name → a class id, a name or `ignore`."
    )
    ignore_index: int | None = Field(
        None, ge=-(2**31), lt=2**31, strict=True, description="A label that does not count."
    )
    skip_unpaired: bool = Field(False, description="Leave out the files that have no partner.")
    task: Literal["classes", "mask", "depth", "image", "regression"] | None = Field(
        None, description="For tensors. Default: by the model's processing, or by the label's type and shape."
    )
    output: str | None = Field(None, description="For tensors. Default: the processing's, or the first.")
    class_axis: Literal[1, -1] | None = Field(
        None, description="For tensors, where the shapes leave it open."
    )
    top_k: int = Field(5, ge=2, strict=True, description="For a classifier's top-k accuracy.")
    data_range: float | None = Field(
        None, gt=0, description="For PSNR and SSIM of floats: white minus black."
    )
    align: Literal["median", "disparity"] | None = Field(
        None, description="For relative depth: scale it by the medians, or fit it to inverse depth."
    )
    worst: int = Field(10, ge=0, le=MAX_WORST, strict=True, description="How many files to name.")

    @field_validator("split", mode="before")
    @classmethod
    def _usual_name(cls, split: object) -> object:
        return _SPLITS.get(word := split.strip().lower(), word) if isinstance(split, str) else split

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.holdout and self.split:
            raise InputError("give either `split` or `holdout`")
        return self

    def refuse(self, *names: str, reason: str) -> None:
        """An option that would have no effect is an error."""
        for name in names:
            if getattr(self, name) != Options.model_fields[name].default:
                raise InputError(f"{name}: {reason}")

    def held_out(self, count: int) -> tuple[str, NDArray[np.int64]]:
        """The name of `holdout` as a split, and which of `count` training rows it has."""
        assert self.holdout is not None
        return f"holdout {self.holdout:g}, seed {self.seed}", batches.held_out(
            count, self.holdout, self.seed
        )[1]

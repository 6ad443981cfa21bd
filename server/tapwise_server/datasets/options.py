"""The fields of a job that say which files to read, and how to augment them."""

# ruff: noqa: RUF009  # `about` makes a field

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, field_validator

from tapwise_server.datasets.sections import Section, Several, about

Inputs: TypeAlias = str | tuple[str, ...] | dict[str, str | tuple[str, ...]]
"""A folder or a pattern; a list with one for each channel; or either of those for each input, by name."""
_Flip = Annotated[
    Literal["horizontal", "vertical", "depth"],
    BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value),
]


@dataclass(frozen=True)
class Augment(Section):
    crop: Several[int] | None = about(None, "The size of a random crop: one side, or each.")
    flip: Several[_Flip] = about((), "Each is taken half the time.")

    @field_validator("flip", mode="before")
    @classmethod
    def _true_is_horizontal(cls, flip: Any) -> Any:
        return ["horizontal"] * flip if isinstance(flip, bool) else flip

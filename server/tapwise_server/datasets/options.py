"""The fields of a job that say which files to read, and how to augment them."""

# ruff: noqa: RUF009  # `about` makes a field

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, field_validator

from tapwise_server.datasets.sections import Section, Several, about

MAX_ZOOM = 16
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
    scale: Several[float] | None = about(None, "The least and the greatest zoom, such as [0.5, 2.0].")
    rotate: float = about(0.0, "The greatest angle, in degrees either way.", ge=0, le=180)
    color: float = about(0.0, "Brightness, contrast and saturation change by up to this share.", ge=0, le=1)
    intensity: float = about(0.0, "Each channel is scaled and shifted by up to this share.", ge=0, le=1)
    foreground: float = about(0.0, "The share of crops that are centred on a labelled object.", ge=0, le=1)

    @property
    def warps(self) -> bool:
        return bool(self.scale or self.rotate)

    @field_validator("scale")
    @classmethod
    def _is_range(cls, scale: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if scale is not None and not (len(scale) == 2 and 1 / MAX_ZOOM <= scale[0] <= scale[1] <= MAX_ZOOM):
            raise ValueError(f"expected [least, greatest], each from 1/{MAX_ZOOM} to {MAX_ZOOM}")
        return scale

    @field_validator("flip", mode="before")
    @classmethod
    def _true_is_horizontal(cls, flip: Any) -> Any:
        return ["horizontal"] * flip if isinstance(flip, bool) else flip

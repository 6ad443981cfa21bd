"""What the sections of a job share. pydantic reads the fields' metadata and validators."""

from dataclasses import field
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, ConfigDict, model_validator

T = TypeVar("T")
Several = Annotated[tuple[T, ...], BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [v])]
"""A list, or one value alone."""


class Section:
    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """An empty value, as YAML allows, means the default."""
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


def about(default: T, description: str, **bounds: Any) -> T:
    return field(default=default, metadata={"description": description, **bounds})

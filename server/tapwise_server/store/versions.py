"""A version of a model, and the names by which people refer to one."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from tapwise_lowering.errors import InputError
from tapwise_server.store.database import Internal

LATEST = "latest"
_NAME = re.compile(r"\w([\w .+()-]{0,126}[\w+)-])?")
_ALIAS = re.compile(r"[A-Za-z][\w.-]{0,63}", re.ASCII)


@dataclass(frozen=True)
class Version:
    model: Annotated[str, Field(serialization_alias="name")]
    version: int
    digest: str
    """The manifest's hash, and so that of the whole bundle."""
    graph: Internal[str]
    """Versions with the same one share their executables."""
    files: Internal[dict[str, str]]
    """Each path in the bundle → its hash."""
    size_bytes: int
    sample_sizes: Internal[dict[str, int]]
    shapes: list[dict[str, int]]
    """The sizes that were declared when it was pushed."""
    parent: int | None
    job: str | None
    created_at: float
    promotion: Internal[int | None]
    """Its place in the order in which the model's versions became the latest. A candidate has none."""

    @property
    def is_candidate(self) -> bool:
        return self.promotion is None

    def __str__(self) -> str:
        return f"{self.model}@{self.version}"

    def file(self, path: str) -> str:
        """The name in the store of one of the bundle's files."""
        return stored_name(self.files[path])


def stored_name(digest: str) -> str:
    return f"bundles/{digest}"


def split(reference: str, version: str | int | None = None) -> tuple[str, str | None]:
    """`unet`, `unet@3` or `unet@production` → the name, and the version or alias if there is one."""
    name, at, inline = reference.partition("@")
    if at and version is not None:
        raise InputError(f"{reference!r} already names a version, and {version!r} is given too")
    return name, inline if at else None if version is None else str(version)


def is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def is_alias(alias: str) -> bool:
    return bool(_ALIAS.fullmatch(alias)) and alias != LATEST


def check_name(name: str) -> None:
    if not is_name(name):
        raise InputError(
            f"{name[:140]!r} cannot be a model's name. Use up to 128 letters, digits, spaces and "
            "_ . + - ( ). Start with a letter, a digit or _, and do not end with a space, a dot or (."
        )


def check_alias(alias: str) -> None:
    if not is_alias(alias):
        raise InputError(
            f"{alias[:80]!r} cannot be an alias. Use up to 64 letters, digits and _ . -, with a letter "
            f"first; {LATEST!r} is taken."
        )

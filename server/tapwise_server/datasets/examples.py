"""One input with its label, and those of a split."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Example(NamedTuple):
    name: str
    """Its first input file."""
    files: Mapping[str, Sequence[str]]
    """By input."""
    label: str
    """Its label's file, or its class's name."""


class Split(NamedTuple):
    examples: list[Example]
    unpaired: list[str]
    """What is wrong with each file that is in no example."""

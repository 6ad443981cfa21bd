"""The names of a model's new classes, as a user lists them for an export or for a training job."""

import csv
from collections import Counter
from collections.abc import Sequence

from tapwise_lowering.errors import InputError

MAX_CLASSES = 65535
"""A mask stores its class ids in 16 bits."""
MAX_NAME = 256


def parse(given: str | Sequence[str | int], place: str) -> tuple[str, ...]:
    """A list of names, or one line of CSV. `place` is what a message calls the setting."""
    if isinstance(given, str):
        given = next(csv.reader([" ".join(given.splitlines()).strip().rstrip(",")], skipinitialspace=True))
    if not isinstance(given, list | tuple) or any(type(name) not in (str, int) for name in given):
        raise InputError(f"{place}: expected a list of names in the order of their ids, got {given!r:.60}")
    names = tuple(str(name).strip() for name in given)
    if not 1 <= len(names) <= MAX_CLASSES:
        raise InputError(f"{place}: expected from 1 to {MAX_CLASSES} names, got {len(names)}")
    if len(names) == 1 and names[0].isdigit():
        raise InputError(
            f"{place}: expected the classes' names, such as road,car,person, and not their count"
        )
    for number, name in enumerate(names):
        if not 1 <= len(name) <= MAX_NAME:
            raise InputError(f"{place}: the name of class {number} needs from 1 to {MAX_NAME} characters")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{place}: {twice[0]!r} is given twice")
    return names

"""Patterns that select a dataset's files, and the families of files that may play one role."""

import fnmatch
import glob
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tapwise_export.media import formats
from tapwise_lowering.errors import InputError
from tapwise_server.datasets import splits
from tapwise_server.datasets.splits import File

MAX_LENGTH = 500
_FOLDERS, _FAMILIES = 24, 48
"""Only the largest are considered."""
_SAMPLE = 128
_RAREST = 12
"""An ending that fewer than one file in this many have is part of a case's name, and no role."""
_LAST_WORD = re.compile(r"(?:^|[-_. ])[^-_. ]*[^\W\d_][^-_. ]*$")
_LAST_TWO_WORDS = re.compile(r"(?:[-_][^\W\d_]+){2}$")
_FIRST_WORD = re.compile(r"([^\W\d_]+)([-_. \d])")
_LETTERS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


@dataclass(frozen=True, eq=False)
class Family:
    """Files whose paths have something in common, and the pattern that says what."""

    pattern: str
    files: Sequence[File]
    in_folder: bool = False
    """Whether the pattern is a folder's name and no more."""
    is_rest: bool = False
    """Whether the pattern also selects the labels, which were taken out."""

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(file.name for file in self.files)

    @cached_property
    def words(self) -> frozenset[str]:
        """Those in every path: `gt`, `fine`, `label` and `ids`, say."""
        return frozenset.intersection(*self.words_by_file.values())

    @cached_property
    def words_by_file(self) -> dict[str, frozenset[str]]:
        """Of a sample. It is drawn at random, since a case's files take turns in a listing."""
        drawn = random.Random(0).sample(self.files, min(len(self.files), _SAMPLE))
        return {file.name: words_in(stem(file.path)) for file in drawn}

    def without(self, other: "Family") -> "Family":
        return Family(
            self.pattern, [file for file in self.files if file.name not in other.names], is_rest=True
        )


def words_in(text: str) -> frozenset[str]:
    return frozenset(word.lower().removesuffix("s") for word in _LETTERS.findall(text))


def stem(path: str) -> str:
    return formats.split(path)[0]


def select(pattern: str, files: Sequence[File]) -> list[File]:
    """As `fnmatch`, in any case and at any depth. A folder stands for all that it holds."""
    if len(pattern) > MAX_LENGTH:
        raise InputError(f"a pattern has at most {MAX_LENGTH} characters, and this has {len(pattern)}")
    text = pattern.strip().replace("\\", "/").removeprefix("./").rstrip("/")
    start = "" if text.startswith("/") else "*/"
    forms = {text, glob.escape(text), text.replace("**/", "")}  # a folder's own name may hold brackets
    forms |= set(map(splits.generalised, forms))
    matches = re.compile("|".join(fnmatch.translate(f"{start}{form}/*") for form in forms), re.I).match

    def is_match(path: str) -> bool:
        return bool(matches(f"/{path}/") or matches(f"/{splits.generalised(path)}/"))

    # The wrapping folder comes last, since `brain_masks/` would make everything match `*mask*`.
    return [file for file in files if is_match(file.path)] or [file for file in files if is_match(file.name)]


def families(files: Sequence[File]) -> list[Family]:
    """Each folder's files, and those of them that share a word or a suffix. Simpler patterns come first."""
    by_folder = defaultdict[str, list[File]](list)
    for file in files:
        folders = file.folders
        for place in dict.fromkeys([*folders, *("/".join(folders[:end]) for end in (2, 3))]):
            by_folder[place].append(file)
    by_folder.pop("", None)
    in_folders = [Family(glob.escape(place), own, in_folder=True) for place, own in by_folder.items()]
    whole = _largest([Family("*", files), *in_folders], _FOLDERS)
    marks = [{file.name: mark(file.path.rpartition("/")[2]) for file in files} for mark in _MARKS]
    return _largest(
        [*whole, *(part for own in marks for family in whole for part in _parts(family, own))], _FAMILIES
    )


def _largest(found: Sequence[Family], most: int) -> list[Family]:
    distinct: dict[frozenset[str], Family] = {}
    for family in found:
        distinct.setdefault(family.names, family)
    kept = set(sorted(distinct.values(), key=lambda family: -len(family.files))[:most])
    return [family for family in distinct.values() if family in kept]


def _parts(family: Family, marks: dict[str, str | None]) -> Iterator[Family]:
    by_mark = defaultdict[str, list[File]](list)
    for file in family.files:
        if mark := marks[file.name]:
            by_mark[mark].append(file)
    for mark, own in by_mark.items():
        if len(own) * _RAREST >= len(family.files):
            folder = f"{family.pattern}/{'' if mark.startswith('*') else '**/'}" * family.in_folder
            yield Family(folder + mark, own)


def _ending(name: str) -> str | None:
    if found := _LAST_WORD.search(own := stem(name)):
        return "*" * bool(found.start()) + glob.escape(found[0]) + ".*"
    return "*[0-9].*" if own[-1:].isdigit() else None


def _longer_ending(name: str) -> str | None:
    """It tells `a_endo_mask` from `a_endo_color_mask`."""
    found = _LAST_TWO_WORDS.search(stem(name))
    return found and f"*{found[0]}.*"


def _suffix(name: str) -> str | None:
    return f"*{suffix.lower()}" if (suffix := name[len(stem(name)) :]) else None


def _beginning(name: str) -> str | None:
    found = _FIRST_WORD.match(name)
    return found and f"{found[1]}{'[0-9]' if found[2].isdigit() else found[2]}*"


_MARKS: tuple[Callable[[str], str | None], ...] = (_ending, _suffix, _beginning, _longer_ending)

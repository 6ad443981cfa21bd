"""Which file of one set belongs to which of another, by their names alone.

Two names match if they are the same once what all of their own set begin or end with is left out. So
`a_leftImg8bit.png` matches `a_gtFine_labelIds.png`, and `volume-7.nii` matches `segmentation-7.nii`.
Folders count only where the names alone repeat.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

from tapwise_export.media import cases, formats
from tapwise_server.datasets import patterns
from tapwise_server.datasets.splits import shared_start

_PROBES, _AFFIXES, _MODALITIES = 12, 5, 32
_TOKEN = re.compile(r"\d+|[^\W\d_]+|.", re.DOTALL)
_NUMBER = re.compile(r"\d{1,18}")
_MODALITY = re.compile(r"_(\d{4})$")
_DICOM_HEAD = bytes(128) + b"DICM"
"""A dataset lists a file with no known suffix only if it is DICOM."""

_Affixes = tuple[str, str]


class Item(NamedTuple):
    """One case's files in one set: a file, its modalities, or a DICOM series."""

    stem: str
    files: Sequence[str]
    problem: str | None = None


class Match(NamedTuple):
    pairs: list[tuple[Item, Item]]
    alone: tuple[list[Item], list[Item]]
    """Of each side, those with no partner."""
    twins: list[tuple[Item, Item]]
    """Items of one side that have the same name."""

    @property
    def quality(self) -> tuple[int, int]:
        return len(self.pairs), -len(self.alone[0]) - len(self.alone[1]) - len(self.twins)


class _Names:
    def __init__(self, names: Collection[str]) -> None:
        self.all, self.probes = set(names), sorted(set(names))[:: len(set(names)) // _PROBES + 1]

    @cached_property
    def affixes(self) -> list[_Affixes]:
        """Every beginning and ending that they all share, in whole words and numbers."""
        tokens = _TOKEN.findall(self.probes[0])
        start = "".join(shared_start(self.all))
        end = "".join(shared_start([name[::-1] for name in self.all]))[::-1]
        starts = [each for n in range(len(tokens)) if start.startswith(each := "".join(tokens[: n + 1]))]
        ends = [each for n in range(len(tokens)) if end.endswith(each := "".join(tokens[-n - 1 :]))]
        return list(product(["", *starts[-_AFFIXES:]], ["", *ends[-2 * _AFFIXES :]]))


class Side:
    """A set of files, ready to be matched with others."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.items = items
        places = [item.stem.casefold().rpartition("/") for item in items]
        self.folders, self.stems = [place[0] for place in places], [place[2] for place in places]
        self.names = _Names(self.stems)

    @classmethod
    def of(cls, files: Collection[str]) -> "Side":
        return cls([Item(patterns.stem(name), [name]) for name in sorted(files)])

    @cached_property
    def grouped(self) -> "Side | None":
        """As modalities and series, if it can be read so. Serving groups a folder's files the same way."""
        numbers = {number[1] for stem in self.stems if (number := _MODALITY.search(stem))}
        channels = len(numbers) if "0000" in numbers and len(numbers) <= _MODALITIES else 1
        files = [item.files[0] for item in self.items]
        if channels == 1 and not is_dicom(files[0]):
            return None
        found = cases.of_input(files, "", cases.Takes(3, {"": channels}, ""), lambda _: _DICOM_HEAD)
        return Side([Item(case.stem, case.files[""], case.problem) for case in found]) if found else None

    @property
    def repeats(self) -> bool:
        return len(self.names.all) < len(self.items)


def match(inputs: Side, labels: Side) -> Match:
    found = _match(inputs, labels)
    if len(found.pairs) < len(inputs.items) and inputs.grouped:
        grouped = _match(inputs.grouped, labels)
        return grouped if grouped.pairs and grouped.quality > found.quality else found
    return found


def is_dicom(name: str) -> bool:
    return formats.split(name)[1] in (None, "dicom")


def shared_name(input_stem: str, label_stem: str) -> str:
    """Of one pair: `a_1` for `a_1_image` and `a_1_mask`, or else the folder that both are in."""
    (folder, _, x), y = input_stem.rpartition("/"), label_stem.rpartition("/")[2]
    shared = "".join(shared_start([_TOKEN.findall(x), _TOKEN.findall(y)])).rstrip("-_. ")
    return f"{folder}/{shared}" if shared else folder


def _match(xs: Side, ys: Side) -> Match:
    by_folder = xs.repeats or ys.repeats
    # As `case_1/image.nii` and `case_1/mask.nii` are.
    if len(xs.names.all) == len(ys.names.all) == 1 and (by_folder or xs.folders == ys.folders):
        stems: tuple[Sequence[object], ...] | None = ([""] * len(xs.items), [""] * len(ys.items))
    else:
        stems = _cores(xs.stems, xs.names, ys.stems, ys.names) or _first_numbers(xs, ys)
    if stems is None:
        return Match([], (list(xs.items), list(ys.items)), [])
    if by_folder:
        own, other = _own_folders(xs.folders, ys.folders), _own_folders(ys.folders, xs.folders)
        folders = _cores(own, _Names(own), other, _Names(other)) or (own, other)
        stems = tuple(list(zip(*keys, strict=True)) for keys in zip(folders, stems, strict=True))
    twins, by_key = [], (dict[object, Item](), dict[object, Item]())
    for side, keys, items in zip((xs, ys), stems, by_key, strict=True):
        for key, item in zip(keys, side.items, strict=True):
            if (first := items.setdefault(key, item)) is not item:
                twins.append((first, item))
    x, y = by_key
    alone = [x[key] for key in x if key not in y], [y[key] for key in y if key not in x]
    return Match([(x[key], y[key]) for key in x if key in y], alone, twins)


def _core(name: str, affixes: _Affixes) -> str:
    return name[len(affixes[0]) : len(name) - len(affixes[1])]


def _cores(
    xs: Sequence[str], x_names: _Names, ys: Sequence[str], y_names: _Names
) -> tuple[list[str], list[str]] | None:
    """Both lists without the affixes that make most of a sample match, and of those the shortest."""
    if len(y_names.all) > len(x_names.all):
        found = _cores(ys, y_names, xs, x_names)
        return found and (found[1], found[0])
    best, most = None, 0
    for y_affixes in y_names.affixes:
        cores = [core for name in y_names.probes if (core := _core(name, y_affixes)).strip("-_. /")]
        for start, end in x_names.affixes if len(cores) > most else ():
            if (count := sum(f"{start}{core}{end}" in x_names.all for core in cores)) > most:
                best, most = ((start, end), y_affixes), count
    return best and ([_core(x, best[0]) for x in xs], [_core(y, best[1]) for y in ys])


def _first_numbers(xs: Side, ys: Side) -> tuple[list[int], list[int]] | None:
    """For `7.jpg` and `task-7-annotation-31.png`: only if that number tells every file of both sets apart."""
    x, y = ([int(found[0]) for s in side.stems if (found := _NUMBER.search(s))] for side in (xs, ys))
    are_distinct = len(set(x)) == len(xs.items) > 1 and len(set(y)) == len(ys.items) > 1
    return (x, y) if are_distinct and set(y) <= set(x) else None


def _own_folders(folders: Sequence[str], others: Sequence[str]) -> list[str]:
    """Without those that name the set: all of its files are in them, and none of the other set's."""
    paths = set(folders)
    counts = Counter(part for path in paths for part in set(path.split("/")))
    elsewhere = {part for path in set(others) for part in path.split("/")}
    role = {part for part, count in counts.items() if count == len(paths)} - elsewhere
    short = {path: "/".join(part for part in path.split("/") if part not in role) for path in paths}
    return [short[path] for path in folders]

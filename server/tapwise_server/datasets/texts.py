"""The text files that come with a dataset: lists of a split, tables of classes, and legends of colours.

A client imports this to decide what to upload, so it imports nothing heavy.
"""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Generic, NamedTuple, TypeVar

from tapwise_export.errors import TooLargeError, naming
from tapwise_export.media import formats
from tapwise_lowering.errors import InputError
from tapwise_server.datasets import splits

T = TypeVar("T")
MAX_BYTES, MAX_FILES = 64 << 20, 200
"""Of all the text files that are kept."""
TRAINVAL = "trainval"
_HEAD_BYTES, _LONGEST_LINE = 1 << 16, 2000
_TABLES, _PLAIN = (".csv", ".tsv"), (".txt", ".lst", ".list")
_LIST = re.compile(r"(?:(?:split|list)[-_])?([a-z]+)(?:[-_]?(?:list|ids?|files|images|set|split))?")
_COUNTER = re.compile(r"(?:global[-_ ]?)?(?:epoch|step|iter|iteration)s?", re.IGNORECASE)
"""The head of a column in a log, whose numbers may happen to be the names of files."""
_LEGEND = re.compile(r"label|class|colou?r")
_LEVEL = r"(25[0-5]|2[0-4]\d|[01]?\d?\d)"
_RGB = rf"{_LEVEL}[,;\s]+{_LEVEL}[,;\s]+{_LEVEL}"
_NAME = r'"?(?P<name>[^\W\d][^:,;"]*?)"?'
_LEGEND_LINES = [
    re.compile(pattern)
    for pattern in (
        rf"{_NAME}[:,;\s]+{_RGB}(?::.*|[,;]*)",  # CVAT's labelmap.txt, and class_dict.csv
        rf"{_RGB}[,;\s]+{_NAME}",  # CamVid's label_colors.txt
        rf"(\d{{1,5}})\s*[,;]\s*{_NAME}",  # Roboflow's _classes.csv
    )
]


class Legend(NamedTuple):
    file: str
    names: Mapping[str, str]
    """A mask's value or colour, as a job's `classes` takes it → its class's name."""


class Index(Generic[T]):
    """Things by any way in which a text may name their files: with or without folders and suffix."""

    def __init__(self, named: Iterable[tuple[str, T]]) -> None:
        self._by_stem = defaultdict[str, list[tuple[str, T]]](list)
        for name, thing in named:
            path = _tidy(name)
            self._by_stem[path.rpartition("/")[2]].append((f"/{path}", thing))

    def __contains__(self, entry: str) -> bool:
        return _tidy(entry).rpartition("/")[2] in self._by_stem

    def find(self, entry: str, beside: str) -> T | None:
        """`beside` is the text's own name. Where names repeat, the entry's folders or its own decide."""
        parts = _tidy(entry).split("/")
        found = self._by_stem.get(parts[-1], [])
        for count in range(2, len(parts) + 1):
            if len(found) > 1:
                ending = "/" + "/".join(parts[-count:])
                found = [each for each in found if each[0].endswith(ending)] or found
        if len(found) > 1:
            folder = f"/{beside.casefold()}".rpartition("/")[0] + "/"
            found = [each for each in found if each[0].startswith(folder)] or found
        if len(found) > 1 and (split := split_of(beside)):
            found = [each for each in found if splits.named_by(each[0].rpartition("/")[0]) == split] or found
        return found[0][1] if found and all(thing is found[0][1] for _, thing in found) else None


def _tidy(entry: str) -> str:
    return formats.split(entry.strip().replace("\\", "/").casefold())[0]


def kept(names: Iterable[str], pictures: Sequence[str], read: Callable[[str, int], bytes]) -> dict[str, str]:
    """The text of each that says something of the pictures. No other file is uploaded, or read again."""
    found, room, index = dict[str, str](), MAX_BYTES, Index((name, name) for name in pictures)
    for name in sorted(names):
        with naming(name):
            if not _is_kept(name, index, read):
                continue
            data = read(name, room + 1)
            if (room := room - len(data)) < 0 or len(found) == MAX_FILES:
                raise TooLargeError(
                    f"with it, the text files are over the limit of {MAX_FILES} files or {MAX_BYTES} bytes"
                )
        found[name] = _decoded(data)
    return found


def _is_kept(name: str, index: Index[str], read: Callable[[str, int], bytes]) -> bool:
    path = PurePosixPath(name.lower())
    if path.suffix not in _TABLES + _PLAIN or "submission" in path.stem:
        return False
    if not (is_table(name) or split_of(name) or _LEGEND.search(path.stem)):
        return False
    head = _decoded(read(name, _HEAD_BYTES))
    if len(head) > _LONGEST_LINE * len(head.splitlines()):  # masks as run lengths, say
        return False
    if split_of(name) or _legend_lines(name, head):
        return True
    if not is_table(name) or (column := file_column(table := rows(name, head), index)) is None:
        return False
    named = {row[column] for row in table if len(row) > column and row[column] in index}
    return len(named) > 1 and (2 * len(named) >= len(table) or bool(_LEGEND.search(path.stem)))


def _decoded(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), "replace")


def class_name(text: str, file: str) -> str:
    if "\N{REPLACEMENT CHARACTER}" in text:
        raise InputError(f"{file}: the class {text!r} is not plain Unicode text; save the file as UTF-8")
    return " ".join(text.split())


def is_table(name: str) -> bool:
    return name.lower().endswith(_TABLES)


def split_of(name: str) -> str | None:
    """The split that a file lists: `train.txt` does, and VOC's `aeroplane_train.txt` does not."""
    stem = PurePosixPath(name.lower()).stem
    if stem in (TRAINVAL, "default"):  # CVAT calls its one subset `default`
        return TRAINVAL
    if is_table(name):
        return splits.named_by(stem)
    word = _LIST.fullmatch(stem)
    return splits.named_by(word[1]) if word else None


def rows(name: str, text: str) -> list[list[str]]:
    """Of a plain list, each line whole and then its words, since a file's name may hold spaces."""
    if not is_table(name):
        lines = (line.strip() for line in text.splitlines())
        return [[line, *line.split()] for line in lines if line and not line.startswith("#")]
    delimiter = max(",;\t|", key=text[:_HEAD_BYTES].count)
    try:
        found = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        return [cells for row in found if any(cells := [cell.strip() for cell in row])]
    except csv.Error as error:
        raise InputError(f"{name}: it is no table: {error}") from None


def file_column(table: Sequence[Sequence[str]], index: Index[T]) -> int | None:
    """The column that names the most files. Class numbers may name files too, but only a few."""
    named = defaultdict[int, set[str]](set)
    counters = {column for row in table[:1] for column, cell in enumerate(row) if _COUNTER.fullmatch(cell)}
    for row in table[:: len(table) // 1000 + 1]:
        for column, cell in enumerate(row):
            if cell in index and column not in counters:
                named[column].add(cell)
    return max(sorted(named), key=lambda column: len(named[column]), default=None)


def legend(texts: Mapping[str, str]) -> Legend | None:
    found = [
        Legend(name, {_key(line): class_name(line["name"], name) for line in lines})
        for name, text in texts.items()
        if (lines := _legend_lines(name, text[:_HEAD_BYTES]))
    ]
    return found[0] if found and all(each.names == found[0].names for each in found) else None


def _legend_lines(name: str, text: str) -> list[re.Match[str]] | None:
    if not _LEGEND.search(PurePosixPath(name.lower()).stem):
        return None
    lines = [line.strip()[:200] for line in text.splitlines() if line.strip(",; \t") and line[0] != "#"]
    for form in _LEGEND_LINES:
        matches = [match for line in lines if (match := form.fullmatch(line))]
        # A table of `7,cat` for each picture looks the same, but it repeats its classes.
        are_distinct = 2 * len({match["name"] for match in matches}) > len(matches)
        if are_distinct and len(matches) >= max(2, len(lines) - 1):  # all but a header
            return matches
    return None


def _key(match: re.Match[str]) -> str:
    numbers = [int(group) for group in match.groups() if group != match["name"]]
    return f"#{bytes(numbers).hex()}" if len(numbers) == 3 else str(numbers[0])

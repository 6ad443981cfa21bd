"""The class of each whole picture: from its folder, from a table, or from the start of its name."""

import re
from collections.abc import Mapping, Sequence

from tapwise_lowering.errors import InputError
from tapwise_server.datasets import patterns, texts
from tapwise_server.datasets.splits import File

Found = dict[str, str | None]
"""A file's name → its class, or None if it should have one. What is no part of the data is not listed."""
_COLUMN_WORDS = patterns.words_in("label class category target")
_NUMBERED = re.compile(r"(.*?[^\W\d_])[-_. (]*\d+\)?")
_ONE, _ZERO = ("1", "1.0"), ("0", "0.0")


class NoClassesError(InputError):
    """Nothing says which class a picture is of."""


def find(
    by_split: Mapping[str, Sequence[File]], kept: Mapping[str, str], column: str | None
) -> tuple[Found, str]:
    """Also where they came from, for a message."""
    files = [file for own in by_split.values() for file in own]
    training = next(iter(by_split.values()))
    if column is None and (found := _by_folders(training, files)):
        return found, "the training set's class folders"
    index = texts.Index((file.name, file.name) for file in files)
    tables = {
        name: _by_table(name, text, index, column) for name, text in kept.items() if texts.is_table(name)
    }
    if tables := {name: table for name, table in tables.items() if table}:
        found = dict.fromkeys(file.name for file in files)
        for table in tables.values():
            found |= table
        return found, ", ".join(tables)
    if column is not None:
        raise InputError(f"label: the dataset has no table that names its files and has a column {column!r}")
    if found := _by_names(training, files):
        return found, "the files' names"
    raise NoClassesError(
        "the dataset needs folders, one for each class; or a CSV file with each picture's class; "
        f"or names such as `cat.1.jpg`. Its first picture is {files[0].name}."
    )


def has_column(kept: Mapping[str, str], column: str) -> bool:
    heads = (row for name in filter(texts.is_table, kept) for row in texts.rows(name, kept[name])[:10])
    return any(column.casefold() == cell.casefold() for row in heads for cell in row)


def _by_folders(training: Sequence[File], files: Sequence[File]) -> Found:
    """A picture that lies beside the folders, such as a preview, belongs to none and is left out."""
    marked = [file for file in training if file.level is not None]
    paths = {tuple(_folders(file)) for file in marked or training}
    depth = 0
    while len(classes := {path[depth] for path in paths if len(path) > depth}) == 1:
        depth += 1
    if not classes:
        return {}
    found: Found = {}
    for file in files:
        folders = _folders(file)
        own = next((name for name in [*folders[depth:], *folders[:depth]] if name in classes), None)
        if own or (file.level is not None and len(folders) > depth):
            found[file.name] = own
    return found


def _folders(file: File) -> list[str]:
    """Those below its split's folder, or above it if the split comes last."""
    folders = file.folders
    return folders if file.level is None else folders[file.level + 1 :] or folders[: file.level]


def _by_names(training: Sequence[File], files: Sequence[File]) -> Found:
    stems = {file.name: patterns.stem(file.path).rpartition("/")[2] for file in files}
    found: Found = {name: (match := _NUMBERED.fullmatch(stem)) and match[1] for name, stem in stems.items()}
    classes = {found[file.name] for file in training}
    if None in classes or not 2 <= len(classes) <= len(training) / 2:
        return {}
    return {name: own if own in classes else None for name, own in found.items()}


def _by_table(name: str, text: str, index: texts.Index[str], column: str | None) -> Found:
    if (files_at := texts.file_column(rows := texts.rows(name, text), index)) is None:
        return {}
    width = max(map(len, rows))
    rows = [row + [""] * (width - len(row)) for row in rows]
    first = next(number for number, row in enumerate(rows) if row[files_at] in index)
    # The header is the first full row. Above it may be a title, and below it files that are missing.
    header = max(rows[:first], key=lambda row: sum(map(bool, row)), default=[""] * width)
    rows, found = rows[first:], dict[str, str | None]()
    others = [place for place in range(width) if place != files_at and any(row[place] for row in rows)]
    classes = [texts.class_name(each, name) for each in _classes(name, header, rows, others, column)]
    for row, own in zip(rows, classes, strict=False):
        if (file := index.find(row[files_at], name)) and own and found.setdefault(file, own) != own:
            raise InputError(f"{name} gives {file} two classes, {found[file]!r} and {own!r}")
    return found


def _classes(
    name: str, header: Sequence[str], rows: Sequence[Sequence[str]], others: Sequence[int], column: str | None
) -> list[str]:
    if column is not None:
        chosen = [place for place in others if header[place].casefold() == column.casefold()]
    elif len(others) > 1 and all(_is_one_hot([row[place] for place in others]) for row in rows):
        return [next(header[place] for place in others if row[place] in _ONE) for row in rows]
    else:
        chosen = [place for place in others if patterns.words_in(header[place]) & _COLUMN_WORDS] or [*others]
    if len(chosen) > 1:
        options = ", ".join(f"`label: {header[place]}`" for place in chosen[:12])
        raise InputError(f"say which column of {name} holds the classes. Write one of {options}.")
    return [row[place] for place in chosen for row in rows]


def _is_one_hot(cells: Sequence[str]) -> bool:
    return sum(cell in _ONE for cell in cells) == 1 and all(cell in _ONE + _ZERO for cell in cells)

"""Splits that are lists of names, such as VOC's `ImageSets/Segmentation/train.txt`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tapwise_server.datasets import pairing, patterns, texts
from tapwise_server.datasets.examples import Example, Split
from tapwise_server.datasets.roles import Roles
from tapwise_server.datasets.splits import TEST, TRAIN, VALIDATION


class SplitList(NamedTuple):
    file: str
    examples: dict[str, Example]
    missing: list[str]


def find(kept: Mapping[str, str], examples: Sequence[Example], found: Roles | None) -> dict[str, SplitList]:
    """Those of one folder, by split. VOC has a folder of lists for each of its tasks."""
    if not any(map(texts.split_of, kept)):
        return {}
    index = texts.Index((name, example) for example in examples for name in _aliases(example, found))
    by_folder = defaultdict[str, dict[str, SplitList]](dict)
    for name, text in kept.items():
        if (split := texts.split_of(name)) and (own := _read_list(name, text, index)):
            by_folder[name.rpartition("/")[0]].setdefault(split, own)
    label_words = patterns.words_in(found.label if found else "")

    def fit(folder: str) -> tuple[bool, float, int]:
        own = [each for split, each in by_folder[folder].items() if split != TEST]
        count, missing = sum(len(each.examples) for each in own), sum(len(each.missing) for each in own)
        is_named = bool(patterns.words_in(folder.rpartition("/")[2]) & label_words)
        return is_named, count / max(1, count + missing), count

    return by_folder[max(by_folder, key=fit)] if by_folder else {}


def _aliases(example: Example, found: Roles | None) -> list[str]:
    """A list may name an example's input, its label, or what their names share."""
    if found is None:
        return [example.name]
    x, y = (patterns.stem(name) for name in (example.name, example.label))
    return list(dict.fromkeys([x, y, pairing.shared_name(x, y)]))


def _read_list(name: str, text: str, index: texts.Index[Example]) -> SplitList | None:
    if (column := texts.file_column(rows := texts.rows(name, text), index)) is None:
        return None
    entries = [row[column] for row in rows if len(row) > column]
    if texts.is_table(name):  # a title and a header come first
        entries = entries[next(number for number, entry in enumerate(entries) if entry in index) :]
    found = [(entry, index.find(entry, name)) for entry in entries]
    missing = [f"{name} lists {entry!r}, which is not one input with a label" for entry, e in found if not e]
    return SplitList(name, {example.name: example for _, example in found if example}, missing)


def applied(lists: Mapping[str, SplitList], whole: Split) -> dict[str, Split]:
    """What a list leaves out needs no partner. With no list to train on, all that is in none trains."""
    held = {split: lists[split] for split in (VALIDATION, TEST) if split in lists}
    listed = lists.get(TRAIN) or lists.get(texts.TRAINVAL)
    training = Split(list(listed.examples.values()), listed.missing) if listed else whole
    kept = [e for e in training.examples if not any(e.name in own.examples for own in held.values())]
    parts = {split: Split(list(own.examples.values()), own.missing) for split, own in held.items()}
    return {TRAIN: Split(kept, training.unpaired), **parts}

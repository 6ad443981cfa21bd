"""A dataset of files as examples in splits. It goes by what was noted at the upload, and reads no file."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.signature import check_names
from tapwise_server.datasets import class_labels, pairing, patterns, roles, splits, texts
from tapwise_server.datasets.contents import Contents
from tapwise_server.datasets.options import Inputs
from tapwise_server.datasets.pairing import Item, Side
from tapwise_server.datasets.roles import NoPairsError, Roles, Wanted
from tapwise_server.datasets.splits import TEST, TRAIN, VALIDATION, File

_SKIP = "`skip_unpaired: true` leaves such files out."


@dataclass(frozen=True)
class Selection:
    """The fields of a job that say which files to read, and what their labels mean."""

    input: Inputs | None = None
    label: str | None = None
    classes: Mapping[str, int | str] | None = None
    ignore_index: int | None = None
    skip_unpaired: bool = False


class Example(NamedTuple):
    name: str
    """Its first input file."""
    files: Mapping[str, Sequence[str]]
    """By input."""
    label: str
    """Its label's file, or its class's name."""


@dataclass(frozen=True)
class Layout:
    splits: dict[str, list[Example]]
    """Those that have labels, and at least one."""
    roles: Roles | None
    """None if the labels are classes of whole pictures."""
    notes: list[str] = field(default_factory=list)
    """Where the splits or the classes came from, and what was left out."""
    test_problem: str | None = None
    """What is wrong with the test split. Only a job that reads that split minds."""

    @property
    def class_names(self) -> list[str]:
        return sorted({example.label for example in next(iter(self.splits.values()))})


class _Split(NamedTuple):
    examples: list[Example]
    unpaired: list[str]
    """What is wrong with each file that is in no example."""


def find(contents: Contents, wanted: Wanted, selection: Selection) -> Layout:
    if wanted.task == "classes":
        return _of_classes(contents, wanted, selection)
    try:
        return _of_pairs(contents, wanted, selection)
    except InputError as error:
        is_column = selection.label and class_labels.has_column(contents.texts, selection.label)
        if wanted.task or not (is_column or isinstance(error, NoPairsError)):
            raise
        try:
            return _of_classes(contents, wanted, selection)
        except class_labels.NoClassesError:
            raise error from None


def _given_inputs(given: Inputs | None, wanted: Wanted) -> dict[str, list[str]] | None:
    if given is None:
        return None
    named = given if isinstance(given, dict) else {next(iter(wanted.inputs)): given}
    if None not in wanted.inputs.values():  # there is a model
        check_names("input", named, list(wanted.inputs))
    found = {name: [own] if isinstance(own, str) else list(own) for name, own in named.items()}
    if not 0 < min(map(len, found.values()), default=0) <= sum(map(len, found.values())) <= 64:
        raise InputError("input: expected from 1 to 64 folders or patterns")
    return found


def _of_pairs(contents: Contents, wanted: Wanted, selection: Selection) -> Layout:
    by_split, inputs = splits.by_folders(contents.files), _given_inputs(selection.input, wanted)
    first, *others = by_split
    found = roles.find(by_split[first], contents.sampled, wanted, inputs, selection.label)
    parts = {split: _paired(files, found, is_strict=split != TEST) for split, files in by_split.items()}
    for split in others:
        if not parts[split].examples and not (inputs or selection.label):  # it may name its files otherwise
            parts[split] = _on_its_own(by_split[split], contents, wanted) or parts[split]
    layout = _checked(parts, contents, selection, found)
    for example in layout.splits[first]:
        for name, files in example.files.items():
            channels = wanted.inputs.get(name) or len(files)
            if len(files) not in (1, channels) and not pairing.is_dicom(files[0]):
                raise InputError(
                    f"{example.name}: its case has {len(files)} files, one for each channel, "
                    f"and the model takes {'one file' if channels == 1 else channels}"
                )
    return layout


def _on_its_own(files: Sequence[File], contents: Contents, wanted: Wanted) -> _Split | None:
    try:
        found = roles.find(files, contents.sampled, wanted, None, None)
        return _paired(files, found, is_strict=True) if roles.names_labels(found.label) else None
    except InputError:  # its labels were withheld, as a challenge's are
        return None


def _paired(files: Sequence[File], found: Roles, is_strict: bool) -> _Split:
    labels = {file.name for file in patterns.select(found.label, files)}
    rest = [file for file in files if file.name not in labels]
    by_label = defaultdict[str, list[tuple[str, Item]]](list)
    columns = [(name, pattern) for name, own in found.inputs.items() for pattern in own]
    unpaired = []
    for name, pattern in columns:
        if not (labels and (inputs := {file.name for file in patterns.select(pattern, rest)})):
            return _Split([], [])
        match = pairing.match(Side.of(inputs), Side.of(labels))
        if match.twins and is_strict:
            first, second = (item.files[0] for item in match.twins[0])
            raise InputError(f"{first} and {second} have the same name, so neither can be paired")
        for own, other in zip(match.alone, (found.label, pattern), strict=True):
            unpaired += [f"{item.files[0]} has no file of the same name in {other!r}" for item in own]
        for x, y in match.pairs:
            if x.problem:
                unpaired.append(f"{x.files[0]}: {x.problem}")
            else:
                by_label[y.files[0]].append((name, x))
    examples = []
    for label, items in by_label.items():
        if len(items) == len(columns):
            own_files = {n: [f for name, x in items if name == n for f in x.files] for n in found.inputs}
            examples.append(Example(items[0][1].files[0], own_files, label))
    return _Split(sorted(examples, key=lambda example: example.name), unpaired)


def _of_classes(contents: Contents, wanted: Wanted, selection: Selection) -> Layout:
    (name, own), *more = (_given_inputs(selection.input, wanted) or {next(iter(wanted.inputs)): []}).items()
    if more or len(own) > 1 or len(wanted.inputs) > 1:
        raise InputError("input: where the labels are classes of whole pictures, each picture is one file")
    names = contents.files
    if own:
        everything = [file for files in splits.by_folders(names).values() for file in files]
        names = sorted(roles.selected("input", own[0], everything).names)
    by_split = splits.by_folders(names, may_be_classes=True)
    classes, origin = class_labels.find(by_split, contents.texts, selection.label)
    parts = {
        split: _Split(
            [Example(f.name, {name: [f.name]}, classes[f.name] or "") for f in files if classes.get(f.name)],
            [f"{f.name} has no class in {origin}" for f in files if classes.get(f.name, "") is None],
        )
        for split, files in by_split.items()
    }
    layout = _checked(parts, contents, selection, None)
    return replace(layout, notes=[f"The classes come from {origin}.", *layout.notes])


def _checked(
    parts: dict[str, _Split], contents: Contents, selection: Selection, found: Roles | None
) -> Layout:
    notes, first, test_problem = [], next(iter(parts)), None
    if first == TRAIN and not any(part.examples for split, part in parts.items() if split != TRAIN):
        lists = _lists(contents.texts, parts[TRAIN].examples, found)
        # Kaggle's train.csv beside a train folder adds nothing.
        if lists and (len(parts) == 1 or VALIDATION in lists):
            parts = parts | _by_lists(lists, parts[TRAIN])
            notes.append(f"The splits come from {', '.join(own.file for own in lists.values())}.")
    for split, part in parts.items():
        if not part.examples and split != first and (split == TEST or not part.unpaired):
            notes.append(f"The {split} files have no labels, and are left out.")
        elif part.unpaired:
            problem = part.unpaired[0] + f", and {len(part.unpaired) - 1:,} more are like it" * (
                len(part.unpaired) > 1
            )
            if not (selection.skip_unpaired or split == TEST):
                raise InputError(f"{problem}. {_SKIP}")
            test_problem = None if selection.skip_unpaired else f"{problem}. {_SKIP}"
            notes.append(f"Left out: {problem}.")
    if not parts[first].examples:
        chosen = f" for {json.dumps(found._asdict(), ensure_ascii=False)}" if found else ""
        raise InputError(f"the dataset has no training example{chosen}")
    return Layout(
        {s: parts[s].examples for s in splits.SPLITS if s in parts and parts[s].examples},
        found,
        notes,
        test_problem,
    )


class _List(NamedTuple):
    file: str
    examples: dict[str, Example]
    missing: list[str]


def _lists(kept: Mapping[str, str], examples: Sequence[Example], found: Roles | None) -> dict[str, _List]:
    """Those of one folder, by split. VOC has a folder of lists for each of its tasks."""
    if not any(map(texts.split_of, kept)):
        return {}
    index = texts.Index((name, example) for example in examples for name in _aliases(example, found))
    by_folder = defaultdict[str, dict[str, _List]](dict)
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


def _read_list(name: str, text: str, index: texts.Index[Example]) -> _List | None:
    if (column := texts.file_column(rows := texts.rows(name, text), index)) is None:
        return None
    entries = [row[column] for row in rows if len(row) > column]
    if texts.is_table(name):  # a title and a header come first
        entries = entries[next(number for number, entry in enumerate(entries) if entry in index) :]
    found = [(entry, index.find(entry, name)) for entry in entries]
    missing = [f"{name} lists {entry!r}, which is not one input with a label" for entry, e in found if not e]
    return _List(name, {example.name: example for _, example in found if example}, missing)


def _by_lists(lists: Mapping[str, _List], whole: _Split) -> dict[str, _Split]:
    """What a list leaves out needs no partner. With no list to train on, all that is in none trains."""
    held = {split: lists[split] for split in (VALIDATION, TEST) if split in lists}
    listed = lists.get(TRAIN) or lists.get(texts.TRAINVAL)
    training = _Split(list(listed.examples.values()), listed.missing) if listed else whole
    kept = [e for e in training.examples if not any(e.name in own.examples for own in held.values())]
    parts = {split: _Split(list(own.examples.values()), own.missing) for split, own in held.items()}
    return {TRAIN: _Split(kept, training.unpaired), **parts}

"""A dataset of files as examples in splits. It goes by what was noted at the upload, and reads no file."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.signature import check_names
from tapwise_server.datasets import class_labels, pairing, patterns, roles, split_lists, splits
from tapwise_server.datasets.contents import Contents
from tapwise_server.datasets.examples import Example, Split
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


def _on_its_own(files: Sequence[File], contents: Contents, wanted: Wanted) -> Split | None:
    try:
        found = roles.find(files, contents.sampled, wanted, None, None)
        return _paired(files, found, is_strict=True) if roles.names_labels(found.label) else None
    except InputError:  # its labels were withheld, as a challenge's are
        return None


def _paired(files: Sequence[File], found: Roles, is_strict: bool) -> Split:
    labels = {file.name for file in patterns.select(found.label, files)}
    rest = [file for file in files if file.name not in labels]
    by_label = defaultdict[str, list[tuple[str, Item]]](list)
    columns = [(name, pattern) for name, own in found.inputs.items() for pattern in own]
    unpaired = []
    for name, pattern in columns:
        if not (labels and (inputs := {file.name for file in patterns.select(pattern, rest)})):
            return Split([], [])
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
    return Split(sorted(examples, key=lambda example: example.name), unpaired)


def _of_classes(contents: Contents, wanted: Wanted, selection: Selection) -> Layout:
    (name, own), *more = (_given_inputs(selection.input, wanted) or {next(iter(wanted.inputs)): []}).items()
    if more or len(own) > 1 or len(wanted.inputs) > 1:
        raise InputError("input: where the labels are classes of whole pictures, each picture is one file")
    everything = [file for files in splits.by_folders(contents.files).values() for file in files]
    masks = set() if own else roles.mask_folders(everything, contents.sampled)
    pictures = roles.selected("input", own[0], everything).names if own else {*contents.files} - masks
    names = sorted(pictures)
    by_split = splits.by_folders(names, may_be_classes=True)
    classes, origin = class_labels.find(by_split, contents.texts, selection.label)
    parts = {
        split: Split(
            [Example(f.name, {name: [f.name]}, classes[f.name] or "") for f in files if classes.get(f.name)],
            [f"{f.name} has no class in {origin}" for f in files if classes.get(f.name, "") is None],
        )
        for split, files in by_split.items()
    }
    layout = _checked(parts, contents, selection, None)
    left_out = [f"Left out: {len(masks):,} masks, such as {min(masks)}."] if masks else []
    if beside := [name for name in names if name not in classes]:
        left_out.append(f"Left out: {len(beside):,} pictures outside {origin}, such as {beside[0]}.")
    return replace(layout, notes=[f"The classes come from {origin}.", *left_out, *layout.notes])


def _checked(
    parts: dict[str, Split], contents: Contents, selection: Selection, found: Roles | None
) -> Layout:
    notes, first, test_problem = [], next(iter(parts)), None
    if first == TRAIN and not any(part.examples for split, part in parts.items() if split != TRAIN):
        lists = split_lists.find(contents.texts, parts[TRAIN].examples, found)
        # Kaggle's train.csv beside a train folder adds nothing.
        if lists and (len(parts) == 1 or VALIDATION in lists):
            parts = parts | split_lists.applied(lists, parts[TRAIN])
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

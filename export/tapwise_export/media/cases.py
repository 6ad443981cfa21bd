"""Which files make one case: a file, its modalities, a DICOM series, or one of these for each input.

It goes by relative names, so it serves a folder, a zip and a bucket alike.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from tapwise_export.media import formats
from tapwise_lowering.errors import InputError

HEAD_BYTES = 4096
_MODALITY = re.compile(r"(.*[^/])_(\d{4})")

Read = Callable[[str], bytes]


class Takes(NamedTuple):
    """What is needed of a model's processing. A server gives it with the model's metadata."""

    rank: int
    inputs: Mapping[str, int]
    """Each input's name → the channels that may come as separate files. A picture's colours do not."""
    kind: str

    def check(self, given: Iterable[str]) -> None:
        """Not by the lowering's `check_names`, since a client imports no JAX."""
        if sorted(given := list(given)) != sorted(self.inputs):
            raise InputError(
                f"the model has the inputs {list(self.inputs)}, and files were given for {given}"
            )


PICTURES = Takes(2, {"": 1}, "")
"""For a server that does not say."""


class Case(NamedTuple):
    name: str
    """Its first file, or the folder of its series."""
    stem: str
    """Its result's path, without a suffix."""
    files: Mapping[str, Sequence[str]]
    """By input."""
    problem: str | None = None
    """Why it cannot be run, as when a file is missing."""

    def source(self, read: Read) -> dict[str, list[bytes]]:
        """As `preprocess` takes it."""
        if self.problem:
            raise InputError(self.problem)
        return {name: list(map(read, files)) for name, files in self.files.items()}


def group(names: Iterable[str], takes: Takes, head: Read) -> tuple[list[Case], list[str]]:
    """The cases, and the files that are in none. `head` gives the first `HEAD_BYTES` of a file.

    A model with several inputs has a folder for each, under the input's name.
    """
    names = sorted(name for name in names if not formats.is_hidden(name))
    if len(takes.inputs) == 1:
        found = of_input(names, next(iter(takes.inputs)), takes, head)
    else:
        by_input = {each: _inside(names, each, takes, head) for each in takes.inputs}
        if missing := [each for each, own in by_input.items() if not own]:
            raise InputError(
                f"the model has the inputs {list(takes.inputs)}, so it takes a folder of each name, with "
                f"files of the same names in them. There are none for {missing[0]!r}."
            )
        found = paired(by_input)
    used = {name for case in found for files in case.files.values() for name in files}
    return found, [name for name in names if name not in used]


def of_input(names: Sequence[str], input_name: str, takes: Takes, head: Read) -> list[Case]:
    channels, found = takes.inputs[input_name], list[Case]()
    series, modalities = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for name in names:
        path, (stem, kind) = PurePosixPath(name), formats.split(name)
        # Scanners give their files no suffix, or a row of numbers.
        if kind is None and not path.suffix[1:].isalpha() and path.name.upper() != "DICOMDIR":
            kind = "dicom" if formats.sniff(head(name)) == "dicom" else None
        if kind is None and takes.rank == 3 and path.suffix.lower() == ".zip":
            stem, kind = name[: -len(".zip")], "zip"
        if kind == "dicom" and takes.rank == 3:
            series[str(path.parent)].append(name)
        elif kind in (None, "json"):
            continue
        elif (
            channels > 1 and (match := _MODALITY.fullmatch(stem)) and _has_one_channel(head(name), takes.rank)
        ):
            modalities[match[1]].append(name)
        else:
            found.append(Case(name, stem, {input_name: [name]}))
    found += [
        Case(folder, "series" if folder == "." else folder, {input_name: own})
        for folder, own in series.items()
    ]
    found += [
        Case(own[0], stem, {input_name: own}, _lack(stem, own, channels)) for stem, own in modalities.items()
    ]
    counts = Counter(case.stem.lower() for case in found)  # a.jpg beside a.png
    return sorted(case if counts[case.stem.lower()] == 1 else case._replace(stem=case.name) for case in found)


def paired(by_input: Mapping[str, Sequence[Case]]) -> list[Case]:
    """Cases of the same stem, whatever their suffixes."""
    by_stem = defaultdict[str, dict[str, Case]](dict)
    for name, own in by_input.items():
        for case in own:
            by_stem[case.stem][name] = case
    return [joined(parts, stem, list(by_input)) for stem, parts in sorted(by_stem.items())]


def joined(parts: Mapping[str, Case], stem: str, inputs: Sequence[str]) -> Case:
    problems = [
        f"it has no file of the same name for the input {name!r}" for name in inputs if name not in parts
    ]
    problems += [case.problem for case in parts.values() if case.problem]
    files = {name: case.files[name] for name, case in parts.items()}
    return Case(next(iter(parts.values())).name, stem, files, next(iter(problems), None))


def in_order(named: Sequence[tuple[str, bytes]]) -> list[bytes]:
    """Modalities by their numbers. Any other files stay as they were given."""
    matches = [_MODALITY.fullmatch(formats.split(name)[0]) for name, _ in named]
    numbers = [int(match[2]) for match in matches if match]
    order = sorted(range(len(named)), key=numbers.__getitem__) if all(matches) else range(len(named))
    return [named[place][1] for place in order]


def _inside(names: Sequence[str], folder: str, takes: Takes, head: Read) -> list[Case]:
    own = [name for name in names if name.lower().startswith(f"{folder.lower()}/")]
    return [
        case._replace(stem=case.stem[len(folder) + 1 :] or "series")
        for case in of_input(own, folder, takes, head)
    ]


def _has_one_channel(head: bytes, rank: int) -> bool:
    """`frame_0001` may as well be a whole case, with all of its channels."""
    from tapwise_export.media.codecs import npy, volumes  # nibabel is slow to import

    kind = formats.sniff(head)
    if kind in formats.VOLUMES:
        return volumes.channels_in(head) in (1, None)
    return kind != "npy" or npy.rank_in(head) == rank


def _lack(stem: str, files: Sequence[str], channels: int) -> str | None:
    numbers = [formats.split(name)[0][-4:] for name in files]
    if numbers == [f"{number:04}" for number in range(channels)]:
        return None
    return (
        f"the model takes {channels} channels, as {PurePosixPath(stem).name}_0000 to _{channels - 1:04}, "
        f"and there {'is' if len(files) == 1 else 'are'} _{', _'.join(numbers)}"
    )

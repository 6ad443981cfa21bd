"""A file or a whole folder through three stages that overlap: read, compute and write."""

import errno
import glob
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tapwise_export.errors import naming
from tapwise_export.errors import summary as explain
from tapwise_export.media import cases, formats, provenance
from tapwise_export.media.batching import Stages, outcomes
from tapwise_export.media.cases import Case, Takes
from tapwise_export.media.formats import View
from tapwise_lowering.errors import InputError, TapwiseError

Progress = Callable[[float, int], None]
"""Takes the files done, with the share of the one in hand, and their total."""
Sources: TypeAlias = Path | Mapping[str, Path]
"""A file or a folder, or one for each input."""


class Item(NamedTuple):
    source: Path
    """The case's first file, or the folder of its series."""
    destination: Path
    format: str
    """For a video, that of each frame's result."""
    case: Case | None = None
    """With whole paths. None for a video."""
    view: View | None = None

    @property
    def is_video(self) -> bool:
        return self.case is None

    @property
    def files(self) -> list[Path]:
        """All that the result is made from."""
        return (
            [Path(name) for names in self.case.files.values() for name in names]
            if self.case
            else [self.source]
        )


class Ledger(NamedTuple):
    results: provenance.Results
    root: Path
    """The manifest names each input from here."""

    def name(self, item: Item) -> str:
        return Path(os.path.relpath(item.source, self.root)).as_posix()


@dataclass
class Summary:
    written: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    """Inputs whose results were there already."""
    ignored: list[Path] = field(default_factory=list)
    """Files that are no pictures, by their names."""
    failed: dict[Path, str] = field(default_factory=dict)
    ledger: Ledger | None = field(default=None, repr=False, compare=False)


class FatalError(TapwiseError):
    """No file would fare better, so the rest are not tried."""


def read_file(path: Path, most: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise InputError(f"{path}: it cannot be read: {error.strerror}") from None


def read(item: Item) -> dict[str, list[bytes]]:
    """As `preprocess` takes it."""
    assert item.case is not None
    return read_case(item.case)


def read_case(case: Case) -> dict[str, list[bytes]]:
    with naming(case.name):
        return case.source(lambda name: read_file(Path(name)))


def read_given(given: Any, name: str, takes: Takes) -> list[Any]:
    """What the library was given for one input, with every path read."""
    if isinstance(given, str | PathLike):
        return read_case(one_case(Path(given).expanduser(), name, takes))[name]
    files = list(given) if isinstance(given, list | tuple) else [given]
    if odd := [each for each in files if not isinstance(each, str | PathLike | bytes | np.ndarray)]:
        raise InputError(f"expected a path, a file's bytes or a NumPy array, got {type(odd[0]).__name__}")
    return [
        read_file(Path(each).expanduser()) if isinstance(each, str | PathLike) else each for each in files
    ]


def one_case(path: Path, name: str, takes: Takes) -> Case:
    """For one input: a file with any other modalities beside it, or the folder of a series."""
    if not path.is_dir():
        stem = formats.split(path.name)[0]
        beside = (
            path.parent.glob(f"{glob.escape(stem[:-4])}*{path.name[len(stem) :]}")
            if takes.inputs[name] > 1
            else []
        )
        found = _cases(path.parent, sorted(each.name for each in beside), name, takes)
        own = (case for case in found if len(case.files[name]) > 1 or case.problem)
        alone = Case(str(path), stem or path.name, {name: [str(path)]})
        return next(
            (case for case in own if str(path) in case.files[name] and case.name != str(path.parent)), alone
        )
    found = _cases(path, _names(path, None), name, takes)
    if len(found) != 1:
        raise InputError(
            f"{path} is a folder of {len(found)} cases, and not one DICOM series; use predict_files"
        )
    return found[0]


def plan(
    source: Sources,
    output: Path,
    offered: list[str],
    wanted: str | None,
    force: bool,
    takes: Takes = cases.PICTURES,
    view: View | None = None,
    made_by: Mapping[str, str] | None = None,
) -> tuple[list[Item], Summary]:
    """What is left to do. A result keeps its input's place and name, with its own suffix.

    With `made_by`, a folder of results has a manifest, and only what that vouches for counts as done.
    """
    paths = {
        name: path.expanduser()
        for name, path in (source if isinstance(source, Mapping) else {"": source}).items()
    }
    output, wanted, summary = output.expanduser(), wanted and formats.named(wanted), Summary()
    if missing := [path for path in paths.values() if not path.exists()]:
        raise InputError(f"there is no file or folder {missing[0]}")
    first, offered = next(iter(paths.values())), formats.offered(offered, view, takes.kind, takes.rank)
    found, videos = _find(paths, output, takes, summary)
    is_named = not output.is_dir() and (output.is_file() or _is_results_name(output.name))
    is_one = not first.is_dir() or (len(found) == 1 and len(found[0].files[next(iter(found[0].files))]) > 1)
    if first.is_dir() and (
        output.resolve() in [path.resolve() for path in paths.values()] or (is_named and not is_one)
    ):
        raise InputError(f"{first} is a folder, so the output must be another folder, got {output}")
    if found and (is_named or (first.is_file() and output.suffix and not output.is_dir())):
        kind = formats.choose(offered, formats.of_output(output.name), None)
        items = [Item(Path(found[0].name), output, kind, found[0], view)]
    else:
        items = [_item(case, output, offered, wanted, view) for case in found]
    stems = Counter(video.with_suffix("") for video in videos)
    for video in videos:
        stem = video.with_suffix("")
        if stems[stem] > 1 or _is_results_name(stem.name):  # a.mp4 beside a.mov
            stem = video.with_name(f"{video.stem}_{video.suffix[1:]}")
        place = output / stem.relative_to(first) if first.is_dir() else output
        items.append(_video(video, place, offered, wanted, takes.kind, view))
    if clash := {item.destination.resolve() for item in items} & {
        f.resolve() for item in items for f in item.files
    }:
        raise InputError(f"a result would replace the input {min(clash)}; choose another output")
    place = output.parent if items[0].destination == output else output
    if made_by and ((first.is_dir() and not is_named) or (place / provenance.NAME).is_file()):
        summary.ledger = Ledger(provenance.Results(place, made_by), first if first.is_dir() else first.parent)
    if first.is_dir() and not is_named and not force:
        summary.skipped = [item.source for item in items if _is_done(item, summary.ledger)]
    skipped = set(summary.skipped)
    return [item for item in items if item.source not in skipped], summary


def _find(
    paths: Mapping[str, Path], output: Path, takes: Takes, summary: Summary
) -> tuple[list[Case], list[Path]]:
    """The cases and the videos. The one key of `paths` is empty if it is for no input in particular."""
    names, first = list(takes.inputs), next(iter(paths.values()))
    takes_video = takes.rank == 2 and len(names) == 1
    if "" in paths and first.is_dir():
        found, others = cases.group(_names(first, output), takes, partial(_head, first))
        videos = [first / name for name in others if takes_video and formats.is_video(name)]
        summary.ignored = [first / name for name in others if first / name not in videos]
        if not (found or videos):
            raise InputError(f"{first} holds no {formats.READABLE} file")
        return [_placed(case, first) for case in found], videos
    if "" in paths and len(names) > 1:
        raise InputError(
            f"the model has the inputs {names}; give each a file or a folder, with --input NAME=PATH"
        )
    paths = {names[0]: first} if "" in paths else paths
    takes.check(paths)
    if takes_video and first.is_file() and formats.sniff(read_file(first, cases.HEAD_BYTES)) == "video":
        return [], [first]
    if all(path.is_dir() for path in paths.values()):
        found = cases.paired({n: _cases(paths[n], _names(paths[n], output), n, takes) for n in names})
        if not found:
            raise InputError(f"{first} holds no {formats.READABLE} file")
        return found, []
    parts = {name: one_case(paths[name], name, takes) for name in names}
    return [cases.joined(parts, parts[names[0]].stem, names)], []


def _names(folder: Path, output: Path | None) -> list[str]:
    """Relative to the folder, and without any results that are inside it."""
    inside = output.resolve() if output and folder.resolve() in output.resolve().parents else None
    files = (
        path
        for path in folder.rglob("*")
        if not (path.is_dir() or (inside and path.resolve().is_relative_to(inside)))
    )
    return sorted(
        name for path in files if not formats.is_hidden(name := path.relative_to(folder).as_posix())
    )


def _head(folder: Path, name: str) -> bytes:
    try:
        return read_file(folder / name, cases.HEAD_BYTES)
    except InputError:
        return b""  # if it is part of a case, reading that will say why


def _cases(folder: Path, names: Sequence[str], name: str, takes: Takes) -> list[Case]:
    return [_placed(case, folder) for case in cases.of_input(names, name, takes, partial(_head, folder))]


def _placed(case: Case, folder: Path) -> Case:
    files = {key: [str(folder / name) for name in names] for key, names in case.files.items()}
    return case._replace(name=str(folder / case.name), files=files)


def _is_results_name(name: str) -> bool:
    return formats.split(name)[1] is not None or formats.is_video(name)


def _item(case: Case, output: Path, offered: list[str], wanted: str | None, view: View | None) -> Item:
    kind = formats.choose(offered, wanted, None if view else formats.split(case.name)[1])
    return Item(Path(case.name), output / f"{case.stem}{formats.FORMATS[kind].suffixes[0]}", kind, case, view)


def _video(
    source: Path, place: Path, offered: list[str], wanted: str | None, kind: str, view: View | None
) -> Item:
    """To a folder of frames or, by the name of `place`, to a video. A video can hold only what is drawn."""
    if not formats.is_video(place.name):
        if place.is_file() or _is_results_name(place.name):
            kinds = ", ".join(formats.VIDEO_SUFFIXES)
            raise InputError(
                f"{source} is a video, so the output must be a folder or end in {kinds}; got {place}"
            )
        return Item(source, place, formats.choose(offered, wanted, None), None, view)
    if kind == "tensor":
        raise InputError(
            "this model's result is a tensor, which makes no video; name a folder for its frames"
        )
    usual: View | None = None if kind == "image" else "overlay" if offered == ["json"] else "colormap"
    return Item(source, place, "npy", None, view or usual)


def _is_done(item: Item, ledger: Ledger | None) -> bool:
    if ledger and not ledger.results.has(ledger.name(item), item.destination):
        return False
    try:  # results are written whole or not at all
        return item.destination.stat().st_mtime >= max(file.stat().st_mtime for file in item.files)
    except FileNotFoundError:
        return False


def work(items: list[Item], summary: Summary, stages: Stages[Item], progress: Progress) -> Summary:
    """Only a few files are in hand at once, so memory does not grow with the folder."""
    done, ledger = 0, summary.ledger
    if ledger and items:
        ledger.results.forget(item.destination for item in items)
    progress(0, len(items))
    for item, outcome in outcomes(
        items, stages, lambda tile, tiles: progress(done + tile / tiles, len(items))
    ):
        if isinstance(outcome, Exception):
            summary.failed[item.source] = reason(outcome, str(item.source))
        else:
            summary.written.append(item.destination)
        if ledger:
            ledger.results.add(ledger.name(item), item.destination, summary.failed.get(item.source))
        progress(done := done + 1, len(items))
    return summary


def reason(error: Exception, name: str) -> str:
    """Why a file failed. Raises the error if no other file would fare better."""
    if isinstance(error, FatalError) or getattr(error, "errno", None) == errno.ENOSPC:
        raise error
    return (str(error) if isinstance(error, TapwiseError) else explain(error)).removeprefix(f"{name}: ")

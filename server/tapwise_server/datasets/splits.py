"""Which split a file is in, by the names of its folders."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

TRAIN, VALIDATION, TEST = SPLITS = ("train", "validation", "test")
_WORD = re.compile(
    # A word of its own, as in `DIV2K_valid_HR`, `val2017` or `TrainDataset`, and SegNet's `trainannot`.
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)"
    r"(?:(?![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?=annot))"
    # nnU-Net's `imagesTr` and `labelsTs`.
    r"|(?<=[a-z])(?:Tr|Ts|Va)(?![A-Za-z])"
)


class File(NamedTuple):
    name: str
    """In the dataset."""
    path: str
    """The same, without any folder that wraps the whole dataset."""
    level: int | None = None
    """Which of the path's folders names its split."""

    @property
    def folders(self) -> list[str]:
        return self.path.split("/")[:-1]


@lru_cache(maxsize=4096)
def named_by(name: str) -> str | None:
    """The split that a folder's or a list's name speaks of, if it speaks of just one."""
    found = {{"tr": TRAIN, "va": VALIDATION}.get(word[:2].lower(), TEST) for word in _WORD.findall(name)}
    return found.pop() if len(found) == 1 else None


def generalised(path: str) -> str:
    """With one word for every split, so that a pattern for the training files finds the others too."""
    return _WORD.sub("\0", path)


def by_folders(names: Sequence[str], may_be_classes: bool = False) -> dict[str, list[File]]:
    """In the order of `SPLITS`. What is in no split's folder trains, and so does the only split.

    With `may_be_classes`, `train/1.jpg` beside `bus/1.jpg` shows a train.
    """
    files = _unwrapped(names)
    folders = {tuple(file.folders) for file in files}
    if may_be_classes and not any(named_by(above) for path in folders for above in path[:-1]):
        last = {path[-1] for path in folders if path}
        if not all(map(named_by, last)):
            return _by_level(files, {path: _level(path, set()) for path in folders}, leave=TRAIN)
    trained = {each for path in folders for each in enumerate(path) if named_by(each[1]) == TRAIN}
    return _by_level(files, {path: _level(path, trained) for path in folders})


def _level(folders: Sequence[str], trained: set[tuple[int, str]]) -> int | None:
    """A longer name, such as `test_tube`, is a split's only at a depth that has a training folder too.

    Below the top, where folders are often scenes, that one must be named alike: not `train_station`.
    """
    for level, name in enumerate(folders):
        beside = (other for depth, other in trained if depth == level)
        alike = (not level or _WORD.fullmatch(other) or _rest(other) == _rest(name) for other in beside)
        if named_by(name) and (_WORD.fullmatch(name) or any(alike)):
            return level
    return None


def _rest(name: str) -> str:
    return "".join(filter(str.isalpha, generalised(name))).casefold()


def _by_level(
    files: Iterable[File], levels: dict[tuple[str, ...], int | None], leave: str | None = None
) -> dict[str, list[File]]:
    found = defaultdict[str, list[File]](list)
    for file in files:
        level = levels[folders := tuple(file.folders)]
        split = None if level is None else named_by(folders[level])
        found[split or TRAIN].append(file if split == leave else file._replace(level=level))
    if len(found) == 1:
        return {TRAIN: found.popitem()[1]}
    return {split: found[split] for split in SPLITS if split in found}


def shared_start(sequences: Collection[Sequence[str]]) -> Sequence[str]:
    """The letters, or the folders, that all of them begin with."""
    first, last = min(sequences, key=tuple), max(sequences, key=tuple)
    return first[: next((n for n, each in enumerate(first) if each != last[n]), len(first))]


def _unwrapped(names: Sequence[str]) -> list[File]:
    wrapper = "".join(shared_start(names)).rpartition("/")[0]
    return [File(name, name[len(wrapper) :].lstrip("/")) for name in names]

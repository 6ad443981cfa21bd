"""Which of a dataset's files are its inputs, and which its labels.

The families of files whose names pair up are the dataset's columns. Of those, the label is the one whose
path says so, or else whose pixels do. Where that leaves a choice, the user is asked.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from typing import Literal, NamedTuple

from tapwise_lowering.errors import InputError
from tapwise_server.datasets import pairing, patterns
from tapwise_server.datasets.pairing import Side
from tapwise_server.datasets.patterns import Family, words_in
from tapwise_server.datasets.samples import Sample
from tapwise_server.datasets.splits import File

Task = Literal["masks", "classes", "depth", "images"]
_INPUT_WORDS = words_in("image img input volume imaging rgb photo frame scan x lr low noisy blur")
_TASK_WORDS = {
    "masks": words_in(
        "mask label labeled labelled annotation annot trainannot ann seg segmentation trimap semantic"
    ),
    "depth": words_in("depth disparity disp"),
    "images": words_in("hr high clean sharp"),
}
_TRUTH_WORDS = words_in("gt truth groundtruth manual target")
"""These outrank `mask`, which beside them is where the camera sees."""
_USUAL_FOLDERS = ("masks", "labels", "label", "annotations", "depth", "hr", "y", "labelstr")
"""These rank with the truth, and so above `masks_old` or `seg`."""
_LABEL_WORDS = _TRUTH_WORDS.union(*_TASK_WORDS.values(), "y")
_EXTRA_WORDS = words_in("color colour instance inst object panoptic part superpixel overlay preview vis viz")
"""What comes beside the labels: a drawing of them, or labels of another kind."""
_SHOWN, _FEW_FILES = 6, 16


@dataclass(frozen=True)
class Wanted:
    """What a model takes and learns. The defaults are for looking at a dataset with no model."""

    task: Task | None = None
    inputs: Mapping[str, int | None] = field(default_factory=lambda: {"input": None})
    """Each input's name → its channels, if they may come as separate files, and else 1."""
    zoom: int = 1
    """A label's sides over its input's."""


class Roles(NamedTuple):
    inputs: Mapping[str, Sequence[str]]
    """Each input's name → its pattern, or one for each of its channels."""
    label: str


class NoPairsError(InputError):
    """Nothing in the dataset looks like inputs with label files."""


def find(
    files: Sequence[File],
    samples: Mapping[str, Sample],
    wanted: Wanted,
    inputs: Mapping[str, Sequence[str]] | None,
    label: str | None,
) -> Roles:
    """Fills in whichever of `inputs` and `label` is not given."""
    y = None if label is None else selected("label", label, files)
    rest = files if y is None else Family("", files).without(y).files
    xs = [selected("input", pattern, rest) for own in (inputs or {}).values() for pattern in own]
    if inputs and label:
        return Roles(inputs, label)
    columns = _columns(patterns.families(files), xs[0] if xs else None, y)
    choice = _Choice(columns, samples, wanted)
    if y is None:
        y = choice.label([c for c in columns if not (c.is_rest or any(c.names <= x.names for x in xs))])
    return Roles(inputs or choice.inputs([c for c in columns if c is not y], y), y.pattern)


def names_labels(pattern: str) -> bool:
    return bool(words_in(pattern) & _LABEL_WORDS)


def mask_folders(files: Sequence[File], samples: Mapping[str, Sample]) -> set[str]:
    """The files of the folders that hold masks by both their names and their pixels, beside photos."""
    if all(sample.is_mask_like for sample in samples.values()):
        return set()
    found = set[str]()
    for family in patterns.families(files):
        own = [samples[name] for name in family.names & samples.keys()]
        if family.in_folder and names_labels(family.pattern) and own and all(s.is_mask_like for s in own):
            found |= family.names
    return found


def selected(role: str, pattern: str, files: Sequence[File]) -> Family:
    if not (found := patterns.select(pattern, files)):
        others = " that is not a label" * (role == "input")
        has = f" The dataset has {_listed(patterns.families(files))}." if files else ""
        raise InputError(f"{role}: {pattern!r} matches no training file{others}.{has}")
    return Family(pattern, found)


def _columns(families: list[Family], x: Family | None, y: Family | None) -> list[Family]:
    side = cache(lambda family: Side.of(family.names))

    def quality(a: Family, b: Family) -> tuple[int, int]:
        return pairing.match(side(a), side(b)).quality

    couples = list(product([x] if x else families, [y] if y else families))
    named = [(a, b) for a, b in couples if _is_named_as_label(b, a)]
    if not (anchor := _best(named, families, quality) or _best(couples, families, quality)):
        raise NoPairsError(
            f"no files of the dataset pair up by name as inputs and labels. It has {_listed(families)}. "
            "It needs, say, `images/a.jpg` with `masks/a.png`, or `a.jpg` with `a_mask.png`."
        )
    columns, others = list(anchor), dict[Family, tuple[int, int]]()
    for family in families:
        # Any one file would pair with a lone input beside it, as `scan.nii` does with `mask.nii`.
        is_stray = len(family.files) == 1 and _folder(family) == _folder(anchor[0]) != _folder(anchor[1])
        if not is_stray and all(family.names.isdisjoint(column.names) for column in columns):
            others[family] = max(quality(family, anchor[1]), quality(anchor[0], family))
    for family in sorted(others, key=others.__getitem__, reverse=True):
        is_aligned = 2 * others[family][0] > min(len(each.files) for each in (family, *anchor))
        if is_aligned and all(family.names.isdisjoint(column.names) for column in columns):
            columns.append(family)
    return [c if c in (x, y) else _whole_folder(c, families, columns) for c in columns]


def _is_named_as_label(y: Family, x: Family) -> bool:
    """By a word that most of `x` lacks. A scene's folder holds labels too, which may pair with another's."""
    if not (words := (y.words - x.words) & _LABEL_WORDS):
        return False
    others = [own for name, own in x.words_by_file.items() if name not in y.names]
    return any(2 * sum(word in own for own in others) <= len(others) for word in words)


def _best(
    couples: Sequence[tuple[Family, Family]],
    families: Sequence[Family],
    quality: Callable[[Family, Family], tuple[int, int]],
) -> tuple[Family, Family] | None:
    """The most pairs, and then the fewest files left over. Labels may lie among their inputs."""

    def most_pairs(couple: tuple[Family, Family]) -> int:
        return min(len(couple[0].files), len(couple[1].files))

    # Among many files, some two will pair by chance.
    highest = (int(len(families[0].files) > _FEW_FILES), 0)
    best, known = None, {family.names for family in families}
    for a, b in sorted(couples, key=most_pairs, reverse=True):
        if most_pairs((a, b)) < highest[0]:
            break
        if not a.names.isdisjoint(b.names):
            if not b.names < a.names or len(a.files) - len(b.files) < highest[0]:
                continue
            if a in families and a.names - b.names in known:  # the rest has a pattern of its own
                continue
            a = a.without(b)
        if (found := quality(a, b)) > highest:
            best, highest = (a, b), found
    return best


def _whole_folder(column: Family, families: Sequence[Family], columns: Sequence[Family]) -> Family:
    """So that a file with no partner is noticed, and not left out by a pattern that happens to miss it."""
    others = [other for other in columns if other is not column]
    around = [
        family
        for family in families
        if family.in_folder
        and column.names < family.names
        and all(family.names.isdisjoint(other.names) for other in others)
    ]
    return max(around, key=lambda family: len(family.files), default=column)


class _Choice:
    def __init__(self, columns: Sequence[Family], samples: Mapping[str, Sample], wanted: Wanted) -> None:
        self._wanted, shared = wanted, frozenset.intersection(*(column.words for column in columns))
        self._words = {column: column.words - shared for column in columns}
        self._samples = {c: [samples[name] for name in sorted(c.names & samples.keys())] for c in columns}

    def label(self, candidates: Sequence[Family]) -> Family:
        if not candidates:
            raise InputError("`input` selects all the files that pair up, and leaves none to be the labels")
        best = _top(candidates, self._as_label)
        if len(best) > 1:
            rest = [column for column in self._words if column not in best]
            x = min(rest or best, key=self._as_label)
            error = InputError if any(self._words[c] & _LABEL_WORDS for c in best) else NoPairsError
            options = [_typed({"input": x.pattern, "label": y.pattern}) for y in best if y is not x]
            options += [_typed({"input": best[1].pattern, "label": x.pattern})] * (not rest)
            raise error(f"say which files are the labels. Write {_either(options)}.")
        return best[0]

    def inputs(self, candidates: Sequence[Family], y: Family) -> dict[str, list[str]]:
        wanted = self._wanted.inputs
        if len(wanted) > 1:
            return self._by_name(candidates, y)
        ((name, channels),) = wanted.items()
        plain = _top(candidates, lambda x: not self._words[x] & (_LABEL_WORDS | _EXTRA_WORDS))
        are_scans = all(len(s.sides) == 3 and s.channels == 1 for x in plain for s in self._samples[x])
        if len(plain) == channels or (channels is None and are_scans and all(map(self._samples.get, plain))):
            return {name: sorted(x.pattern for x in plain)}
        plain = _top(plain, lambda x: self._has_zoom(x, y))
        _refuse_other_cases(plain, y)
        best = _top(plain, lambda x: bool(self._words[x] & _INPUT_WORDS))
        best = [x for x in best if all(_tokens(x) < _tokens(o) for o in best if o is not x)] or best
        if len(best) > 1:
            options = [_typed({"input": x.pattern, "label": y.pattern}) for x in best]
            listed = f" A list of {channels} patterns gives a file to each channel." * ((channels or 1) > 1)
            raise InputError(f"say which files are the inputs. Write {_either(options)}.{listed}")
        return {name: [best[0].pattern]}

    def _by_name(self, candidates: Sequence[Family], y: Family) -> dict[str, list[str]]:
        names = list(self._wanted.inputs)
        found = {n: [x.pattern for x in candidates if n.lower() in _tokens(x)] for n in names}
        if all(len(own) == 1 for own in found.values()):
            return found
        guess = {name: candidates[n % len(candidates)].pattern for n, name in enumerate(names)}
        raise InputError(
            f"the model has the inputs {names}; say which files go to each, as in "
            f"{_typed({'input': guess, 'label': y.pattern})}"
        )

    def _as_label(self, column: Family) -> tuple[int, ...]:
        words, samples = self._words[column], self._samples[column]
        if words & _LABEL_WORDS:
            own = _TASK_WORDS.get(self._wanted.task or "masks", frozenset())
            is_other_task = bool(words & (_LABEL_WORDS - _TRUTH_WORDS - own)) and not words & own
            is_truth = bool(words & _TRUTH_WORDS) or column.pattern.lower() in _USUAL_FOLDERS
            return 2, not words & (_EXTRA_WORDS | {"rgb"}), not is_other_task, is_truth
        if words & _INPUT_WORDS:
            return (0,)
        if self._wanted.task == "images":
            return 1, samples[0].sides[0] * (self._wanted.zoom > 1) if samples else 0
        are_flat = bool(samples) and all(s.is_mask_like for s in samples)
        are_grey = bool(samples) and all(s.channels == 1 and not s.is_lossy for s in samples)
        return 1, not words & _EXTRA_WORDS, are_flat, are_grey

    def _has_zoom(self, x: Family, y: Family) -> bool:
        sides = {sample.sides[0] * self._wanted.zoom for sample in self._samples[x]}
        return any(sample.sides[0] in sides for sample in self._samples[y])


def _refuse_other_cases(inputs: Sequence[Family], y: Family) -> None:
    """With `images/cat_1` and `masks/cat_1`, `images/scan_1` is a case that lacks a mask."""
    named = [x for x in inputs if not _stems(x).isdisjoint(_stems(y))]
    for x, other in product(named, inputs):
        if other not in named and _folder(other) == _folder(x):
            raise InputError(
                f"{other.files[0].name} has no file of the same name in {y.pattern!r}. "
                f"{_typed({'input': x.pattern})} leaves such files out."
            )


def _top(columns: Sequence[Family], rank: Callable[[Family], tuple[int, ...] | int]) -> list[Family]:
    highest = max(map(rank, columns))
    return [column for column in columns if rank(column) == highest]


def _folder(family: Family) -> list[str]:
    return family.files[0].folders


def _stems(family: Family) -> set[str]:
    return {patterns.stem(name).rpartition("/")[2].casefold() for name in family.names}


def _tokens(family: Family) -> set[str]:
    """Of its pattern. `train` has fewer than `train_hq`, and is the plainer."""
    return set(re.findall(r"[^\W_]+", family.pattern.lower()))


def _typed(fields: Mapping[str, object]) -> str:
    return " with ".join(f"`{key}: {json.dumps(value, ensure_ascii=False)}`" for key, value in fields.items())


def _either(options: Sequence[str]) -> str:
    return ", or ".join(options[:_SHOWN]) + f", or one of {len(options) - _SHOWN} more" * (
        len(options) > _SHOWN
    )


def _listed(families: Sequence[Family]) -> str:
    shown = [family for family in families if family.in_folder] or families
    counts = [f"{len(f.files):,} in {f.pattern!r}, such as {f.files[0].name}" for f in shown[:_SHOWN]]
    return "; ".join(counts) + f"; and {len(shown) - _SHOWN} more folders" * (len(shown) > _SHOWN)

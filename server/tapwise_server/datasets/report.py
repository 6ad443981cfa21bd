"""What was understood of a dataset, with no model: its pairs, its splits and its classes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tapwise_export.errors import naming
from tapwise_export.media.formats import MAX_PIXELS
from tapwise_server.datasets import label_files, layouts, texts
from tapwise_server.datasets.classes import meant
from tapwise_server.datasets.contents import Contents
from tapwise_server.datasets.examples import Example
from tapwise_server.datasets.layouts import Layout, Selection
from tapwise_server.datasets.prefetching import prefetched
from tapwise_server.datasets.roles import Task, Wanted
from tapwise_server.datasets.sources import Source

MASKS, MAX_VALUES, _EXAMPLES = 500, 1000, 3


@dataclass(frozen=True)
class Pair:
    inputs: list[str]
    label: str


@dataclass(frozen=True)
class Split:
    count: int
    first: list[Pair]


@dataclass(frozen=True)
class ClassCount:
    value: str
    """A mask's value or colour, or a class's name, as a job's `classes` takes it."""
    name: str | None
    """From the dataset's legend."""
    files: dict[str, int]
    """By split."""
    pixels: int | None = None


@dataclass(frozen=True)
class Report:
    task: Task | None = None
    """What the labels are. None for a dataset of tensors."""
    input: dict[str, list[str]] | None = None
    label: str | None = None
    """With `input`, the patterns that select the files."""
    splits: dict[str, Split] = field(default_factory=dict)
    classes: list[ClassCount] = field(default_factory=list)
    masks_read: int = 0
    """How many masks the counts are of."""
    unused: int = 0
    """Pictures that are in no example."""
    notes: list[str] = field(default_factory=list)
    columns: dict[str, dict[str, Any]] = field(default_factory=dict)


def of(
    contents: Contents,
    source: Source,
    selection: Selection,
    task: Task | None = None,
    masks: int = MASKS,
    max_pixels: int = MAX_PIXELS,
) -> Report:
    """It reads up to `masks` of each split's masks, evenly spread."""
    layout = layouts.find(contents, Wanted(task), selection)
    task = task or _task(layout, contents)
    counts, read, notes = list[ClassCount](), 0, list(layout.notes)
    if task == "classes":
        counts = _of_classes(layout)
    elif task == "masks":
        chosen = [(s, e) for s, own in layout.splits.items() for e in own[:: -(-len(own) // masks)]]
        counts, read = _of_masks(chosen, source, texts.legend(contents.texts), max_pixels, notes), len(chosen)
    pairs = {split: list(map(_pair, own)) for split, own in layout.splits.items()}
    used = {name for own in pairs.values() for pair in own for name in (*pair.inputs, pair.label)}
    return Report(
        task,
        layout.roles and {name: list(own) for name, own in layout.roles.inputs.items()},
        layout.roles and layout.roles.label,
        {split: Split(len(own), own[:_EXAMPLES]) for split, own in pairs.items()},
        counts,
        read,
        len({*contents.files} - used),
        notes,
    )


def _pair(example: Example) -> Pair:
    return Pair([name for files in example.files.values() for name in files], example.label)


def _task(layout: Layout, contents: Contents) -> Task:
    if layout.roles is None:
        return "classes"
    labels = {example.label for own in layout.splits.values() for example in own}
    samples = [sample for name, sample in contents.sampled.items() if name in labels]
    are_volumes = all(len(sample.sides) == 3 for sample in samples)  # those are too large to sample, too
    if are_volumes or any(s.is_mask_like or s.palette or (s.is_lossy and s.channels == 1) for s in samples):
        return "masks"
    return "depth" if samples[0].channels == 1 else "images"


def _of_classes(layout: Layout) -> list[ClassCount]:
    counts = {split: Counter(example.label for example in own) for split, own in layout.splits.items()}
    names = sorted({name for own in counts.values() for name in own})
    return [ClassCount(name, None, {split: own[name] for split, own in counts.items()}) for name in names]


def _of_masks(
    chosen: Sequence[tuple[str, Example]],
    source: Source,
    legend: texts.Legend | None,
    max_pixels: int,
    notes: list[str],
) -> list[ClassCount]:
    def count(example: Example) -> Counter[int] | None:
        with naming(example.label):
            if (mask := label_files.read(source.whole(example.label), None, None, max_pixels)).is_lossy:
                return None
            present, pixels = (each.tolist() for each in label_files.counted(mask.codes))
            return Counter(dict(zip(meant(mask, present), pixels, strict=True)))

    pixels, files, lossy = Counter[int](), {split: Counter[int]() for split, _ in chosen}, []
    for (split, example), own in zip(chosen, prefetched(count, (each for _, each in chosen)), strict=True):
        if own is None:
            lossy.append(example.label)
            continue
        pixels.update(own)
        files[split].update(own.keys())
        if len(pixels) > MAX_VALUES:
            notes.append(f"The masks hold over {MAX_VALUES:,} values or colours, so they are no class ids.")
            return []
    if lossy:
        notes.append(
            f"{len(lossy):,} masks, such as {lossy[0]}, are JPEG or otherwise lossy, and are not counted. "
            "They train only if they are black and white, with `classes: {0: 0, 255: 1}`."
        )
    names, in_color = legend.names if legend else {}, max(pixels, default=0) >= label_files.COLOR
    found: dict[str, ClassCount] = {}
    for code in sorted(pixels):  # among colours, a mask that happens to be all grey is of colours too
        key = label_files.shown(label_files.as_color(code) if in_color else code)
        earlier = found.get(key, ClassCount(key, None, dict.fromkeys(files, 0), 0))
        by_split = {split: earlier.files[split] + own[code] for split, own in files.items()}
        found[key] = ClassCount(key, names.get(key), by_split, (earlier.pixels or 0) + pixels[code])
    return list(found.values())

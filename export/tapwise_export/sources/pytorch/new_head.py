"""For an export with `classes`: the tensors that a model cannot take from its checkpoint."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

Shapes = Mapping[str, tuple[int, ...]]

log = logging.getLogger(__name__)


def in_checkpoint(
    model: Shapes, saved: Shapes, missing: Collection[str], count: int
) -> tuple[list[str], list[str]]:
    """The tensors of the model's head that the file does not fill, and those of a head that the model lacks.

    A tensor that differs for any other reason is in neither list, so the caller still refuses it.
    """
    counts = {count, count + 1}  # a detector adds a class for the background
    fresh = _resized(model, saved, counts)
    in_file = {module for name in saved for module in _modules_of(name)}
    if not in_file.intersection(module for name in model for module in _modules_of(name)):
        return fresh, []
    with_classes = {m for name in missing if counts.intersection(model[name][:1]) for m in _modules_of(name)}
    absent = [name for name in missing if (with_classes - in_file).intersection(_modules_of(name))]
    own = {_modules_of(name)[0] for name in model}
    return [*fresh, *absent], [name for name in saved if absent and _modules_of(name)[0] not in own]


def _resized(model: Shapes, saved: Shapes, counts: Collection[int]) -> list[str]:
    """Those whose sizes differ only as the count of classes does."""
    differences = {
        name: {(new, old) for new, old in zip(model[name], shape, strict=True) if new != old}
        for name, shape in saved.items()
        if name in model and len(model[name]) == len(shape) and model[name] != shape
    }
    outputs = ((model[name][0], saved[name][0]) for name in differences)
    if (classes := next(((new, old) for new, old in outputs if new != old and new in counts), None)) is None:
        return []
    found = [n for n, each in differences.items() if all(a * classes[1] == b * classes[0] for a, b in each)]
    # With half the classes and half the width, every layer differs in that ratio.
    keeps_a_layer = any(len(shape) > 1 and name not in found for name, shape in model.items())
    return [name for name in found if keeps_a_layer or differences[name] == {classes}]


def _modules_of(name: str) -> list[str]:
    """`a.b.weight` → `a`, `a.b` and itself."""
    parts = name.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


def report(fresh: Sequence[str], count: int) -> None:
    if fresh:
        log.warning("For %d classes, these tensors are made afresh: %s", count, ", ".join(fresh))
    else:
        log.warning("The checkpoint's head has %d classes already, so it is kept, with the new names.", count)


@contextmanager
def seeded() -> Iterator[None]:
    """So that exporting again gives the same head. The caller's random state is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield

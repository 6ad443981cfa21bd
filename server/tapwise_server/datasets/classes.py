"""From a mask's values or colours, or a folder's name, to class ids."""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.signature import check_names
from tapwise_server.datasets import label_files
from tapwise_server.datasets.label_files import COLOR, LabelFile
from tapwise_server.datasets.texts import Legend

IGNORE = -1
AMBIGUITY = "it holds 255, which means foreground in some datasets and ignore in others."
QUESTION = (
    f"{AMBIGUITY} Say which, with "
    "`classes: {0: 0, 255: 1}` for foreground, or `ignore_index: 255` (in a training job, under `loss`)."
)
_LOSSY = "it is a JPEG or has other lossy compression, whose noise changes a mask's class ids."
_BLACK_AND_WHITE = {0, 255}
_NEAR, _BLURRED_SHARE = 64, 0.1
"""In a black and white JPEG, at most this share of the pixels is further than that from both."""
_VOID = ("void", "ignore", "ignored", "unlabeled", "unlabelled")


@dataclass(frozen=True)
class Classes:
    count: int
    names: Sequence[str] | None
    given: Mapping[str, int | str] | None
    """The job's `classes`."""
    ignored: int | None

    def of_folders(self, folders: Sequence[str]) -> list[int]:
        if self.given is not None:
            check_names("folder in classes", self.given, folders)
            return [self._id(self.given[folder]) for folder in folders]
        lowered = [name.casefold() for name in self.names or ()]
        if all(folder.casefold() in lowered for folder in folders):
            return [lowered.index(folder.casefold()) for folder in folders]
        if all(folder.isascii() and folder.isdigit() and int(folder) < self.count for folder in folders):
            return [int(folder) for folder in folders]
        if self.names is None and len(folders) == self.count:
            return list(range(self.count))
        raise InputError(
            f"the dataset's class folders are {_listed(folders)}, and the model has {self._described}. "
            f"Say which is which, as in `classes: {{{folders[0]}: 0}}`."
        )

    def with_legend(self, legend: Legend, is_needed: bool) -> "Classes":
        """The dataset's own names for its values or colours, in place of the job's `classes`."""
        ids = {name.casefold(): number for number, name in enumerate(self.names or ())}
        by_name = {
            key: ids.get(name.casefold(), "ignore" if name.casefold() in _VOID else None)
            for key, name in legend.names.items()
        }
        if ids and None not in by_name.values():
            return replace(self, given={key: to for key, to in by_name.items() if to is not None})
        if not ids and len(legend.names) == self.count:
            in_order = {key: number for number, key in enumerate(legend.names)}
            if is_needed or list(in_order) == list(map(str, range(self.count))):
                return replace(self, names=list(legend.names.values()), given=in_order if is_needed else None)
        if is_needed:
            raise InputError(
                f"{legend.file} gives the masks' colours the classes {_listed(list(legend.names.values()))}, "
                f"and the model has {self._described}. "
                f'Say which is which, as in `classes: {{"{next(iter(legend.names))}": 0}}`.'
            )
        return self

    @cached_property
    def table(self) -> dict[int, int] | None:
        return None if self.given is None else {_code(key): self._id(to) for key, to in self.given.items()}

    def of_mask(self, mask: LabelFile) -> NDArray[np.int32]:
        """[*spatial], with `IGNORE` where a pixel does not count."""
        codes, present = self._codes(mask)
        ids = np.array([self._class(code, mask) for code in self._meant(mask, present)], np.int32)
        if codes.dtype.itemsize > 2:
            return np.asarray(ids[np.searchsorted(present, codes)])
        by_code = np.zeros(present[-1] + 1, np.int32)
        by_code[present] = ids
        return np.asarray(by_code[codes])

    def checked(self, mask: LabelFile) -> dict[int, int]:
        """Refuses what `of_mask` would. If a palette's indices are taken for ids, it gives their colours."""
        present = self._codes(mask)[1]
        for code in (codes := self._meant(mask, present)):
            self._class(code, mask)
        if mask.palette is None or self.table or codes != present:
            return {}
        palette = mask.palette[: present[-1] + 1]
        colors = label_files.packed(palette[present]).tolist()
        return {} if _repeats_a_color(palette) else dict(zip(present, colors, strict=True))

    def _codes(self, mask: LabelFile) -> tuple[NDArray[Any], list[int]]:
        codes = self._unblurred(mask) if mask.is_lossy else mask.codes
        return codes, label_files.counted(codes)[0].tolist()

    def _meant(self, mask: LabelFile, present: list[int]) -> list[int]:
        return meant(mask, present, (self.table or {}).keys(), self.count)

    def _unblurred(self, mask: LabelFile) -> NDArray[np.uint8]:
        """Compression moves values by a few levels. Only black and white are far enough apart for that."""
        values = mask.values.max(-1)
        in_between = np.mean((values >= _NEAR) & (values <= 255 - _NEAR))
        if 0 < values.max() < 128 or in_between > _BLURRED_SHARE:
            raise InputError(f"{_LOSSY} Make the masks again from their source, and save them as PNG.")
        if (self.table or {}).keys() != _BLACK_AND_WHITE:
            raise InputError(
                f"{_LOSSY} Save the masks as PNG. If they are only black and white, "
                "`classes: {0: 0, 255: 1}` takes each pixel as the nearer of the two."
            )
        return np.where(values >= 128, np.uint8(255), np.uint8(0))

    def _class(self, code: int, mask: LabelFile) -> int:
        table = self.table
        grey = label_files.as_color(code) if mask.palette is None else code
        plain = code & 255 if code == COLOR + (code & 255) * 0x010101 else code
        for form in (code, grey, plain):
            if table and form in table:
                return table[form]
        if code == self.ignored:
            return IGNORE
        if table is None and 0 <= code < self.count:
            return code
        if table is None and code == 255:
            raise InputError(QUESTION)
        held = f"the {'colour' if code >= COLOR else 'value'} {label_files.shown(code)}"
        if table is not None:
            raise InputError(f"it holds {held}, which the job's `classes` does not list.")
        raise InputError(
            f"it holds {held}, and the model's classes are 0 to {self.count - 1}. The job's `classes` maps "
            "values or colours to them, and `tapwise datasets show` lists those that the masks hold."
        )

    @property
    def _described(self) -> str:
        return f"the classes {_listed(self.names)}" if self.names else f"{self.count} classes"

    def _id(self, to: int | str) -> int:
        if isinstance(to, str) and to in (self.names or ()):
            return list(self.names or ()).index(to)
        text = str(to).strip().lower()
        if text in ("ignore", str(self.ignored)):
            return IGNORE
        if re.fullmatch(r"\d{1,9}", text, re.ASCII) and int(text) < self.count:
            return int(text)
        named = f", one of {_listed(self.names)}" if self.names else ""
        raise InputError(f"classes: expected an id from 0 to {self.count - 1}{named} or ignore, got {to!r}")


class Palettes:
    """A palette's indices are class ids only if they mean the same colours in every mask."""

    def __init__(self) -> None:
        self._first: dict[int, tuple[str, int, int]] = {}
        """By index, and also by colour: the first file that had it, with its index and its colour there."""

    def add(self, name: str, colors: Mapping[int, int]) -> None:
        for index, color in colors.items():
            for key in (index, color):
                other, *entry = self._first.setdefault(key, (name, index, color))
                if entry != [index, color]:
                    raise InputError(
                        f"{other} and {name} have different palettes, so their indices may be no class ids. "
                        "Say what each colour means, as in "
                        f'`classes: {{"{label_files.shown(color)}": {index}}}`, '
                        f"or each index, as in `classes: {{{index}: {index}}}`."
                    )


def meant(mask: LabelFile, present: list[int], listed: Set[int] = frozenset(), count: int = 2) -> list[int]:
    """What the mask's codes stand for. A palette's indices are class ids, unless it only stores greys.

    Optimisers and GIF writers give a grey picture a palette, in an order that differs from file to file.
    `listed` are the codes in the job's `classes`, and `count` is the model's classes.
    """
    if mask.is_one_bit:
        return present if not listed or 1 in listed else [255 * code for code in present]
    if (palette := mask.palette) is None:
        return present
    colors: list[int] = label_files.packed(palette[present]).tolist()
    if max(listed, default=0) >= COLOR:
        return colors
    greys, used = [color & 255 for color in colors], palette[: present[-1] + 1, 0].tolist()
    if _repeats_a_color(palette[: len(used)]):
        return present
    if (palette == palette[:, :1]).all():
        # The job may list the indices of a palette that runs from black upwards.
        are_indices = used[0] == 0 and used == sorted(used) and listed >= {*present}
        return present if are_indices and not listed >= {*greys} else greys
    is_binary = listed == _BLACK_AND_WHITE if listed else count == 2
    return greys if is_binary and {*colors} <= {COLOR, COLOR + 0xFFFFFF} else present


def _repeats_a_color(palette: NDArray[Any]) -> bool:
    """Such a palette was never meant to be seen, so only its indices count."""
    return len(np.unique(label_files.packed(palette))) < len(palette)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:12])) + f" and {len(names) - 12} more" * (len(names) > 12)


def _code(key: str) -> int:
    text = key.strip()
    if re.fullmatch(r"-?\d{1,9}", text, re.ASCII):
        return int(text)
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        return COLOR + int(text[1:], 16)
    parts = re.split(r"\s*,\s*|\s+", text.strip("()[] "))
    if len(parts) == 3 and all(re.fullmatch(r"\d{1,3}", p, re.ASCII) and int(p) < 256 for p in parts):
        return COLOR + int.from_bytes(bytes(map(int, parts)))
    raise InputError(f'classes: expected a value such as 255 or a colour such as "#ff8000", got {key!r}')

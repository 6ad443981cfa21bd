"""What `tapwise datasets show` prints."""

import json
from collections.abc import Mapping
from typing import Any

from tapwise.cli import tables

_TASKS = {
    "masks": "Each label is a mask.",
    "classes": "Each label is the class of a whole picture.",
    "depth": "Each label is a depth map.",
    "images": "Each label is a target image.",
}
_FILES = 4
"""Of one case. A DICOM series has hundreds."""


def text(report: Mapping[str, Any]) -> str:
    if report["task"] is None:
        columns = ((name, column["dtype"], column["shape"]) for name, column in report["columns"].items())
        return tables.table(("COLUMN", "DTYPE", "SHAPE"), columns)
    notes = [*report["notes"], *[f"{report['unused']:,} files are in no example."] * bool(report["unused"])]
    parts = (_patterns(report), _splits(report["splits"]), _classes(report), "\n".join(notes))
    shown = "\n\n".join(filter(None, parts))
    # A file's name must not steer the terminal.
    return "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in shown)


def _patterns(report: Mapping[str, Any]) -> str:
    lines = [_TASKS[report["task"]]]
    if report["label"] is not None:
        (own,) = report["input"].values()
        fields = {"input": own if len(own) > 1 else own[0], "label": report["label"]}
        lines += [f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in fields.items()]
    return "\n".join(lines)


def _splits(splits: Mapping[str, Any]) -> str:
    rows = [
        (*((name, f"{split['count']:,}") if number == 0 else ("", "")), _files(pair["inputs"]), pair["label"])
        for name, split in splits.items()
        for number, pair in enumerate(split["first"])
    ]
    return tables.table(("SPLIT", "EXAMPLES", "INPUT", "LABEL"), rows)


def _files(names: list[str]) -> str:
    if len(names) > _FILES:
        return f"{names[0]} and {len(names) - 1} more"
    return " + ".join([names[0], *(name.rpartition("/")[2] for name in names[1:])])


def _classes(report: Mapping[str, Any]) -> str:
    classes, splits = report["classes"], list(report["splits"])
    files = [[f"{each['files'].get(split, 0):,}" for split in splits] for each in classes]
    header = [f"{split.upper()} FILES" for split in splits]
    if report["task"] == "classes":
        return tables.table(
            ("CLASS", *header), ((c["value"], *own) for c, own in zip(classes, files, strict=True))
        )
    total, named = sum(each["pixels"] for each in classes), any(each["name"] for each in classes)
    rows = (
        (each["value"], *[each["name"]] * named, f"{each['pixels']:,}", f"{each['pixels'] / total:.2%}", *own)
        for each, own in zip(classes, files, strict=True)
    )
    table = tables.table(("VALUE", *["NAME"] * named, "PIXELS", "SHARE", *header), rows)
    count = sum(split["count"] for split in report["splits"].values())
    if table and report["masks_read"] < count:
        table += f"\nThese counts are of {report['masks_read']:,} of the {count:,} masks. --masks reads more."
    return table

"""The manifest beside a folder's results: a line of JSON for each, which says what made it."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tapwise_export.format.storage import write_bytes

NAME = ".tapwise-manifest.jsonl"
_SAME = ("digest", "precision", "view")
"""What must match for a result to count as done. A bundle keeps its digest under any name."""


def origin(model: str, digest: str, view: str | None, precision: str = "full") -> dict[str, str]:
    made = {"model": model, "digest": digest, "view": view, "precision": precision != "full" and precision}
    return {key: value for key, value in made.items() if isinstance(value, str)}


def line(
    source: str, made_by: Mapping[str, str], result: str | None = None, error: str | None = None
) -> bytes:
    outcome = {"result": result} if error is None else {"error": error}
    return json.dumps({"input": source, **outcome, **made_by}).encode() + b"\n"


def entries(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """A line that a kill cut short is left out, so its file is done again."""
    for text in lines:
        with suppress(ValueError):
            if isinstance(entry := json.loads(text), dict) and isinstance(entry.get("result", ""), str):
                yield entry


class Results:
    """The manifest of one folder."""

    def __init__(self, folder: Path, made_by: Mapping[str, str]) -> None:
        self._folder, self._path, self._made_by = folder, folder / NAME, made_by
        lines = self._path.read_bytes().splitlines() if self._path.is_file() else []
        self._known = {entry["result"]: entry for entry in entries(lines) if "result" in entry}

    def has(self, source: str, result: Path) -> bool:
        entry = self._known.get(self._name(result), {})
        return entry.get("input") == source and all(entry.get(k) == self._made_by.get(k) for k in _SAME)

    def forget(self, results: Iterable[Path]) -> None:
        """Before they are replaced: after a kill, no line may vouch for another model's file."""
        for result in results:
            self._known.pop(self._name(result), None)
        if self._path.is_file():
            write_bytes(self._path, b"".join(json.dumps(e).encode() + b"\n" for e in self._known.values()))

    def add(self, source: str, result: Path, error: str | None = None) -> None:
        self.append(line(source, self._made_by, self._name(result), error))

    def append(self, lines: bytes) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            file.write(lines)

    def _name(self, result: Path) -> str:
        return Path(os.path.relpath(result, self._folder)).as_posix()

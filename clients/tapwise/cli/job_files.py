"""A training job's file, and the local datasets that it names."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tapwise.cli.datasets import ID
from tapwise_export.format import documents
from tapwise_lowering.errors import InputError

_SHARE = re.compile(r"\s*0?\.\d+\s*")


def read(path: Path) -> dict[str, Any]:
    try:
        job = documents.read(path)
    except InputError as error:
        hint = '. A pattern that starts with * needs quotes, as in "*_mask.png".' * ("alias" in str(error))
        raise InputError(f"{error}{hint}") from None
    if not isinstance(job, dict):
        raise InputError(f"{path}: expected a job's fields, such as `model: unet`, got {repr(job)[:60]}")
    if job.setdefault("kind", "train") != "train":
        raise InputError(f"{path}: expected the kind train, got {job['kind']!r}")
    for name in ("model", "dataset", "label", "input"):  # YAML takes a folder named 2024 for a number
        if type(job.get(name)) is int:
            job[name] = str(job[name])
    plain: dict[str, Any] = _as_json(job, "")
    return plain


def _as_json(value: Any, place: str) -> Any:
    if isinstance(value, dict):
        if flags := [key for key in value if isinstance(key, bool)]:
            raise InputError(f"{place or 'the job'}: YAML reads a key as {flags[0]}; put it in quotes")
        return {str(key): _as_json(inner, f"{place}.{key}".removeprefix(".")) for key, inner in value.items()}
    if isinstance(value, list):
        return [_as_json(inner, place) for inner in value]
    is_plain = (
        value is None or isinstance(value, str | int) or (isinstance(value, float) and value - value == 0)
    )
    return value if is_plain else str(value)  # a date, or a NaN for the server to refuse


def with_datasets(job: Mapping[str, Any], folder: Path, upload: Callable[[Path], str]) -> dict[str, Any]:
    """The job with an id for each path, which counts from `folder`."""
    named = {name: job[name] for name in ("dataset", "validation") if isinstance(job.get(name), str)}
    paths = {}
    for name, text in named.items():
        path = folder / Path(text.strip()).expanduser()
        if text.strip() and path.exists():
            paths[name] = path
        elif not (ID.fullmatch(text) or (name == "validation" and _SHARE.fullmatch(text))):
            raise InputError(f"{name}: there is no file or folder {path}, and {text!r} is no dataset's id")
    return {**job, **{name: upload(path) for name, path in paths.items()}}

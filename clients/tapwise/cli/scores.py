"""The results of evaluations as text, with a column for each model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from tapwise.cli.tables import table

Result: TypeAlias = Mapping[str, Any]
_MAX_CLASSES, _MAX_CONFUSION = 200, 12
"""With more classes than these, the table is left to --json."""
_COUNTS = ("pixels", "samples")
_SHOWN_TO_COMPARE = ("iou", "dice", "f1")


def text(results: Sequence[Result]) -> str:
    first = results[0]
    heading = f"Scored {first['samples']:,} samples (split: {first['split']})."
    parts = [heading, _metrics(results), _classes(results)]
    parts += [part(result) for part in (_confusion, _worst) for result in results]
    return "\n\n".join(filter(None, parts))


def _name(result: Result) -> str:
    return f"{result['model']}@{result['version']}" if result["version"] else str(result["model"])


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"


def _printable(name: str) -> str:
    """A file's name may hold what a terminal would obey, or cannot show."""
    return name if name.isprintable() else ascii(name)


def _metrics(results: Sequence[Result]) -> str:
    names = {
        name: None for r in results for name, value in r["metrics"].items() if not isinstance(value, list)
    }
    rows = ([name, *(_number(result["metrics"].get(name)) for result in results)] for name in names)
    return table(["METRIC", *map(_name, results)], rows)


def _by_name(result: Result) -> Iterator[tuple[tuple[str, int], Mapping[str, Any]]]:
    """Versions may order their classes differently, and two classes may share a name."""
    seen: dict[str, int] = {}
    for entry in result["metrics"].get("classes", ()):
        seen[entry["name"]] = seen.get(entry["name"], 0) + 1
        if any(entry[key] is not None for key in _SHOWN_TO_COMPARE if key in entry):
            yield (entry["name"], seen[entry["name"]]), entry


def _classes(results: Sequence[Result]) -> str:
    found = [dict(_by_name(result)) for result in results]
    classes = {key: entry for own in found for key, entry in own.items()}
    if len(classes) > _MAX_CLASSES:
        return f"--json gives the scores of each of the {len(classes):,} classes."
    keys = {key: None for entry in classes.values() for key in entry if key != "name"}
    counts = [key for key in keys if key in _COUNTS]
    scores = [key for key in keys if key in _SHOWN_TO_COMPARE or (len(results) == 1 and key not in counts)]
    titles = [f"{key.upper()} {_name(r)}" if results[1:] else key.upper() for key in scores for r in results]
    rows = (
        [
            _printable(name[0]),
            *(_number(entry.get(key)) for key in counts),
            *(_number(own.get(name, {}).get(key)) for key in scores for own in found),
        ]
        for name, entry in classes.items()
    )
    return table(["CLASS", *map(str.upper, counts), *titles], rows)


def _confusion(result: Result) -> str:
    matrix = result["metrics"].get("confusion", ())
    if not 0 < len(matrix) <= _MAX_CONFUSION:
        return ""
    names = [_printable(entry["name"]) for entry in result["metrics"]["classes"]]
    names = ["background", *names][-len(matrix) :]  # a model with one mask has no class for the rest
    rows = ([name, *map(_number, row)] for name, row in zip(names, matrix, strict=True))
    return (
        f"Confusion matrix of {_name(result)}, with a row for each true class:\n{table(['', *names], rows)}"
    )


def _worst(result: Result) -> str:
    if not (worst := result["worst"]):
        return ""
    notes = [key for key in ("label", "predicted") if key in worst[0]]
    rows = (
        [_number(entry["score"]), *(_printable(entry[key]) for key in (*notes, "input"))] for entry in worst
    )
    header = [title.upper() for title in (worst[0]["metric"], *notes, "input")]
    return f"Worst samples of {_name(result)}:\n{table(header, rows)}"

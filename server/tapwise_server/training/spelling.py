"""The short forms and other names that people use in a job, written out as `Recipe` has them."""

import re
from collections.abc import Mapping
from typing import Any

_NAMES = {
    **dict.fromkeys(("ce", "crossentropy"), "cross_entropy"),
    **dict.fromkeys(("bce", "bce_with_logits", "binary_crossentropy"), "binary_cross_entropy"),
    "mae": "l1",
    "bfloat16": "bf16",
    "miou": "mean_iou",
}


def written_out(job: Mapping[str, Any]) -> dict[str, Any]:
    """An empty value, as YAML allows, means the default."""
    fields = _present(job)
    for name in ("precision", "mode", "keep", "metric"):
        if name in fields:
            fields[name] = _word(fields[name])
    for name in ("optimizer", "schedule"):
        if name in fields:
            fields[name] = _named(fields[name])
    if "loss" in fields:
        loss = fields["loss"].split("+") if isinstance(fields["loss"], str) else fields["loss"]
        fields["loss"] = [_named(each) for each in _listed(loss)]
    if "freeze" in fields:
        fields["freeze"] = _listed(fields["freeze"])
    if isinstance(augment := fields.get("augment"), dict):
        augment = fields["augment"] = _present(augment)
        if isinstance(augment.get("flip"), bool):
            augment["flip"] = ["horizontal"] * augment["flip"]
        augment |= {
            name: [_word(v) for v in _listed(augment[name])] for name in ("crop", "flip") if name in augment
        }
    if isinstance(share := fields.get("validation"), str) and re.fullmatch(r"\s*0?\.\d+\s*", share):
        fields["validation"] = float(share)
    return fields


def _present(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _word(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    word = re.sub(r"[-\s]", "_", value.strip().lower())
    return _NAMES.get(word, word)


def _named(value: Any) -> Any:
    value = {"name": value} if isinstance(value, str) else value
    if not isinstance(value, dict):
        return value
    return {key: _word(inner) if key == "name" else inner for key, inner in _present(value).items()}

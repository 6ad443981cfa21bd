"""Settings files, in YAML or JSON, however an editor saved them."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from tapwise_lowering.errors import InputError

MAX_BYTES = 4 << 20
_NAMES = re.compile(r"\s*class(es|[-_]names)\s*", re.IGNORECASE)
_ID = re.compile(r"0|-?[1-9]\d*")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        _unique([(key.value, None) for key, _ in node.value if isinstance(key.value, str)])
        for key, value in node.value:
            if isinstance(key.value, str) and _NAMES.fullmatch(key.value):
                _keep_as_typed(value)
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: Any) -> Any:
        """As in YAML 1.2, `010` is ten, and `12:30` is text."""
        if ":" in node.value:
            return node.value
        return int(node.value) if node.value.lstrip("+-").isdigit() else super().construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)


def _keep_as_typed(names: Any) -> None:
    """`007`, `1.10` and `no` are names. In a mapping, a plain whole number may be an id, and `null` none."""
    if isinstance(names, yaml.SequenceNode):
        nodes = names.value
    elif isinstance(names, yaml.MappingNode):
        nodes = [
            node for _, node in names.value if not (_ID.fullmatch(str(node.value)) or "null" in node.tag)
        ]
    else:
        return
    for node in nodes:
        if isinstance(node, yaml.ScalarNode) and node.value:
            node.tag = "tag:yaml.org,2002:str"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"{key!r} is given twice")
        found[key] = value
    return found


def read(path: Path) -> Any:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES} bytes")
    try:
        text = data.decode(json.detect_encoding(data))  # YAML 1.2 has the same rule, and PyYAML lacks it
        try:
            return json.loads(text, object_pairs_hook=_unique)  # first, since YAML refuses tabs
        except json.JSONDecodeError:
            return yaml.load(text, _Loader)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not plain Unicode text ({error.reason}); save it as UTF-8") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise InputError(f"{path} is not valid YAML or JSON: {problem[:300]}") from None

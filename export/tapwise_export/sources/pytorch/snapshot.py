"""Everything that a model holds, so that what a call changes can be found and undone."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

_MISSING = object()
_SCALARS = (bool, int, float, complex, str, bytes, np.generic)
_FOREIGN = (type, ModuleType, FunctionType, MethodType)
_FOREIGN_PACKAGES = ("torch", "logging", "threading", "queue")
"""The attributes of such objects are not the model's own."""
_TABLES = ("_modules", "_parameters", "_buffers")
"""A module's attributes lie in these, as well as in its own dict."""
_DEPTH = 2
"""How many plain objects deep to look, from each module."""
_MOST_ITEMS = 10_000
"""A container with more, such as a vocabulary or a dataset, is watched but not searched."""


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        if (a.shape, a.dtype, a.layout) != (b.shape, b.dtype, torch.strided):
            return False
        return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    if isinstance(a, list | tuple | deque) and isinstance(b, list | tuple | deque):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, (*_SCALARS, set)) and type(a) is type(b) and bool(a == b)


class Change(NamedTuple):
    place: "Place"
    key: Any = _MISSING
    """Of the entry, if the place is a dict."""

    @property
    def name(self) -> str:
        return self.place.name if self.key is _MISSING else self.place.name_of(self.key)

    @property
    def value(self) -> Any:
        return self.place.holder if self.key is _MISSING else self.place.holder.get(self.key, _MISSING)

    @property
    def before(self) -> Any:
        return self.place.contents if self.key is _MISSING else self.place.contents.get(self.key, _MISSING)

    def has_happened(self) -> bool:
        return not _same(self.value, self.before)


@dataclass(frozen=True)
class Place:
    """Something that can change in place, and a copy of what it held."""

    name: str
    holder: Any
    contents: Any
    has_attributes: bool = False

    def name_of(self, key: Any) -> str:
        if not self.has_attributes:
            return f"{self.name}[{key!r}]"
        if str(key).isdigit():  # in a Sequential
            return f"{self.name}[{key}]"
        return self.name if key in _TABLES else f"{self.name}.{key}"

    def changes(self) -> Iterator[Change]:
        keys = {**self.contents, **self.holder} if isinstance(self.holder, dict) else [_MISSING]
        return filter(Change.has_happened, (Change(self, key) for key in keys))

    def restore(self) -> None:
        holder, contents = self.holder, self.contents
        if isinstance(holder, dict):
            for key in holder.keys() - contents.keys():
                del holder[key]
            for key, value in contents.items():
                if holder.get(key, _MISSING) is not value:
                    holder[key] = value
        elif isinstance(holder, list | deque):
            if len(holder) != len(contents) or any(a is not b for a, b in zip(holder, contents, strict=True)):
                holder.clear()
                holder.extend(contents)
        elif _same(holder, contents):
            return
        elif isinstance(holder, set):
            holder.clear()
            holder.update(contents)
        elif isinstance(holder, np.ndarray):
            holder[...] = contents
        elif (holder.shape, holder.dtype) == (contents.shape, contents.dtype):
            holder.data.copy_(contents)  # a captured weight may share this memory
        else:
            holder.data = contents.clone()


class Snapshot:
    """Without `parameters`, their values are taken to stay, which spares a copy of them all."""

    def __init__(self, model: torch.nn.Module, parameters: bool = True) -> None:
        self._places: list[Place] = []
        self._seen, self._parameters = set[int](), parameters
        self._add("self", model, _DEPTH)

    def changes(self) -> list[Change]:
        return [change for place in self._places for change in place.changes()]

    def restore(self) -> None:
        for place in self._places:
            place.restore()

    def _add(self, name: str, value: Any, depth: int, has_attributes: bool = False) -> None:
        if value is None or isinstance(value, _SCALARS + _FOREIGN) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor):
            is_wanted = self._parameters or not isinstance(value, torch.nn.Parameter)
            if is_wanted and value.layout == torch.strided and value.device.type == "cpu":
                self._places.append(Place(name, value, value.detach().clone()))
        elif isinstance(value, np.ndarray):
            self._places.append(Place(name, value, value.copy()))
        elif isinstance(value, dict):
            self._places.append(place := Place(name, value, dict(value), has_attributes))
            for key, item in place.contents.items() if len(value) <= _MOST_ITEMS else ():
                self._add(place.name_of(key), item, depth, has_attributes and key in _TABLES)
        elif isinstance(value, set):
            self._places.append(Place(name, value, set(value)))
        elif isinstance(value, list | tuple | deque):
            self._places += [] if isinstance(value, tuple) else [Place(name, value, list(value))]
            for at, item in enumerate(value if len(value) <= _MOST_ITEMS else ()):
                self._add(f"{name}[{at}]", item, depth)
        elif isinstance(value, torch.nn.Module):
            self._add(name, vars(value), _DEPTH, has_attributes=True)
        elif type(value).__module__.partition(".")[0] in _FOREIGN_PACKAGES:
            return
        elif depth and isinstance(getattr(value, "__dict__", None), Mapping):
            self._add(name, vars(value), depth - 1, has_attributes=True)

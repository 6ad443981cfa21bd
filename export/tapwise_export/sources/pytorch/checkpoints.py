"""Loads a checkpoint into a module, strictly, whatever wrapped it during training."""

import logging
import pickle
import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from tapwise_export.compat import torch as compat
from tapwise_export.errors import ExportError, summary
from tapwise_export.sources.pytorch import new_head
from tapwise_export.sources.pytorch.tensors import copy_module

_WRAPPERS = (
    "state_dict",
    "model_state_dict",
    "model_state",
    "model",
    "net",
    "network",
    "params_ema",
    "params",
)
_SETTINGS = re.compile(
    r"(lightning\w*|pytorch_lightning|omegaconf|numpy|typing|datetime)\.|argparse\.Namespace$"
    r"|pathlib\.(_local\.)?\w*Path$|collections\.defaultdict$"
    r"|(builtins|__builtin__)\.(dict|list|tuple|int|long|float|str|bool|frozenset)$"
)
"""What trainers save beside the weights. Inert stand-ins take its place, so none is imported or run."""
_NAMES_SHOWN = 8

log = logging.getLogger(__name__)


class _Inert:
    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def _stand_in(name: str) -> Any:
    if re.search(r"(Attribute|default)[dD]ict$", name):  # the safe loader fills only real dicts
        return type("Dict", (), {"__new__": lambda *_: OrderedDict()})
    return type("Inert", (_Inert,), {})


def read(path: Path, trust_pickle: bool) -> Any:
    if not path.is_file():
        raise ExportError(f"there is no file {path}")
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise ExportError(f"{path} is a Git LFS pointer, and not the weights. Run `git lfs pull`.")
    try:
        if head[8:9] == b"{":
            return safetensors.torch.load_file(path)
        if trust_pickle:
            return torch.load(path, map_location="cpu", weights_only=False)
        needed = (
            torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        )
        if others := sorted(name for name in needed if not _SETTINGS.match(name)):
            raise pickle.UnpicklingError(", ".join(others))
        with torch.serialization.safe_globals([(_stand_in(name), name) for name in needed]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and not trust_pickle and head[:1] in (b"P", b"\x80"):
            found = re.search(r"GLOBAL (\S+)", str(error))
            objects = found[1] if found else summary(error, lines=1).removeprefix("UnpicklingError: ")[:200]
            raise ExportError(
                f"{path} holds more than tensors and settings ({objects}), and loading that can run code. "
                "If you trust the file, pass --trust-pickle (trust_pickle=True)."
            ) from None
        raise ExportError(
            f"{path} is not a whole safetensors file or PyTorch checkpoint: {summary(error, 1)}"
        ) from None


def _inside(data: Any, prefix: str | None) -> tuple[Any, str | None]:
    """Follow as much of the prefix as names nested dicts, and return what is left of it."""
    first, _, rest = (prefix or "").partition(".")
    if prefix and isinstance(data, Mapping) and isinstance(data.get(first), Mapping | torch.nn.Module):
        return _inside(data[first], rest or None)
    return data, prefix


def _holds_weights(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(isinstance(item, torch.Tensor) or key in _WRAPPERS for key, item in value.items())
    return isinstance(value, torch.nn.Module)


def _tensors(data: Any, path: Path) -> dict[str, torch.Tensor]:
    if isinstance(data, torch.nn.Module):
        data = data.state_dict()
    if isinstance(data, Mapping):
        nested = [key for key, value in data.items() if _holds_weights(value)]
        found = {str(key): value for key, value in data.items() if isinstance(value, torch.Tensor)}
        if wrapper := next((key for key in _WRAPPERS if key in nested), None):
            if len(nested) > 1:
                log.warning("%s: of %s, %r is used. --weights-prefix chooses another.", path, nested, wrapper)
            return _tensors(data[wrapper], path)
        if found:
            return found
        if len(nested) > 1:
            raise ExportError(
                f"{path} holds weights under each of {nested}. Choose one with --weights-prefix."
            )
        if nested:
            return _tensors(data[nested[0]], path)
    held = f"the keys {_listing(list(map(str, data)))}" if isinstance(data, Mapping) else type(data).__name__
    raise ExportError(
        f"{path} has no state_dict: it holds {held}. Expected tensors, or one of {', '.join(_WRAPPERS)}."
    )


def _prefix(saved: Collection[str], wanted: Collection[str], path: Path) -> str:
    """The start of the saved names under which most of the model's are found."""
    votes = Counter(
        name[:cut]
        for name in saved
        for cut in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        if name[cut:] in wanted
    )
    best = [prefix for prefix, count in votes.items() if count == max(votes.values())]
    if len(best) > 1:
        raise ExportError(f"{path} holds the model under each of {best}. Choose one with --weights-prefix.")
    return best[0] if best else ""


def with_weights(
    model: Any, path: Path, prefix: str | None = None, trust_pickle: bool = False, classes: int | None = None
) -> torch.nn.Module:
    """A copy of the model, with the file's weights. A head for so many `classes` need not be in the file."""
    if not isinstance(model, torch.nn.Module):
        raise ExportError(f"weights can be loaded only into a torch.nn.Module, got {type(model).__name__}")

    def plain(name: str) -> str:
        return name.replace(f"{compat.COMPILED}.", "")  # torch.compile adds it at any depth

    state = model.state_dict(keep_vars=True)
    own = {plain(name): name for name in state}
    data, prefix = _inside(read(path, trust_pickle), prefix)
    saved = {plain(name): tensor for name, tensor in _tensors(data, path).items()}
    if prefix is None and own.keys().isdisjoint(saved):  # the model may be the wrapped one
        outer = {name.partition(".")[0] for name in own}
        inner = {name.partition(".")[2]: full for name, full in own.items()}
        own = inner if len(outer) == 1 and saved.keys() >= inner.keys() else own
    prefix = _prefix(saved, own, path) if prefix is None else f"{prefix.rstrip('.')}.".lstrip(".")
    given = {name.removeprefix(prefix): tensor for name, tensor in saved.items() if name.startswith(prefix)}
    covered = {id(state[own[name]]) for name in given if name in own}  # safetensors saves a tied tensor once
    shapes = {name: tuple(state[full].shape) for name, full in own.items()}
    missing = [n for n in own if id(state[own[n]]) not in covered and not n.endswith("num_batches_tracked")]
    fresh, old_head = list[str](), list[str]()
    if classes is not None:
        fresh, old_head = new_head.in_checkpoint(
            shapes, {name: tuple(tensor.shape) for name, tensor in given.items()}, missing, classes
        )
        given = {name: tensor for name, tensor in given.items() if name not in (*fresh, *old_head)}
    problems = {
        "missing": [name for name in missing if name not in fresh],
        "not in the model": [name for name in given if name not in own],
        "of another shape": [
            f"{name} is {list(tensor.shape)}, not {list(shapes[name])}"
            for name, tensor in given.items()
            if name in own and tensor.shape != shapes[name]
        ],
    }
    if any(problems.values()):
        lines = [f"  {len(names)} {what}: {_listing(names)}" for what, names in problems.items() if names]
        if classes is None and problems["of another shape"]:
            lines.append("If only the classes differ, --classes NAME,NAME (classes=) makes the head afresh.")
        raise ExportError(
            "\n".join([f"{path} does not fit the model{f' under {prefix!r}' * bool(prefix)}:", *lines])
        )
    if outside := [name for name in saved if not name.startswith(prefix)]:
        log.warning("%s: the model is under %r, so these are left out: %s", path, prefix, _listing(outside))
    if old_head:
        log.warning("%s: its own head is left out: %s", path, _listing(old_head))
    if classes is not None:
        new_head.report(fresh, classes)
    result = copy_module(model)
    result.load_state_dict({own[name]: tensor for name, tensor in given.items()}, strict=False)
    return result


def _listing(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {len(names) - _NAMES_SHOWN} more" * (
        len(names) > _NAMES_SHOWN
    )

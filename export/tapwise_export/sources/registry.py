"""Picks the source for a model. Its module is imported by name, so an ONNX file needs no torch."""

import os
from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any, NamedTuple

from tapwise_export.format.manifest import XLA
from tapwise_export.sources.loading import is_torch, load_factory
from tapwise_export.sources.onnx.engine import OnnxRuntimeModel
from tapwise_export.sources.options import Options
from tapwise_export.verify.source import Source
from tapwise_lowering.errors import InputError


class Kind(NamedTuple):
    name: str
    module: str
    """In this package. It has `open_source(model, options)`."""
    accepts: Callable[[Any], bool]
    takes: Collection[str] = ("weights", "classes")
    """Of the options that not every source takes."""
    runs_code: bool = True


def _text(model: Any) -> str:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else ""


def _is_jax(model: Any) -> bool:
    """A factory may return the pair (model, weights)."""
    function = model[0] if isinstance(model, tuple) and len(model) == 2 else model
    return callable(function) and not is_torch(function)


KINDS = (
    Kind(
        "an ONNX file",
        "onnx.opening",
        lambda model: _text(model).lower().endswith(".onnx"),
        takes=("engine", "widen"),
        runs_code=False,
    ),
    Kind("hf:ORG/NAME", "huggingface.opening", lambda model: _text(model).startswith("hf:")),
    Kind("a .pt2 file", "pytorch.opening", lambda model: _text(model).lower().endswith(".pt2")),
    Kind("a torch.nn.Module, an ExportedProgram", "pytorch.opening", is_torch),
    Kind("a JAX function", "jax.opening", _is_jax),
)
"""The first that accepts a model opens it. Any other string names a factory, whose result is looked up."""


def open_source(model: Any, options: Options) -> Source | OnnxRuntimeModel:
    kind = _select(model)
    if options.uploaded and (kind is None or kind.runs_code):
        raise InputError(f"an upload must be {' or '.join(k.name for k in KINDS if not k.runs_code)}")
    if kind is None and isinstance(model, str | os.PathLike):
        _check_options(options, "a factory", ("weights", "classes"))  # before the user's code takes its time
        kind = _select(model := load_factory(os.fspath(model), options.classes))
    if kind is None:
        *others, last = (each.name for each in KINDS)
        raise InputError(f"expected {', '.join(others)} or {last}, got {type(model).__name__}")
    _check_options(options, kind.name, kind.takes)
    opened: Source | OnnxRuntimeModel = import_module(f"{__package__}.{kind.module}").open_source(
        _text(model) or model, options
    )
    return opened


def _select(model: Any) -> Kind | None:
    return next((kind for kind in KINDS if kind.accepts(model)), None)


def _check_options(options: Options, name: str, takes: Collection[str]) -> None:
    if options.weights is not None and "weights" not in takes:
        raise InputError(f"{name} holds its own weights, so it takes no --weights (weights=)")
    if options.classes is not None and "classes" not in takes:
        raise InputError(
            f"{name} cannot be built with other classes, so it takes no --classes (classes=). "
            "Export it as it is, and give its training job `head: {classes: [...]}`."
        )
    if (options.engine != XLA and "engine" not in takes) or (options.widen and "widen" not in takes):
        raise InputError("--engine (engine=) and --widen (widen=) are for ONNX files only")

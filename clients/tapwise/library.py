"""`tapwise.export` and `tapwise.load`."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tapwise_export.bundle import Bundle


def export(
    source: Any,
    args: Any,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic: Mapping[str, Mapping[int, str]] | None = None,
    limits: Mapping[str, Mapping[str, int]] | None = None,
    weights: str | os.PathLike[str] | None = None,
    weights_prefix: str | None = None,
    trust_pickle: bool = False,
    processing: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    formats: Sequence[str] = ("onnx", "stablehlo"),
    force: bool = False,
    tolerance: float | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> Bundle:
    """Export a model to the folder `path`, after comparing every form that can run here with it.

    Args:
        source: a `torch.nn.Module`, an `ExportedProgram`, the path of a `.pt2` file, or `hf:ORG/NAME`.
        args: example arguments of `forward`. None takes an exported program's own.
        path: where the bundle goes. It appears whole or not at all.
        kwargs: example keyword arguments. Arguments that are not tensors become constants.
        dynamic: the axes whose size may vary, such as `{"x": {0: "batch"}}`.
        limits: for those axes, such as `{"height": {"min": 32, "max": 512, "multiple": 8}}`.
        weights: a safetensors, `.pt` or `.ckpt` file, to load strictly into a copy of the model.
        weights_prefix: where in that file the model is, if it holds several, such as `"ema"`.
        trust_pickle: let that file run code as it loads.
        processing: how files become tensors and back: a mapping, or a YAML or JSON file.
        formats: the files to write for other runtimes. One that cannot be written is an error.
        force: replace a bundle that is already at `path`.
        tolerance: the error to accept in place of each dtype's own. The manifest records it.
        progress: called with the name of each stage as it starts.
    """
    from tapwise_export import pipeline
    from tapwise_export.media.processing import Suggested
    from tapwise_export.sources.pytorch import checkpoints, hub_processing, loading
    from tapwise_export.sources.pytorch.source import from_model

    path, formats = Path(path).expanduser(), [formats] if isinstance(formats, str) else formats
    wanted = processing if isinstance(processing, Suggested) else read_processing(processing)
    model = loading.load_model(os.fspath(source)) if isinstance(source, str | os.PathLike) else source
    if isinstance(source, str) and source.startswith("hf:"):
        wanted = hub_processing.completed(source, model, wanted, *loading.first_shape(args, kwargs, dynamic))
    if weights is not None:
        model = checkpoints.loaded(model, Path(weights).expanduser(), weights_prefix, trust_pickle)
    return pipeline.export(
        from_model(model, args, kwargs, dynamic),
        path,
        formats=formats,
        force=force,
        tolerance=tolerance,
        processing=wanted,
        limits=limits,
        progress=progress,
    )


def read_processing(given: Mapping[str, Any] | str | os.PathLike[str] | None) -> dict[str, Any] | None:
    """Only the fields that were given, checked."""
    from tapwise_export import documents
    from tapwise_export.media.processing import merged

    if given is None:
        return None
    return merged({}, documents.read(Path(given)) if isinstance(given, str | os.PathLike) else given)


def load(path: str | os.PathLike[str]) -> Bundle:
    """Open a bundle. This needs no PyTorch."""
    return Bundle(path)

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
    formats: Sequence[str] = ("onnx", "stablehlo"),
    force: bool = False,
    tolerance: float | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> Bundle:
    """Export a model to the folder `path`, after comparing every form that can run here with it.

    Args:
        source: a `torch.nn.Module`, an `ExportedProgram`, or the path of a `.pt2` file.
        args: example arguments of `forward`. None takes an exported program's own.
        path: where the bundle goes. It appears whole or not at all.
        kwargs: example keyword arguments. Arguments that are not tensors become constants.
        dynamic: the axes whose size may vary, such as `{"x": {0: "batch"}}`.
        formats: the files to write for other runtimes. One that cannot be written is an error.
        force: replace a bundle that is already at `path`.
        tolerance: the error to accept in place of each dtype's own. The manifest records it.
        progress: called with the name of each stage as it starts.
    """
    from tapwise_export import pipeline
    from tapwise_export.sources.pytorch import loading
    from tapwise_export.sources.pytorch.source import from_model

    path, formats = Path(path).expanduser(), [formats] if isinstance(formats, str) else formats
    model = loading.load_model(os.fspath(source)) if isinstance(source, str | os.PathLike) else source
    return pipeline.export(
        from_model(model, args, kwargs, dynamic),
        path,
        formats=formats,
        force=force,
        tolerance=tolerance,
        progress=progress,
    )


def load(path: str | os.PathLike[str]) -> Bundle:
    """Open a bundle. This needs no PyTorch."""
    return Bundle(path)

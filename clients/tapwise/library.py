"""`tapwise.export` and `tapwise.load`."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tapwise_export.bundle import Bundle
from tapwise_lowering.errors import UnsupportedError

if TYPE_CHECKING:
    from tapwise_export.hardware.devices import Device


def export(
    source: Any,
    args: Any,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic: Mapping[str, Mapping[int, str]] | None = None,
    limits: Mapping[str, Mapping[str, int]] | None = None,
    weights: Any = None,
    weights_prefix: str | None = None,
    trust_pickle: bool = False,
    classes: Sequence[str] | None = None,
    processing: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    formats: Sequence[str] = ("onnx", "stablehlo"),
    engine: str = "xla",
    widen: bool = False,
    quick: bool = False,
    force: bool = False,
    tolerance: float | None = None,
    shortcuts: bool = True,
    progress: Callable[[str], None] = lambda stage: None,
) -> Bundle:
    """Export a model to the folder `path`, after comparing every form that can run here with it.

    Args:
        source: a `torch.nn.Module`, an `ExportedProgram`, the path of a `.pt2` or `.onnx` file,
            `hf:ORG/NAME`, a JAX function, or a Flax or Equinox module.
        args: example arguments of `forward`. None takes an exported program's own, or noise for an ONNX
            file or an `hf:` model.
        path: where the bundle goes. It appears whole or not at all.
        kwargs: example keyword arguments. Arguments that are not tensors become constants.
        dynamic: the axes whose size may vary, such as `{"x": {0: "batch"}}`. An ONNX file has its own.
        limits: for those axes, such as `{"height": {"min": 32, "max": 512, "multiple": 8}}`.
        weights: a safetensors, `.pt` or `.ckpt` file, to load strictly into a copy of the model. For a
            JAX function, the pytree that it takes as its first argument.
        weights_prefix: where in that file the model is, if it holds several, such as `"ema"`.
        trust_pickle: let that file run code as it loads.
        classes: the names of new classes, for an `hf:` model or for `weights` that have another head. The
            head is made afresh, the other weights are kept, and a warning names the new tensors.
        processing: how files become tensors and back: a mapping, or a YAML or JSON file.
        formats: the files to write for other runtimes. One that cannot be written is an error.
        engine: for an ONNX file, `"onnxruntime"` makes a bundle that ONNX Runtime runs in XLA's place.
        widen: for an ONNX file, turn float16 and bfloat16 into float32.
        quick: for inference: leave out StableHLO, the gradient check and training mode. The same call
            without it completes the bundle later.
        force: replace a bundle that is already at `path`.
        tolerance: the error to accept in place of each dtype's own. The manifest records it.
        shortcuts: allow faster forms that round differently, if the model passes verification with them.
        progress: called with the name of each stage as it starts.
    """
    from tapwise_export import pipeline
    from tapwise_export.sources.options import Options

    options = Options(
        args=args,
        kwargs=kwargs or {},
        dynamic=dynamic,
        limits=limits or {},
        weights=weights,
        weights_prefix=weights_prefix,
        trust_pickle=trust_pickle,
        classes=classes,
        processing=read_processing(processing),
        formats=[formats] if isinstance(formats, str) else formats,
        engine=engine,
        widen=widen,
        quick=quick,
        force=force,
        tolerance=tolerance,
        fast_math=shortcuts,
        progress=progress,
    )
    return pipeline.export(source, Path(path).expanduser(), options)


def read_processing(given: Mapping[str, Any] | str | os.PathLike[str] | None) -> dict[str, Any] | None:
    """Only the fields that were given, checked."""
    from tapwise_export.format import documents
    from tapwise_export.media.processing import merged

    if given is None:
        return None
    return merged({}, documents.read(Path(given)) if isinstance(given, str | os.PathLike) else given)


def load(
    path: str | os.PathLike[str],
    *,
    device: str = "cpu",
    precision: str = "full",
    cache: str | os.PathLike[str] | None = None,
) -> Bundle:
    """Open a bundle. This needs no PyTorch.

    Args:
        path: the bundle's folder.
        device: `cpu`, `cuda` or `tpu`. A GPU's memory is taken as it is needed.
        precision: of float32 products and convolutions: `full`, `tf32`, `bf16` or `fp16`.
        cache: a folder that keeps the executables for later processes. Let nobody else write there.
    """
    from tapwise_export.hardware import devices, targets

    found = devices.named(targets.platform_named(device))
    return load_on(path, found, precision, None if cache is None else Path(cache).expanduser())


def load_on(path: str | os.PathLike[str], device: "Device", precision: str, cache: Path | None) -> Bundle:
    from tapwise_export.compiler.cached import FolderCompiler
    from tapwise_export.hardware.devices import CPU

    device.target.check_precision(precision)
    if (device, precision, cache) == (CPU, "full", None):  # as export verified it, so it needs no check
        return Bundle(path)
    bundle = Bundle(path, compiler=partial(FolderCompiler, device, cache), precision=precision)
    if not bundle.manifest.is_compiled and (device, precision) != (CPU, "full"):
        raise UnsupportedError(
            f"{path} was exported for ONNX Runtime, which runs on the CPU at full precision"
        )
    return bundle

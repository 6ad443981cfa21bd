"""What the caller of an export asks for: the library, the command and a server's job alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tapwise_export.format.manifest import XLA
from tapwise_export.format.onnx.loading import MAX_BYTES
from tapwise_export.sources.axes import Dynamic, Limits
from tapwise_lowering.ir.dtypes import DType
from tapwise_lowering.ir.signature import Shapes

FORMATS = ("onnx", "stablehlo")


@dataclass(frozen=True)
class NamedInputs:
    """The command's --input and --sample, which stand in for example arguments."""

    dtypes: Mapping[str, DType]
    """Those that were given. The shapes are in `Options.shapes`."""
    file: Path | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """`tapwise.export` describes the fields that it shares."""

    args: Any = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    named: NamedInputs | None = None
    shapes: Shapes = field(default_factory=dict)
    """Of the noise that stands in for a sample. An ONNX file needs only those that it leaves open."""
    dynamic: Dynamic | None = None
    """None takes the model's own dynamic axes, if it has any."""
    limits: Limits = field(default_factory=dict)
    weights: Any = None
    weights_prefix: str | None = None
    trust_pickle: bool = False
    classes: Sequence[str] | None = None
    processing: Mapping[str, Any] | None = None
    formats: Sequence[str] = FORMATS
    engine: str = XLA
    widen: bool = False
    quick: bool = False
    force: bool = False
    tolerance: float | None = None
    fast_math: bool = True
    progress: Callable[[str], None] = lambda stage: None
    uploaded: bool = False
    """The model is somebody else's: no code of it may run, and no file beside it is read."""
    max_bytes: int = MAX_BYTES
    """The limit for an ONNX file and its external data together."""


def as_arguments(args: Any) -> Sequence[Any]:
    """The user's example arguments, of which a lone one may come without a tuple."""
    return () if args is None else args if isinstance(args, tuple | list) else (args,)

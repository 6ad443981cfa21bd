"""manifest.json: what a bundle holds, and how far each part was verified."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AliasPath, BeforeValidator, ConfigDict, Field, with_config

from tapwise_export.format.validation import expecting, validate
from tapwise_lowering.ir.graph import TensorSpec

FORMAT_VERSION = 1

GRAPH = "graph.json"
TRAIN_GRAPH = "train-graph.json"
WEIGHTS = "weights.safetensors"
SAMPLE = "sample.safetensors"
ONNX = "model.onnx"
GRAD = "grad."
"""The prefix of an output's gradient, in the sample and among a backward pass's arguments."""
GRADIENT_SAMPLES = "sketch."
"""The prefix, in the sample, of a few values of each verified gradient."""

XLA, ONNX_RUNTIME = ENGINES = ("xla", "onnxruntime")

Role = Literal["parameter", "frozen", "buffer", "constant"]
_Tensors = list[Annotated[TensorSpec, BeforeValidator(TensorSpec.from_json)]]


@dataclass(frozen=True)
class Weight:
    role: Role
    """`constant` is anything outside the state_dict, non-persistent buffers included."""
    dtype: str
    shape: list[int]
    aliases: list[str] = field(default_factory=list)
    """Other state_dict names of the same tensor."""


@dataclass(frozen=True)
class Check:
    """One comparison with the source: its worst tensor."""

    sizes: dict[str, int]
    tensor: str
    error: float
    tolerance: float


@dataclass(frozen=True)
class Status:
    state: Literal["verified", "self-checked", "not run", "absent"]
    reason: str = ""
    checks: list[Check] = field(default_factory=list)


@dataclass(frozen=True)
class StableHloFile:
    path: str
    platform: str
    direction: str
    arguments: list[str]
    results: list[str]
    shapes: dict[str, list[int | str]]
    """Each input's shape in the module; a string is a symbolic size."""
    concrete_because: str = ""
    """Why a model with dynamic axes got a module for the sample's shapes alone."""


# A later release may add fields within the same format, so unknown ones are passed over.
@with_config(
    ConfigDict(
        extra="ignore", allow_inf_nan=False, revalidate_instances="always", arbitrary_types_allowed=True
    )
)
@dataclass(frozen=True)
class Manifest:
    inputs: Annotated[_Tensors, Field(validation_alias=AliasPath("signature", "inputs"))]
    outputs: Annotated[_Tensors, Field(validation_alias=AliasPath("signature", "outputs"))]
    weights: dict[str, Weight]
    formats: dict[str, Status]
    onnx_initializers: dict[str, str]
    """Initializer of model.onnx → the weight that it holds, unchanged."""
    stablehlo: list[StableHloFile]
    train_graph: str | None
    """The file to train with. None if training mode could not be captured: `formats` says why."""
    sample_source: str
    tolerance_override: float | None
    versions: dict[str, str]
    files: dict[str, str]
    """Path → SHA-256, for every file but the manifest."""
    processing: dict[str, Any] | None = None
    format_version: int = FORMAT_VERSION
    engine: Annotated[str, Field(pattern=f"^({'|'.join(ENGINES)})$"), expecting(" or ".join(ENGINES))] = XLA
    """What runs the model. ONNX Runtime runs model.onnx, and the graph then holds only the signature."""
    fixed_inputs: dict[str, Any] = field(default_factory=dict)
    """Inputs of an ONNX file that decide shapes → the values that the bundle was made for."""
    classes: list[str] | None = None
    """The names that a model was given with new classes. A model with no processing has them only here."""

    @property
    def is_compiled(self) -> bool:
        """Whether its graph is what runs. Only then can it be compiled, differentiated and trained."""
        return self.engine == XLA

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        del data["inputs"], data["outputs"]
        signature = {
            "inputs": [s.to_json() for s in self.inputs],
            "outputs": [s.to_json() for s in self.outputs],
        }
        return {"format_version": self.format_version, "signature": signature, **data}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Manifest":
        return validate(cls, data, "manifest")

"""`tapwise.Client`: a server's models, datasets and jobs, from Python."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from tapwise.http import arrays, readiness, transfers, wire
from tapwise.http.jobs import Job
from tapwise.http.remote import RETRIES, TIMEOUT_SECONDS, Remote
from tapwise.http.routes import model_route, pinned_route, route, split, version_route
from tapwise_export.format import storage
from tapwise_export.media import cases, folders, formats
from tapwise_lowering.errors import InputError

if TYPE_CHECKING:
    from tapwise.http.torch_module import RemoteModule
    from tapwise_export.bundle import Bundle

PathLike: TypeAlias = str | os.PathLike[str]
Tensors: TypeAlias = Mapping[str, Any]
"""Names → NumPy, PyTorch or JAX arrays."""
_Files: TypeAlias = PathLike | bytes | Sequence[PathLike | bytes]
_GRAD = "grad."


@dataclass(frozen=True)
class Version:
    """As text it is `NAME@VERSION`, and any method that takes a model takes one."""

    name: str
    version: int
    aliases: list[str]
    parent: int | None
    job: str | None
    digest: str
    size_bytes: int
    created_at: float
    latest: bool = False
    """Whether the model's bare name means this version."""
    candidate: bool = False
    scores: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(**{each.name: data[each.name] for each in fields(cls) if each.name in data})

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"


Model: TypeAlias = str | Version
"""`NAME`, `NAME@NUMBER` or `NAME@ALIAS`."""


class Client:
    """Safe to share between threads. `url` and `token` default to TAPWISE_URL and TAPWISE_TOKEN.

    `timeout` is how many seconds the server may stay silent. A call is retried up to `retries` times, after
    the server's Retry-After, and never where that could apply it twice.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        timeout: float | None = TIMEOUT_SECONDS,
        retries: int = RETRIES,
    ) -> None:
        url, token = url or os.environ.get("TAPWISE_URL"), token or os.environ.get("TAPWISE_TOKEN")
        self._remote = Remote(url, token, timeout, retries)

    def __repr__(self) -> str:
        return f"Client({self._remote.url!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._remote.close()

    def infer(self, model: Model, inputs: Tensors, outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """All outputs or those named, as arrays of the first input's library."""
        return self._call(model, "infer", _checked("input", inputs), outputs)

    def backward(
        self, model: Model, inputs: Tensors, grads: Tensors, wrt: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """From gradients of some outputs, those of the float inputs and the parameters, or of `wrt`."""
        if wrt is not None and not wrt:
            return {}
        incoming = {_GRAD + name: grad for name, grad in _checked("output gradient", grads).items()}
        wanted = wrt and [_GRAD + name for name in _names(wrt)]
        results = self._call(model, "backward", {**_checked("input", inputs), **incoming}, wanted)
        return {name.removeprefix(_GRAD): grad for name, grad in results.items()}

    def predict(
        self,
        model: Model,
        source: _Files | Mapping[str, _Files],
        format: str | None = None,
        *,
        overlay: bool = False,
        colormap: bool = False,
    ) -> bytes:
        """A photo or a volume through the model's processing. The result is a file's bytes."""
        takes = cases.PICTURES if isinstance(source, bytes) else wire.takes_of(self.metadata(model))
        named = source if isinstance(source, Mapping) else {next(iter(takes.inputs)): source}
        takes.check(named)
        files = {name: folders.read_given(given, name, takes) for name, given in named.items()}
        accept = formats.FORMATS[formats.named(format)].media_type if format else "*/*"
        path, view = model_route(str(model), "infer"), formats.view(overlay, colormap)
        return wire.call_with_files(self._remote, path, files, accept, view)

    def metadata(self, model: Model) -> dict[str, Any]:
        """Its inputs and outputs, as the inference protocol describes them."""
        return dict(self._remote.call("GET", model_route(str(model))))

    def module(self, model: Model) -> "RemoteModule":
        """A `torch.nn.Module` whose forward and backward passes run on the server."""
        from tapwise.http.torch_module import RemoteModule

        return RemoteModule(self, str(model))

    def push(
        self,
        source: "Bundle | PathLike",
        name: str | None = None,
        *,
        shapes: Sequence[str] = (),
        targets: Sequence[str] = (),
        parent: int | str | None = None,
        inputs: Mapping[str, Sequence[int]] | None = None,
        engine: str | None = None,
        widen: bool = False,
        processing: Mapping[str, Any] | None = None,
        candidate: bool = False,
        wait: bool = False,
    ) -> Version:
        """Make a bundle or an ONNX file a model's next version. With `wait`, it is loaded on return.

        The model's bare name does not mean a `candidate` until that is promoted.
        `inputs`, `engine`, `widen` and `processing` are for an ONNX file, whose export this waits for.
        """
        specs = [f"{name}={','.join(map(str, shape))}" for name, shape in (inputs or {}).items()]
        given = transfers.Push(
            _names(shapes), _names(targets), parent, specs, engine, widen, processing, candidate
        )
        path = Path(source if isinstance(source, str | os.PathLike) else source.path).expanduser()
        made = transfers.push(self._remote, path, name, given.query())
        if made.get("kind") == "export":
            made = transfers.exported(self._remote, Job(self._remote, made).wait())
        if wait:
            for job in made["jobs"]:
                self.job(job).wait()
            readiness.wait_until_ready(self._remote, made["name"], made["version"])
        return Version.from_json(made)

    def models(self) -> list[str]:
        return [model["name"] for model in self._remote.items(route("models"))]

    def versions(self, name: str) -> list[Version]:
        return [Version.from_json(each) for each in self._remote.items(route("models", name, "versions"))]

    def alias(self, model: Model, alias: str) -> Version:
        """Point an alias at a version."""
        name, version = split(str(model))
        path = route("models", name, "aliases", alias)
        return Version.from_json(self._remote.call("PUT", path, json={"version": version}))

    def promote(self, version: Model) -> Version:
        """Make the model's bare name mean this version: a candidate, or an earlier one to roll back to."""
        return Version.from_json(self._remote.call("POST", pinned_route(str(version), "promote")))

    def scores(self, model: Model) -> list[dict[str, Any]]:
        """A version's scores, oldest first, with each class's and the files that scored worst."""
        return list(self._remote.items(version_route(str(model), "scores")))

    def delete(self, version: Model) -> None:
        self._remote.call("DELETE", pinned_route(str(version)))

    def download(self, model: Model, path: PathLike, *, force: bool = False) -> Version:
        """Save a version as a bundle's folder."""
        found = transfers.download(self._remote, str(model), Path(path).expanduser(), force)
        return Version.from_json(found)

    def state_dict(self, model: Model) -> dict[str, Any]:
        """Its weights as PyTorch tensors, for the original module's `load_state_dict`."""
        import safetensors.torch

        with self._remote.stream("GET", version_route(str(model), "weights")) as response:
            return safetensors.torch.load(response.read())

    def upload_dataset(self, source: PathLike | Tensors) -> str:
        """The id of a folder, a zip, npz or safetensors file, or a dict of columns."""
        if not isinstance(source, Mapping):
            return str(transfers.upload_dataset(self._remote, Path(source).expanduser())["id"])
        with tempfile.TemporaryDirectory() as folder:
            columns = {name: arrays.to_numpy(name, column) for name, column in source.items()}
            storage.write_tensors(path := Path(folder) / "columns.safetensors", columns)
            return self.upload_dataset(path)

    def datasets(self) -> list[dict[str, Any]]:
        return list(self._remote.items(route("datasets")))

    def delete_dataset(self, dataset: str) -> None:
        self._remote.call("DELETE", route("datasets", dataset))

    def train(self, model: Model, dataset: str, **recipe: Any) -> Job:
        """`dataset` is an id, and `recipe` has the other fields of a training job."""
        return self.submit({"kind": "train", "model": str(model), "dataset": dataset, **recipe})

    def evaluate(self, model: Model, dataset: str, **options: Any) -> Job:
        """Score a version on a dataset's labels. The job's result has the `metrics`."""
        return self.submit({"kind": "evaluate", "model": str(model), "dataset": dataset, **options})

    def predict_dataset(self, model: Model, dataset: str | None = None, **options: Any) -> Job:
        """Run a model over a dataset's files, or with `prefix=` over a folder of the store.

        The job's `download` saves the results.
        """
        return self.submit({"kind": "predict", "model": str(model), "dataset": dataset, **options})

    def compile(self, model: Model, target: str | None = None, **options: Any) -> Job:
        return self.submit({"kind": "compile", "model": str(model), "target": target, **options})

    def submit(self, request: Mapping[str, Any], idempotency_key: str | None = None) -> Job:
        """Any job. The same key gives the same job again."""
        return Job.submit(self._remote, request, idempotency_key)

    def job(self, job: str) -> Job:
        return Job.named(self._remote, job)

    def jobs(self, state: str | None = None) -> Iterator[Job]:
        """Newest first."""
        return (Job(self._remote, each) for each in self._remote.items(route("jobs"), state=state))

    def _call(self, model: Model, verb: str, given: Tensors, outputs: Sequence[str] | None) -> dict[str, Any]:
        inputs = {name: arrays.to_numpy(name, value) for name, value in given.items()}
        results = wire.call(self._remote, model_route(str(model), verb), inputs, _names(outputs or ()))
        example = next(iter(given.values()), None)
        return {name: arrays.like(array, example) for name, array in results.items()}


def _checked(kind: str, given: Tensors) -> Tensors:
    if not isinstance(given, Mapping):
        raise InputError(f"expected a dict of {kind}s by name, got {type(given).__name__}")
    return given


def _names(given: Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)

"""The `predict` job: a version over a dataset or a prefix of the store.

The job splits the files into shards and works through them. For each other worker that could share them, it
queues a helper: a job of this kind that takes shards until none is free. Small files keep one thread busy and
leave cores idle, so it queues helpers for those too.
"""

import math
import socket
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import psutil
from pydantic import Field

from tapwise_export.errors import TooLargeError, naming
from tapwise_export.format import archive
from tapwise_export.format.storage import Arrays
from tapwise_export.format.validation import validate
from tapwise_export.hardware.targets import Target
from tapwise_export.media import batching, cases, folders, formats, inference, provenance
from tapwise_export.media.cases import Case
from tapwise_export.media.formats import View
from tapwise_export.media.preprocess import Preprocessed, preprocess
from tapwise_export.media.resampling.host import resampler_for
from tapwise_export.media.spec import ProcessingSpec
from tapwise_export.runtime.loaded_model import LoadedModel
from tapwise_export.verify import rows
from tapwise_lowering.codegen.cores import core_count
from tapwise_lowering.errors import InputError
from tapwise_server.datasets import sources
from tapwise_server.errors import ForbiddenError, StoreError
from tapwise_server.jobs import routing, spare_cores
from tapwise_server.jobs.context import Context
from tapwise_server.jobs.kinds import running
from tapwise_server.jobs.queue import JobQueue, JobSpec
from tapwise_server.jobs.records import ACTIVE
from tapwise_server.jobs.services import Services
from tapwise_server.store.bundles import Bundles
from tapwise_server.store.datasets import Datasets
from tapwise_server.store.outputs import Outputs

KIND = "predict"
MAX_SHARD, _SHARDS = 2048, 16
"""A job has about `_SHARDS` shards, unless that makes them larger than `MAX_SHARD` files."""
FAILURES_SHOWN = 100
_REPORT_SECONDS, _POLL_SECONDS = 2, 0.1


class Request(running.Request, strict=True):
    dataset: str | None = None
    prefix: str | None = Field(None, description="In place of a dataset: a folder of the store.")
    format: str | None = Field(None, description="Of the results, such as png, tiff or npy.")
    overlay: bool = False
    colormap: bool = False
    shard_size: int | None = Field(
        None, ge=1, le=100_000, description="Files. A kill loses at most one shard."
    )


class Prepared(Request, extra="ignore"):
    device: str
    precision: str
    max_pixels: int
    max_files: int
    max_file_bytes: int
    helps: str | None = None
    """For a helper: the job whose shards it takes."""
    resident: int | None = None
    """For a helper on spare cores: about how many bytes it will take."""

    @property
    def view(self) -> View | None:
        return formats.view(self.overlay, self.colormap)

    def format_of(self, case: Case, spec: ProcessingSpec) -> str:
        offered = formats.offered(spec.formats, self.view, spec.takes.kind, spec.takes.rank)
        return formats.choose(offered, self.format, None if self.view else formats.split(case.name)[1])


def prepare(submitted: Mapping[str, Any], services: Services) -> JobSpec:
    request, settings = validate(Request, submitted), services.settings
    version = services.store.registry.get(request.model, request.version)
    if (spec := services.bundles.outline(version).processing_spec) is None:
        raise InputError(f"{version}: {formats.NO_PROCESSING}")
    if (request.dataset is None) == (request.prefix is None):
        raise InputError("a predict job needs either a dataset or a prefix")
    dataset = None if request.dataset is None else services.datasets.get(request.dataset)
    if dataset and dataset.format == "safetensors":
        raise InputError(
            f"dataset {dataset.id} holds tensors, and a predict job takes a zip file of pictures"
        )
    target, precision = running.placed(request, version, services)
    pinned = {
        "model": version.model,
        "version": version.version,
        "prefix": None if request.prefix is None else _allowed(request.prefix, settings.predict_prefixes),
        "format": request.format and formats.named(request.format),
        "device": target.name,
        "precision": precision,
        "max_pixels": settings.max_pixels,
        "max_files": settings.max_dataset_files,
        "max_file_bytes": settings.max_request_memory_mb << 20,
    }
    job = validate(Prepared, request.model_dump() | pinned)
    job.format_of(Case("", "", {}), spec)
    total = dataset.files if dataset else 0
    return JobSpec(KIND, job.model_dump(exclude_none=True), routing.for_prediction(target), total)


def _allowed(prefix: str, allowed: tuple[str, ...]) -> str:
    prefix = prefix.strip().strip("/")
    if not (archive.is_inside(prefix) and any(f"{prefix}/".startswith(f"{each}/") for each in allowed)):
        raise ForbiddenError(
            f"the prefix {prefix[:200]!r} is not allowed; the server's --predict-prefixes has "
            f"{', '.join(allowed) or 'none'}"
        )
    return prefix


def run(request: Mapping[str, Any], context: Context) -> dict[str, Any]:
    job = validate(Prepared, request)
    with ExitStack() as held:
        work = _Work(job, context, held)
        if job.helps:
            shards = work.shards() if job.resident is None or work.has_room() else ()
            return {"helped": job.helps, "shards": sum(1 for _ in shards)}
        if not work.outputs.states():
            work.plan()
        work.recruit()
        while True:
            for _ in work.shards():
                work.recruit()
            if work.outputs.done() == work.total:
                return work.result()
            work.report()  # helpers have the last shards, and one may yet die
            time.sleep(_POLL_SECONDS)


class _Work:
    """One attempt. It opens the files and loads the model only once it needs them."""

    def __init__(self, job: Prepared, context: Context, held: ExitStack) -> None:
        self._job, self._context, self._held, self._store = job, context, held, context.store
        self._id, self._queue = job.helps or context.attempt.job, JobQueue(context.store.database)
        self.outputs, self._reported_at = Outputs(context.store, self._id), -math.inf
        self._helpers = Counter[str]()
        self._meter = spare_cores.Meter() if job.device == "cpu" and not job.helps else None
        self._version = context.store.registry.get(job.model, job.version)
        manifest, _, spec = Bundles(context.store).outline(self._version)
        assert spec is not None
        self._spec, self._is_batched = spec, rows.batch_axis(manifest) is not None
        self._made_by = provenance.origin(str(self._version), self._version.digest, job.view, job.precision)

    @cached_property
    def total(self) -> int:
        return sum(shard.size for shard in self.outputs.states())

    @cached_property
    def _source(self) -> sources.Source:
        job, store = self._job, self._store
        if job.dataset is None:
            return sources.of_prefix(store.files.backend, str(job.prefix), job.max_files)
        path = Datasets(store).fetch(job.dataset, self._held.enter_context(store.scratch.folder()))
        return self._held.enter_context(sources.of_zip(path))

    @cached_property
    def _model(self) -> LoadedModel:
        loaded = running.loaded(self._version, self._job.device, self._job.precision, self._context)
        return self._held.enter_context(loaded)

    def plan(self) -> None:
        self._context.progress(0, 0, "listing the files")
        found, _ = cases.group(self._source.names(), self._spec.takes, self._head)
        if not found:
            where = f"{self._job.prefix}/" if self._job.prefix else "the dataset"
            raise InputError(f"{where} holds no {formats.READABLE} file")
        batch = inference.rows_for(self._spec, self._is_batched, len(found))
        size = self._job.shard_size or math.ceil(min(MAX_SHARD, len(found) / _SHARDS) / batch) * batch
        self.outputs.plan([found[at : at + size] for at in range(0, len(found), size)], self._context.fence)

    def recruit(self) -> None:
        """Workers may join at any time, so this is asked again after each shard."""
        queue = routing.for_prediction(Target(self._job.device))
        places = sum(len(w["devices"]) or 1 if self._job.device != "cpu" else 1 for w in self._serving(queue))
        self._send_helpers(queue, places - 1)

    def _recruit_spare_cores(self) -> None:
        if not (self._meter and (used := self._meter.sample())):
            return
        if not spare_cores.room(used, core_count()):  # not even alone, so the database need not be asked
            return
        hosts = [worker["host"] for worker in self._serving(routing.SPARE_CORES)]
        resident = psutil.Process().memory_info().rss
        room = spare_cores.room(used, core_count() / max(1, hosts.count(socket.gethostname())))
        if room := sum(spare_cores.fits(count + 1, resident) for count in range(room)):
            self._meter = None  # beside its helpers, the job would measure them too
            self._send_helpers(routing.SPARE_CORES, room * len(hosts), resident=resident)

    def has_room(self) -> bool:
        """For a helper on spare cores. Its worker may be short of memory, or take many at once."""
        own = self._queue.get(self._context.attempt.job)
        beside = (
            job for job in self._queue.active(KIND) if (job.queue, job.worker) == (own.queue, own.worker)
        )
        return spare_cores.fits(sum(job.number <= own.number for job in beside), self._job.resident or 0)

    def _serving(self, queue: str) -> list[dict[str, Any]]:
        return [worker for worker in self._queue.worker_registry.living() if queue in worker["queues"]]

    def _send_helpers(self, queue: str, wanted: int, **more: int) -> None:
        left = sum(shard.digest is None for shard in self.outputs.states())
        fields = self._job.model_dump(exclude_none=True) | {"helps": self._id, **more}
        while self._helpers[queue] < min(wanted, left - 1):
            with self._store.database.writing() as connection:
                connection.execute(self._context.fence).one()
                self._queue.submit_in(connection, JobSpec(KIND, fields, queue, self.total))
            self._helpers[queue] += 1

    def shards(self) -> Iterator[int]:
        """Does the free shards, and yields the number of each once it is published."""
        while taken := self.outputs.take(self._context.attempt):
            number, listed = taken
            with self._store.scratch.folder(f"the results of job {self._id}") as folder:
                summary = self._write([Case(*case) for case in listed], folder / "shard")
                if summary is None:
                    return
                self.outputs.publish(number, self._context.attempt, folder / "shard", summary)
            yield number

    def report(self, in_hand: int = 0) -> bool:
        """False once the job is over, which only a helper needs to be told."""
        if time.monotonic() - self._reported_at < _REPORT_SECONDS:
            return True
        self._reported_at, done = time.monotonic(), self.outputs.done() + in_hand
        self._context.advance({"step": done, "total": self.total, "stage": "predicting"})
        return self._queue.get(self._id).state in ACTIVE

    def result(self) -> dict[str, Any]:
        self._context.advance({"step": self.total, "total": self.total, "stage": "done"})
        summaries = [shard.summary for shard in self.outputs.states()]
        failed = sum(summary["failed"] for summary in summaries)
        failures = [failure for summary in summaries for failure in summary["failures"]]
        return {
            "model": self._version.model,
            "version": self._version.version,
            "written": self.total - failed,
            "failed": failed,
            "failures": failures[:FAILURES_SHOWN],
            "shards": len(summaries),
            "runs": sum(summary["runs"] for summary in summaries),
        }

    def _write(self, shard: list[Case], path: Path) -> dict[str, Any] | None:
        """Its summary, or None if the job has ended meanwhile."""
        job, spec, model, runs = self._job, self._spec, self._model, 0
        resampler, source = resampler_for(model.engine.device), self._source

        def read(case: Case) -> Preprocessed:
            with naming(case.name), _fatal(StoreError):
                files = case.source(partial(_whole, source, job.max_file_bytes))
            file = preprocess(spec, files, case.name, job.max_pixels, resampler=resampler)
            return file if job.view == "overlay" else file.without_pixels()

        def run(inputs: Arrays) -> Arrays:
            nonlocal runs
            runs += 1
            with _fatal(Exception):
                return model.run(inputs)

        def encode(case: Case, prediction: Any) -> tuple[str, bytes]:
            kind = job.format_of(case, spec)
            name = case.stem + formats.FORMATS[kind].suffixes[0]
            return name.encode(errors="backslashreplace").decode(), prediction.encode(kind, job.view)

        batch = inference.rows_for(spec, self._is_batched, min(self.total, job.shard_size or self.total))
        outcomes = batching.outcomes(
            shard, inference.batched(read, run, encode, batch), lambda *_: self._beat()
        )
        lines, failures = list[bytes](), list[dict[str, str]]()

        def members() -> Iterator[tuple[str, Iterable[bytes]]]:
            for case, outcome in outcomes:
                self._recruit_spare_cores()
                if not self.report(len(lines)):
                    return
                if isinstance(outcome, folders.FatalError):
                    raise outcome.__cause__ or outcome
                if isinstance(outcome, Exception):
                    failures.append({"input": case.name, "error": folders.reason(outcome, case.name)})
                    lines.append(provenance.line(case.name, self._made_by, error=failures[-1]["error"]))
                else:
                    name, data = outcome
                    yield name, (data[at : at + archive.CHUNK] for at in range(0, len(data), archive.CHUNK))
                    lines.append(provenance.line(case.name, self._made_by, name))
            yield provenance.NAME, sorted(lines)

        with path.open("wb", archive.CHUNK) as file:  # as a stream, which needs no seek for each member
            file.writelines(archive.zipped(members()))
        if len(lines) < len(shard):
            return None
        return {"failed": len(failures), "failures": failures[:FAILURES_SHOWN], "runs": runs}

    def _beat(self) -> None:
        """One volume's tiles may take longer than a job's time limit."""
        self.report()

    def _head(self, name: str) -> bytes:
        try:
            return self._source.read(name, cases.HEAD_BYTES)
        except InputError:
            return b""  # if it is part of a case, reading that will say why


def _whole(source: sources.Source, most: int, name: str) -> bytes:
    if len(data := source.read(name, most + 1)) > most:
        raise TooLargeError(f"it is over the limit of {most} bytes; --max-request-memory-mb sets it")
    return data


@contextmanager
def _fatal(kind: type[Exception]) -> Iterator[None]:
    """Such an error is the job's and not the file's, unless it says that the input is at fault."""
    try:
        yield
    except (InputError, TooLargeError):
        raise
    except kind as error:
        raise folders.FatalError(str(error)) from error

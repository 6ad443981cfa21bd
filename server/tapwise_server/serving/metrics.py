"""What a server counts: for Prometheus, and for Triton's statistics extension."""

import threading
import time
from bisect import bisect_left
from collections import Counter as Counts
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from tapwise_server.jobs.queue import JobQueue
from tapwise_server.serving.traffic import Traffic
from tapwise_server.store.database import Outage
from tapwise_server.store.versions import Version

STAGES = ("decode", "wait", "compute", "encode", "total")
_SECONDS = (*(float(f"{first}e{power}") for power in range(-4, 1) for first in (1, 2.5, 5)), 10, 60, 300)
_TRITON_STAGES = ("compute_input", "queue", "compute_infer", "compute_output", "success")


class Metrics:
    def __init__(self, job_queue: JobQueue) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Pool(job_queue))
        common: dict[str, Any] = {"namespace": "tapwise", "registry": registry}
        self.responses = _Counters(registry, "responses", "Answers, by status.", "status")
        self.seconds = _Latencies()
        registry.register(self.seconds)
        self.rows = Histogram(
            "batch_rows",
            "Rows in one run, without padding.",
            ["model"],
            buckets=[2**n for n in range(9)],
            **common,
        )
        self.runs = _Counters(registry, "device_runs", "Runs, by the device's number.", "model", "device")
        self.answers = _Counters(
            registry, "answers", "Of a model's calls, by what ran them.", "model", "engine"
        )
        self.queued = Gauge("queue_depth", "Requests that wait or run.", ["model", "waiting_for"], **common)
        self.compiles = Counter(
            "compiles", "Executables that the server had the pool make.", ["model"], **common
        )
        self.hits = _Counters(registry, "cache_hits", "Executables found ready, and where.", "model", "cache")
        self.loading = threading.Lock()
        """Several threads load executables, and a model's versions share their counts."""
        self.loaded = Gauge("loaded_bytes", "Weights and executables in memory.", **common)
        self._versions: dict[str, VersionMetrics] = {}

    def of(self, version: Version) -> "VersionMetrics":
        if str(version) not in self._versions:
            self._versions.setdefault(str(version), VersionMetrics(version, self))
        return self._versions[str(version)]

    def versions(self) -> list["VersionMetrics"]:
        return list(self._versions.values())

    def forget(self, version: str) -> None:
        self._versions.pop(version, None)


class VersionMetrics:
    """The counts and times of one version's requests."""

    def __init__(self, version: Version, metrics: Metrics) -> None:
        self.version, name = version, version.model
        self._seconds = metrics.seconds.of(name)
        self._rows = metrics.rows.labels(name).observe
        self._metrics = metrics
        self.compiles = metrics.compiles.labels(name)
        self.in_memory, self._in_pool = (metrics.hits[name, cache] for cache in ("memory", "pool"))
        self.traffic = Traffic()
        self._sums, self._count, self._inferences, self._last = [0.0] * len(STAGES), 0, 0, 0.0
        self._failures, self._failed_seconds = 0, 0.0
        self._runs: Counts[int] = Counts()
        self._run_seconds: dict[int, float] = {}

    def answered(self, engines: str, *seconds: float) -> None:
        """One figure for each of `STAGES`."""
        self.traffic.answered(seconds[-1])
        for engine in engines.split(",") if engines else ():
            self._metrics.answers[self.version.model, engine].count += 1
        self._count, self._last = self._count + 1, time.time()
        for stage, value in enumerate(seconds):
            self._sums[stage] += value
            (bins := self._seconds[stage])[bisect_left(_SECONDS, value)] += 1
            bins[-1] += value

    def found_in_pool(self) -> None:
        with self._metrics.loading:
            self._in_pool.count += 1

    def failed(self, seconds: float) -> None:
        self.traffic.failed()
        self._failures, self._failed_seconds = self._failures + 1, self._failed_seconds + seconds

    def ran(self, rows: int, seconds: float, replica: int) -> None:
        self._metrics.runs[self.version.model, replica].count += 1
        self._inferences += rows
        self._runs[rows] += 1
        self._run_seconds[rows] = self._run_seconds.get(rows, 0) + seconds
        self._rows(rows)

    def to_json(self) -> dict[str, Any]:
        stages = {
            name: _duration(self._count, sum_) for name, sum_ in zip(_TRITON_STAGES, self._sums, strict=True)
        }
        stages |= {"fail": _duration(self._failures, self._failed_seconds)}
        stages |= dict.fromkeys(("cache_hit", "cache_miss"), _duration(0, 0))  # no response is cached
        return {
            "name": self.version.model,
            "version": str(self.version.version),
            "last_inference": int(self._last * 1000),
            "inference_count": self._inferences,
            "execution_count": self._runs.total(),
            "inference_stats": stages,
            "batch_stats": [
                {"batch_size": rows, "compute_infer": _duration(count, self._run_seconds[rows])}
                for rows, count in sorted(self._runs.items())
            ],
        }


def _duration(count: int, seconds: float) -> dict[str, int]:
    return {"count": count, "ns": int(seconds * 1e9)}


@dataclass(slots=True)
class Count:
    count: int = 0
    created: float = field(default_factory=time.time)


class _Counters(Collector):
    """By their labels' values. Every request adds to several, and a `Counter` takes a lock for each."""

    def __init__(self, registry: CollectorRegistry, name: str, meaning: str, *labels: str) -> None:
        self._name, self._meaning, self._labels = f"tapwise_{name}", meaning, labels
        self._counts: dict[tuple[object, ...], Count] = {}
        registry.register(self)

    def __getitem__(self, values: tuple[object, ...]) -> Count:
        return self._counts.get(values) or self._counts.setdefault(values, Count())

    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily(self._name, self._meaning, labels=self._labels)
        for values, each in list(self._counts.items()):
            family.add_metric([*map(str, values)], each.count, each.created)
        yield family


class _Latencies(Collector):
    """Only the event loop counts here, so it needs none of the locks that make a `Histogram` slow."""

    def __init__(self) -> None:
        self._models: dict[str, list[list[float]]] = {}

    def of(self, model: str) -> list[list[float]]:
        """For each stage: a count for each bound, one for what is beyond them, and the sum."""
        return self._models.setdefault(model, [[0.0] * (len(_SECONDS) + 2) for _ in STAGES])

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(
            "tapwise_request_seconds", "Of a model's calls.", labels=["model", "stage"]
        )
        bounds = [*(str(float(bound)) for bound in _SECONDS), "+Inf"]
        for model, stages in list(self._models.items()):
            for stage, (*counts, total) in zip(STAGES, stages, strict=True):
                family.add_metric([model, stage], list(zip(bounds, accumulate(counts), strict=True)), total)
        yield family


class _Pool(Collector):
    def __init__(self, job_queue: JobQueue) -> None:
        self._job_queue = job_queue

    def collect(self) -> Iterator[GaugeMetricFamily]:
        with suppress(*Outage):  # the server's own figures matter most just then
            jobs = GaugeMetricFamily("tapwise_jobs", "The pool's jobs.", labels=["kind", "state"])
            for labels, count in self._job_queue.counts().items():
                jobs.add_metric(labels, count)
            yield jobs
            yield GaugeMetricFamily(
                "tapwise_workers", "Living workers.", len(self._job_queue.worker_registry.living())
            )

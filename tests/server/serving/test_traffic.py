"""Batching, queues, deadlines, swaps and bounds. A test holds a run back, so that it decides who waits."""

import gzip
import itertools
import json
import logging
import math
import socket
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch.nn.functional as F
from prometheus_client.parser import text_string_to_metric_families

from tapwise_server import logs
from tests.support.cluster import output_of, request_for, unanswered
from tests.support.pictures import photo, saved
from tests.support.references import Call, assert_matches, in_torch, noise
from tests.support.services import eventually

BATCH = {"x": {0: "batch"}}


def post(api, x, model="scaler", headers=None, **more):
    return api.post(f"/v2/models/{model}/infer", content=json.dumps(request_for(x) | more), headers=headers)


def metric(api, name, **labels):
    samples = (
        s for family in text_string_to_metric_families(api.get("/metrics").text) for s in family.samples
    )
    return sum(s.value for s in samples if s.name == f"tapwise_{name}" and labels.items() <= s.labels.items())


class Gate:
    """Holds back every run of the server's first model, and notes the inputs of each."""

    def __init__(self, server, api):
        self.api, self.runs, self.is_open = api, [], threading.Event()
        self.threads = ThreadPoolExecutor(16)
        for loaded in server.models.ready(server.versions[0])._loaded.values():
            loaded.run, loaded.seconds = self._held(loaded.run), math.inf

    def _held(self, run):
        def held(arrays, replica):
            self.runs.append(arrays["x"].copy())
            assert self.is_open.wait(60)
            if (arrays["x"] == 13).any():
                raise RuntimeError("this row cannot be run")
            return run(arrays, replica)

        return held

    def queue(self, x, **options):
        before = self.depth
        future = self.threads.submit(post, self.api, x, **options)
        eventually(lambda: self.depth > before and self.runs)
        return future

    @property
    def depth(self):
        return metric(self.api, "queue_depth", waiting_for="run")


@contextmanager
def gated(server, api):
    gate = Gate(server, api)
    try:
        yield gate
    finally:
        gate.is_open.set()
        gate.threads.shutdown()


def test_waiting_requests_run_together_and_each_gets_its_own_rows(pool, serve, scalers):
    model, bundle = scalers[0]
    server, api = serve(pool, bundle, shapes=["batch=4"])
    xs = [noise(rows, 2, 6, 6, seed=seed) for seed, rows in enumerate((2, 1, 1, 1))]
    xs[2][0, 0, 0, 0] = np.nan
    with gated(server, api) as gate:
        waiting = [gate.queue(x) for x in xs]
        assert post(api, noise(1, 3, 6, 6)).status_code == 400
    # The first waited for nobody, and the rest are padded by one.
    assert [len(x) for x in gate.runs] == [2, 4]
    for x, future in zip(xs, waiting, strict=True):
        np.testing.assert_allclose(output_of(future.result()), in_torch(model, x), atol=1e-5)
    (stats,) = api.ok("GET", "/v2/models/scaler/stats")["model_stats"]
    assert (stats["inference_count"], stats["execution_count"]) == (5, 2)
    assert (metric(api, "batch_rows_sum"), metric(api, "batch_rows_count")) == (5, 2)
    assert (
        metric(api, "request_seconds_count", stage="compute")
        == metric(api, "cache_hits_total", cache="memory")
        == 4
    )
    assert (metric(api, "responses_total", status="400"), metric(api, "workers")) == (1, 1)
    assert metric(api, "jobs", kind="compile") >= 1


def test_a_request_whose_run_fails_takes_no_other_with_it(pool, serve, scalers):
    model, bundle = scalers[0]
    server, api = serve(pool, bundle, shapes=["batch=4"])
    good = noise(2, 2, 6, 6)
    with gated(server, api) as gate:
        _, bad, other = (gate.queue(x) for x in (good, np.full_like(good, 13), good + 1))
    assert [len(x) for x in gate.runs] == [2, 4, 2, 2]
    assert (bad.result().status_code, "cannot be run" in bad.result().text) == (500, True)
    assert_matches(output_of(other.result()), in_torch(model, good + 1))


def test_rows_that_depend_on_each_other_are_never_batched_or_padded(pool, serve, export_once):
    model = Call(lambda x: x - x.mean(0))
    bundle = export_once("centre", model, noise(2, 3), dynamic=BATCH, formats=[])
    server, api = serve(pool, bundle, shapes=["batch=4"])
    assert api.ok("GET", "/v2/models/centre/config")["max_batch_size"] == 0
    xs = [noise(2, 3, seed=seed) for seed in range(3)]
    with gated(server, api) as gate:
        waiting = [gate.queue(x, model="centre") for x in xs]
    assert [len(x) for x in gate.runs] == [2, 2, 2]
    for x, future in zip(xs, waiting, strict=True):
        assert_matches(output_of(future.result()), in_torch(model, x))
    assert_matches(api.infer("centre", x := noise(3, 3)), in_torch(model, x))


def test_a_full_queue_a_deadline_and_a_client_that_has_gone(pool, serve, scalers):
    server, api = serve(pool, scalers[0][1], max_queue=2)
    x = noise(2, 2, 6, 6)
    with gated(server, api) as gate:
        first = gate.queue(x)
        for late in (
            post(api, x + 1, parameters={"timeout": 50_000}),
            post(api, x + 1, headers={"Request-Timeout": "0.05"}),
        ):
            assert (late.status_code, late.headers["retry-after"], "deadline" in late.text) == (
                503,
                "2",
                True,
            )
        with unanswered(api, "scaler", json.dumps(request_for(x + 2)).encode()):
            eventually(lambda: gate.depth == 2)
            full = post(api, x + 3)
            assert (full.status_code, full.headers["retry-after"], "--max-queue" in full.text) == (
                429,
                "1",
                True,
            )
            assert api.ok("GET", "/v2/health/ready")["ready"]
        eventually(lambda: gate.depth == 1)
    assert first.result().status_code == post(api, x).status_code == 200
    assert [run.tobytes() for run in gate.runs] == [x.tobytes()] * 2


def test_an_inflated_body_counts_and_a_photo_whose_client_has_gone_is_not_run(pool, serve, export_once):
    options = {"formats": [], "processing": {"input": {"fit": "resize"}, "output": {"kind": "image"}}}
    bundle = export_once("photos", Call(lambda x: 1 - x), x := noise(1, 3, 4, 4), **options)
    server, api = serve(pool, bundle, max_queue_mb=1)
    with gated(server, api) as gate:
        gate.queue(x, model="photos")
        bomb = gzip.compress(b" " * (2 << 20))
        inflated = api.post("/v2/models/photos/infer", content=bomb, headers={"Content-Encoding": "gzip"})
        assert (inflated.status_code, "--max-queue-mb" in inflated.text) == (429, True)
        with unanswered(api, "photos", saved(photo())):
            eventually(lambda: gate.depth == 2)
        eventually(lambda: gate.depth == 1, 10)
    assert api.post("/v2/models/photos/infer", content=saved(photo())).status_code == 200
    assert len(gate.runs) == 2


def test_pushes_and_alias_moves_through_another_server_drop_no_request(pool, serve, scalers, export_once):
    (_, api), (_, other) = serve(pool), serve(pool)
    other.push(scalers[0][1], "swap")
    other.ok("PUT", "models/swap/aliases/live", json={"version": 1})
    stop, seen = threading.Event(), {"swap": set(), "swap@live": set()}

    def load(name):
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            response = post(api, x := noise(2, 2, 6, 6, seed=number), name, id=str(number))
            answer, version = output_of(response), int(response.json()["model_version"])
            assert response.json()["id"] == str(number)
            assert_matches(answer, in_torch(scalers[version - 1][0], x))
            seen[name].add(version)

    with ThreadPoolExecutor(2) as threads:
        clients = [threads.submit(load, name) for name in seen]
        try:
            eventually(lambda: all(seen.values()) or any(client.done() for client in clients))
            other.push(scalers[1][1], "swap")
            eventually(lambda: 2 in seen["swap"] or any(client.done() for client in clients))
            for version in (2, 1, 2):
                other.ok("PUT", "models/swap/aliases/live", json={"version": version})
                assert post(api, noise(2, 2, 6, 6), "swap@live").json()["model_version"] == str(version)
        finally:
            stop.set()
    assert [client.result() for client in clients] == [None, None]
    assert seen["swap"] == {1, 2}
    other.push(
        export_once("negate", Call(lambda x: -x), x := noise(2, 2, 6, 6), formats=[]), "swap", compile=False
    )
    other.ok("DELETE", "models/swap/aliases/live")
    other.ok("DELETE", "models/swap/versions/2")
    assert_matches(api.infer("swap", x), -x)  # it waits, since the version before is gone


def test_a_shutdown_lets_the_requests_in_hand_finish(pool, serve, scalers):
    server, api = serve(pool, scalers[0][1])
    with gated(server, api) as gate:
        waiting = [gate.queue(x := noise(2, 2, 6, 6)) for _ in range(2)]
        server._uvicorn.should_exit = True
        eventually(lambda: socket.socket().connect_ex(("127.0.0.1", api.base_url.port)))
    for future in waiting:
        assert_matches(output_of(future.result()), in_torch(scalers[0][0], x))


def test_a_new_shape_compiles_once_and_shapes_and_memory_are_bounded(pool, serve, export_once, scalers):
    zoom = Call(lambda x: F.interpolate(x, scale_factor=64).cumsum(-1)[..., -1, -1])
    dynamic = {"x": {2: "height", 3: "width"}}
    bundle = export_once("zoom", zoom, noise(1, 1, 2, 3), dynamic=dynamic, formats=[])
    server, api = serve(pool, bundle, max_shapes=2, max_loaded=1, max_request_memory_mb=8)
    x = noise(1, 1, 3, 3)
    early = post(api, x, "zoom", headers={"Request-Timeout": "0.01"})
    assert (early.status_code, early.headers["retry-after"], "not yet compiled" in early.text) == (
        503,
        "2",
        True,
    )
    with ThreadPoolExecutor(4) as threads:
        for answer in threads.map(api.infer, ["zoom"] * 4, [x] * 4):
            assert_matches(answer, in_torch(zoom, x))
    assert metric(api, "compiles_total", model="zoom") <= 2  # the sample's, unless its job was done before
    api.infer("zoom", noise(1, 1, 2, 3))
    api.infer("zoom", noise(1, 1, 2, 2))
    model = weakref.ref(server.models.ready(server.versions[0]))
    assert [dict(key.others) for key in model()._loaded] == [
        {"height": 2, "width": 3},
        {"height": 2, "width": 2},
    ]
    vast = post(api, noise(1, 1, 64, 64), "zoom")  # 16 KiB in, 4 bytes out, and 64 MiB between them
    assert (vast.status_code, "--max-request-memory-mb" in vast.text) == (413, True), vast.text

    api.push(scalers[0][1], "other")
    api.infer("other", noise(2, 2, 6, 6))
    eventually(lambda: model() is None, 10)
    assert metric(api, "loaded_bytes") > 0
    assert api.post("/v2/repository/models/other/unload").status_code == 200
    assert metric(api, "loaded_bytes") == 0


def test_a_binary_tensor_is_copied_only_once(pool, serve, export_once):
    x = noise(4 << 20)
    _, api = serve(pool, export_once("large", Call(lambda x: -x), x, formats=[]))
    head = "POST /v2/models/large/infer HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Inference-Header-Content-Length: 0\r\nContent-Length: {x.nbytes}\r\n\r\n"
    answer, got = memoryview(bytearray(x.nbytes + 1000)), 0
    with socket.create_connection(("127.0.0.1", api.base_url.port)) as connection:
        tracemalloc.start()  # it sees NumPy's and Python's buffers
        try:
            connection.sendall(head.encode())
            connection.sendall(x)
            while count := connection.recv_into(answer[got:]):
                got += count
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert bytes(answer[got - x.nbytes : got]) == (-x).tobytes()
    assert peak < 2.1 * x.nbytes  # the chunks that came off the socket, and one array


@pytest.mark.parametrize(("given", "is_kept"), [("trace-7", True), ("x" * 200, False)])
def test_a_request_has_an_id_in_its_answer_and_its_log(tmp_path, serve, capsys, monkeypatch, given, is_kept):
    for name in ("tapwise_server", "uvicorn"):
        for attribute in ("handlers", "propagate", "level"):
            monkeypatch.setattr(logger := logging.getLogger(name), attribute, getattr(logger, attribute))
    logs.to_stderr("json")
    _, api = serve(tmp_path)
    response = api.get("/v2/models/a%0Ab", headers={"X-Request-Id": given})
    line = json.loads(eventually(lambda: capsys.readouterr().err))
    assert (line["request_id"] == given, line["request_id"]) == (is_kept, response.headers["x-request-id"])
    assert (line["status"], line["path"], line["error"]) == (404, "/v2/models/a\nb", response.json()["error"])


def test_a_restart_mends_the_stored_copy_of_its_folder(pool, serve, export_once):
    bundle = export_once("mended", Call(lambda x: x + 1), x := noise(3), formats=[])
    server, _ = serve(pool, bundle)
    (stored := pool / "store" / server.versions[0].file("graph.json")).unlink()
    stored.write_text("{}")
    again, api = serve(pool, bundle)
    assert again.versions == server.versions
    assert_matches(api.infer("mended", x), x + 1)

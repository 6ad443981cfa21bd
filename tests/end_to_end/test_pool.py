"""Servers and workers in processes of their own, and what happens when those die."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tapwise_export.hardware import machine
from tapwise_export.hardware.leases import Demand, leased
from tests.support.cluster import Cluster, command, job_process, zipped
from tests.support.references import assert_matches, in_torch, noise
from tests.support.services import eventually, need_compiler

CPU = ("--target", "cpu")
on_sqlite = pytest.mark.parametrize("installation", ["sqlite-folder"], indirect=True)
on_both = pytest.mark.parametrize(
    "installation",
    ["sqlite-folder", pytest.param("postgres-s3", marks=pytest.mark.acceptance)],
    indirect=True,
)
on_postgres = pytest.mark.parametrize("installation", ["postgres-s3"], indirect=True)


@pytest.fixture
def cluster(installation, tmp_path):
    with Cluster({**installation, "TAPWISE_LEASE_SECONDS": "4"}, tmp_path) as made:
        yield made


def frozen_mid_compile(cluster, api, job, worker):
    api.until(job, lambda found: found["state"] == "running" and "stage" in found["progress"])
    cluster.freeze(child := job_process(worker))
    assert api.job(job)["state"] == "running"
    return child


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def compiled_by(job):
    reports = [r for forward in job["result"]["executables"] for r in (forward, forward["backward"]) if r]
    return [report["key"] for report in reports if not report["cached"]]


@on_sqlite
def test_serve_alone_is_the_whole_system_and_a_restart_compiles_nothing(cluster, scalers):
    (model, bundle), (tuned, newer) = scalers
    x, arguments = noise(5, 2, 6, 6), (bundle.path, "--shape", "batch=3", "--new-shapes", "wait")
    server, api = cluster.serve(*arguments)
    with ThreadPoolExecutor(3) as pool:
        for answer in pool.map(lambda _: api.infer("scaler", x), range(3)):
            assert_matches(answer, in_torch(model, x))
    api.push(newer, shape="batch=3")
    api.ok("PUT", "models/scaler/aliases/production", json={"version": 1})
    assert_matches(api.infer("scaler", x), in_torch(tuned, x))
    assert_matches(api.infer("scaler@production", x), in_torch(model, x))
    jobs = [api.finished(job["id"]) for job in api.jobs()]
    keys = [key for job in jobs for key in compiled_by(job)]
    assert len(keys) == len(set(keys)) == 4  # forward at 2, 3 and 8, and backward at 3, for both versions
    family = psutil.Process(server.pid).children(recursive=True)
    assert not any(
        "libtorch" in region.path for p in (psutil.Process(server.pid), *family) for region in p.memory_maps()
    )
    server.terminate()
    server.wait(60)
    eventually(lambda: all(map(is_gone, family)))

    server, api = cluster.serve(*arguments, "--no-worker", TAPWISE_DEADLINE_SECONDS="3")
    # The name means what it did before the restart, though the folder has the older version.
    assert_matches(api.infer("scaler", x), in_torch(tuned, x))
    assert (api.jobs(), api.ok("GET", "models/scaler")["versions"]) == (jobs, [1, 2])
    unseen = {"inputs": [{"name": "x", "shape": [9, 2, 6, 6], "datatype": "FP32", "data": [0] * 648}]}
    for _ in range(2):
        response = api.post("/v2/models/scaler/infer", json=unseen)
        assert (response.status_code, "tapwise worker" in response.text, response.headers["retry-after"]) == (
            503,
            True,
            "2",
        )
    assert len(api.jobs()) == len(jobs) + 1
    server.kill()

    server, api = cluster.serve(*arguments, "--no-worker")
    with ThreadPoolExecutor(50) as pool:  # more than the server has threads
        waiting = [pool.submit(api.post, "/v2/models/scaler/infer", json=unseen) for _ in range(50)]
        eventually(lambda: len(psutil.Process(server.pid).net_connections()) > 50)
        try:
            assert_matches(api.infer("scaler", x[:3]), in_torch(tuned, x[:3]))
            assert not any(request.done() for request in waiting)
        finally:
            server.terminate()
        assert {request.result().status_code for request in waiting} == {503}

    for file in (cluster.folder / "data/store/executables").iterdir():
        file.write_bytes(file.read_bytes()[:100])
    server, api = cluster.serve(*arguments)
    assert_matches(api.infer("scaler", x), in_torch(tuned, x))
    assert "missing or damaged" in api.jobs()[0]["result"]["executables"][0]["recompiled_because"]
    assert "is compiled again" in server.log.read_text()
    family = psutil.Process(server.pid).children(recursive=True)
    server.kill()
    eventually(lambda: all(map(is_gone, family)))


@on_both
def test_a_killed_worker_loses_no_job(cluster, scalers):
    workers = [cluster.worker(*CPU) for _ in range(2)]
    _, api = cluster.serve("--no-worker")
    workers = {cluster.worker_id(worker): worker for worker in workers}
    (job,) = api.push(scalers[0][1], shape=["batch=3", "batch=4"])["jobs"]
    doomed = workers.pop(api.until(job, lambda found: found["worker"])["worker"])
    child = frozen_mid_compile(cluster, api, job, doomed)
    doomed.kill()
    child.resume()
    eventually(lambda: is_gone(child))
    twin = api.submit()
    done = [api.finished(each) for each in (job, twin)]
    assert (done[0]["crashes"], done[0]["worker"]) == (1, *workers)
    keys = [key for each in done for key in compiled_by(each)]
    assert len(keys) == len(set(keys))
    assert [event["state"] for event in api.events(job)].count("succeeded") == 1
    assert [worker["id"] for worker in api.ok("GET", "workers")["items"]] == list(workers)
    assert_matches(api.infer("scaler", x := noise(3, 2, 6, 6)), in_torch(scalers[0][0], x))


@on_both
def test_crashes_cancelling_and_stopping(cluster, scalers):
    worker = cluster.worker(*CPU)
    _, api = cluster.serve("--no-worker")
    (job,) = api.push(scalers[0][1], shape=[f"batch={n}" for n in range(3, 9)])["jobs"]
    for crashes in range(1, 4):
        api.until(job, lambda found: "stage" in found["progress"])
        job_process(worker).send_signal(signal.SIGSEGV)
        api.until(job, lambda found, crashes=crashes: found["crashes"] == crashes)
    assert "died 3 times. The last time, it was killed by SIGSEGV" in api.finished(job, "failed")["error"]

    api.ok("POST", f"jobs/{job}/resume")
    child = frozen_mid_compile(cluster, api, job, worker)
    api.ok("POST", f"jobs/{job}/cancel")
    eventually(lambda: is_gone(child))

    api.ok("POST", f"jobs/{job}/resume")
    frozen_mid_compile(cluster, api, job, worker)
    worker.terminate()
    assert worker.wait(60) == 0
    assert [api.job(job)[key] for key in ("state", "crashes")] == ["queued", 0]
    assert api.ok("GET", "workers")["items"] == []


@on_sqlite
@pytest.mark.parametrize(
    ("limit", "cause"), [("--job-seconds=0.01", "0.01 s"), ("--job-memory-mb=20", "20 MiB")]
)
def test_limits(cluster, scalers, limit, cause):
    _, api = cluster.serve(limit)
    (job,) = api.push(scalers[0][1])["jobs"]
    assert f"its limit of {cause}" in api.finished(job, "failed")["error"]


@on_both
def test_a_server_killed_in_mid_upload_leaves_nothing(cluster, scalers):
    server, api = cluster.serve("--no-worker")
    (job,) = api.push(scalers[0][1])["jobs"]
    scratch, body = cluster.folder / "data/scratch", zipped(scalers[1][1])
    with socket.create_connection(("127.0.0.1", api.base_url.port)) as upload:
        head = f"POST /api/v1/models/scaler/versions HTTP/1.1\r\nContent-Length: {len(body)}\r\n"
        head += "Host: localhost\r\n\r\n"
        upload.sendall(head.encode() + body[:-1])
        eventually(lambda: list(scratch.glob("*/upload")))
        server.kill()
    _, api = cluster.serve("--no-worker")
    assert (list(scratch.iterdir()), api.ok("GET", "models/scaler")["versions"]) == ([], [1])
    assert [(found["id"], found["state"]) for found in api.jobs()] == [(job, "queued")]


@on_sqlite
def test_an_upload_that_the_disk_has_no_room_for(cluster, scalers):
    server, api = cluster.serve("--no-worker")
    psutil.Process(server.pid).rlimit(psutil.RLIMIT_FSIZE, (4 << 20,) * 2)
    response = api.post("/api/v1/models/scaler/versions", content=bytes(8 << 20))
    assert (response.status_code, list((cluster.folder / "data/scratch").iterdir())) == (507, [])
    assert api.push(scalers[0][1])["version"] == 1


@pytest.mark.acceptance
@on_postgres
def test_a_restart_of_postgresql_loses_no_job_and_evicts_no_worker(cluster, scalers, postgres):
    workers = [cluster.worker(*CPU) for _ in range(2)]
    _, api = cluster.serve("--no-worker", "--new-shapes", "wait")
    names, x = sorted(map(cluster.worker_id, workers)), noise(2, 2, 6, 6)
    api.push(scalers[0][1], compile=False)
    answer = api.infer("scaler", x)
    jobs = [api.submit(shapes=[{"batch": batch}]) for batch in (3, 4, 5)]
    api.until(jobs[0], lambda found: "stage" in found["progress"])
    postgres.stop()
    try:
        assert api.post("/api/v1/jobs", json={"kind": "compile", "model": "scaler"}).status_code == 503
        assert (api.infer("scaler", x) == answer).all()
        time.sleep(5)  # longer than a lease
    finally:
        postgres.start()
    for job in jobs:
        assert api.finished(job)["crashes"] == 0
        assert [event["state"] for event in api.events(job)].count("succeeded") == 1
    eventually(lambda: [worker["id"] for worker in api.ok("GET", "workers")["items"]] == names)
    assert len(api.jobs()) == 4


@on_sqlite
def test_a_worker_with_a_device_compiles_again_once_the_device_is_free(cluster, scalers, monkeypatch):
    need_compiler("cuda")
    smi = cluster.folder / "nvidia-smi"  # a card that is listed, but cannot be opened
    smi.write_text("#!/bin/sh\necho '0, GPU-listed, NVIDIA H100 80GB HBM3, 81559'\n")
    smi.chmod(0o755)
    device = {
        "PATH": f"{cluster.folder}:{cluster.environment['PATH']}",
        "TAPWISE_LOCK_DIR": str(cluster.folder / "locks"),
    }
    for name, value in device.items():
        monkeypatch.setenv(name, value)
    worker = cluster.worker("--target", "cuda", **device)
    _, api = cluster.serve("--no-worker")
    cluster.worker_id(worker)
    assert api.ok("GET", "workers")["items"][0]["devices"] == ["cuda:h100"]
    api.push(scalers[0][1], compile=False)
    with leased(machine.all_attached("cuda"), Demand("a server", share=1)):
        result = api.finished(api.submit(target="cuda:h100", backward=False))["result"]
        assert (result["executables"][0]["cross_compiled"], result["executables"][0]["ran"]) == (True, False)
        waiting = api.until(result["replaced_by"], lambda found: found["waiting"])
        assert (waiting["state"], "in use by a server" in waiting["waiting"]) == ("queued", True)
    assert "the cuda:h100 device cannot be opened" in api.finished(result["replaced_by"], "failed")["error"]


@pytest.mark.acceptance
@on_sqlite
def test_the_commands(cluster, scalers):
    _, api = cluster.serve()

    def tapwise(*arguments, status=0):
        done = command(*arguments, "--url", str(api.base_url), status=status)
        return done.stderr if status else done.stdout

    first, second = (bundle.path for _, bundle in scalers)
    assert "Pushed scaler@1" in tapwise("push", first, "--wait")
    (report,) = json.loads(tapwise("compile", second, "--json"))
    assert (report["target"], report["ran"], report["cached"], Path(report["executable"]).is_file()) == (
        "cpu",
        *[True] * 3,
    )
    tapwise("models", "alias", "scaler", "production")
    (listed,) = json.loads(tapwise("models", "--json"))
    assert listed.items() >= {"name": "scaler", "versions": [1], "aliases": {"production": 1}}.items()
    assert "does not fit cpu" in tapwise(
        "compile", "scaler@production", "--shape", "batch=2000000000", status=6
    )
    assert [line.split()[4] for line in tapwise("jobs").splitlines()[1:]] == [
        "failed",
        "succeeded",
        "succeeded",
    ]
    assert "run and checked against torch" in tapwise("jobs", "show", api.jobs()[-1]["id"])
    tapwise("models", "download", "scaler@production", "-o", cluster.folder / "copy")
    assert (cluster.folder / "copy/manifest.json").read_bytes() == (first / "manifest.json").read_bytes()
    assert "NAME --all" in tapwise("models", "delete", "scaler", status=1)
    assert "is not a bundle" in tapwise("push", cluster.folder, status=1)
    cluster.processes[0].kill()
    cluster.processes[0].wait()
    assert "Start a server with `tapwise serve`" in tapwise("jobs", status=5)

"""One training job on several workers, each a process of its own on loopback."""

import json

import numpy as np
import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tapwise
from tests.support.cluster import Cluster, command, job_process
from tests.support.models import segmenter, segmenter_bundle
from tests.support.references import noise
from tests.support.services import eventually

pytestmark = pytest.mark.acceptance

X = noise(14, 3, 8, 8)
RECIPE = {
    "label": "y",
    "loss": "cross_entropy",
    "optimizer": {"name": "sgd", "lr": 0.02, "momentum": 0.9, "groups": [{"match": "0", "lr": 0.01}]},
    "augment": {"flip": True},
    "ema": 0.9,
    "batch_size": 4,  # of 11 rows, so an epoch ends on a batch that two hosts cannot halve
    "validation": 0.2,
    "steps": 900,
    "checkpoint_every": 30,
    "publish": "candidate",
}


@pytest.fixture(scope="module")
def pool(tmp_path_factory, export_once):
    """A cluster with two workers, its server's API, a client, and a dataset's id."""
    folder = tmp_path_factory.mktemp("hosts")
    with Cluster({"TAPWISE_DATA_DIR": str(folder / "data"), "TAPWISE_LEASE_SECONDS": "8"}, folder) as cluster:
        for _ in range(2):
            cluster.worker("--target", "cpu")
        _, api = cluster.serve("--no-worker")
        api.push(segmenter_bundle(export_once), "segmenter", compile=False)
        with tapwise.Client(str(api.base_url)) as client:
            yield cluster, api, client, client.upload_dataset({"input": X, "y": (X.sum(1) > 0).astype(int)})


def living_workers(cluster):
    return [process for process in cluster.processes if "worker" in process.args and process.poll() is None]


def curve(job, folder):
    """The training losses, as TensorBoard reads them."""
    for _ in job.events(folder):
        pass
    return [point.value for point in EventAccumulator(str(folder)).Reload().Scalars("train/loss")]


def test_two_hosts_match_one_also_after_each_is_killed(pool, tmp_path):
    cluster, api, client, dataset = pool
    alone = client.train("segmenter", dataset, **RECIPE)
    expected = alone.wait()

    job, reached = client.train("segmenter", dataset, **RECIPE, hosts=2), 0
    for crashes in (1, 2):
        leader = api.until(
            job.id, lambda j, reached=reached: "loss" in j["progress"] and j["checkpoint_step"] > reached
        )["worker"]
        workers = sorted(living_workers(cluster), key=lambda worker: cluster.worker_id(worker) != leader)
        first, second = map(job_process, workers)
        cluster.freeze(first)
        reached = job.refresh().progress["step"]
        listening = {c.laddr.ip for each in (first, second) for c in each.net_connections()}
        assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
        assert [worker["jobs"] for worker in api.ok("GET", "workers")["items"]] == [[job.id]] * 2
        if crashes == 1:  # the process that coordinates
            first.kill()
        else:  # the other one's whole worker
            workers[1].kill()
            first.resume()
            api.until(job.id, lambda j: "Start 1 more with `tapwise worker`" in (j["waiting"] or ""))
            assert job.refresh().state == "queued"
            cluster.worker("--target", "cpu")
        api.until(job.id, lambda j, crashes=crashes: j["crashes"] == crashes)
        eventually(lambda both=(first, second): not psutil.wait_procs(both, 0)[1])
    result = job.wait()

    starts = {e["progress"]["step"] for e in job.events() if "compiling" in e["progress"].get("stage", "")}
    assert (len(starts), result["hosts"], result["devices"], job.data["crashes"]) == (3, 2, 2, 2)
    one, two = (client.state_dict(f"segmenter@{each['version']}") for each in (expected, result))
    torch.testing.assert_close(two, one, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(two["0.weight"], segmenter()[0].weight, atol=0.1)
    assert result["validation"] == pytest.approx(expected["validation"], rel=1e-3)
    assert curve(job, tmp_path / "two") == pytest.approx(curve(alone, tmp_path / "one"), abs=1e-3)


def test_jobs_that_each_need_every_worker_take_turns(pool, tmp_path):
    _, api, client, dataset = pool
    recipe = RECIPE | {"optimizer": {"lr": 0}, "early_stop": 1, "freeze_batch_norm": True, "hosts": 2}
    recipe |= {"batch_size": 12}
    too_large = client.train("segmenter", dataset, **recipe | {"hosts": 3})
    jobs = [client.train("segmenter", dataset, **recipe) for _ in range(2)]
    assert [job.wait()["last_step"] for job in jobs] == [2, 2]
    assert "it needs 3 workers, and the pool has 2" in too_large.refresh().data["waiting"]
    assert too_large.cancel().data["started_at"] is None
    done = command("jobs", "follow", jobs[0].id, "--logdir", tmp_path, "--json", "--url", str(api.base_url))
    assert json.loads(done.stdout)["result"]["stopped_early"]
    drawn = EventAccumulator(str(tmp_path)).Reload().Scalars("validation/dice")
    assert [point.step for point in drawn] == [0, 1, 2]


def test_a_nan_fails_the_job_once_and_names_the_checkpoint_that_is_kept(pool):
    client, x = pool[2], X[:12].copy()
    x[7] = np.nan
    dataset = client.upload_dataset({"input": x, "y": np.zeros((12, 8, 8), int)})
    fields = {"validation": None, "hosts": 2, "shuffle": False, "checkpoint_every": 1}
    job = client.train("segmenter", dataset, **RECIPE | fields)
    with pytest.raises(tapwise.JobError, match=r"NaN at step 2.*checkpoint of step 1 is kept"):
        job.wait()
    assert (job.data["crashes"], job.data["checkpoint_step"]) == (0, 1)


def test_a_fault_that_only_one_host_sees_fails_the_job_with_its_own_message(pool):
    client, labels = pool[2], np.zeros((14, 8, 8), int)
    labels[5] = 7  # the second host checks the odd rows
    dataset = client.upload_dataset({"input": X, "y": labels})
    job = client.train("segmenter", dataset, **RECIPE | {"validation": None, "hosts": 2})
    with pytest.raises(tapwise.JobError, match="row 5"):
        job.wait()
    assert (job.data["crashes"], job.data["error_type"]) == (0, "bad_input")

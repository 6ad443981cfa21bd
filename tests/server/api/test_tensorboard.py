"""A job's curves, as TensorBoard itself reads them."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator as ForPlugins

import tapwise
from tapwise_server.jobs.queue import JobSpec
from tapwise_server.jobs.records import Attempt
from tapwise_server.jobs.transitions import Transitions
from tapwise_server.process import Server
from tests.support.cluster import Api

RUNS = [
    [{"step": 0, "validation": {"dice": 0.125}}, {"step": 2, "losses": [99, 99]}],
    [
        {"step": 0},
        {"step": 0, "validation": {"dice": 0.25}},
        {"step": 2, "losses": [9, 8], "lr": 0.5, "group_lrs": [0.0], "validation": {"dice": 0.5}},
        {"step": 5, "losses": [99, 99, 99], "lr": 99, "validation": {"dice": 99}},
    ],
    [{"step": 2}, {"step": 4, "losses": [7, 0], "lr": 0.25, "validation": {"dice": 0.75}}, {"step": 4}],
]
"""The first run dies before any checkpoint, and the second after that of step 2."""
CURVES = {
    "train/loss": [(1, 9), (2, 8), (3, 7), (4, 0)],
    "train/lr": [(2, 0.5), (4, 0.25)],
    "train/lr_of_group_0": [(2, 0)],
    "validation/dice": [(0, 0.25), (2, 0.5), (4, 0.75)],
}


def test_tensorboard_draws_only_the_steps_that_survived(settings, services, tmp_path):
    queue, worker = services.job_queue, Transitions(services.store.database, services.job_queue)
    job, other = (
        queue.submit(JobSpec(kind, {"model": "m"}, "training.cpu", 9)).id for kind in ("train", "compile")
    )
    for number, run in enumerate(RUNS, 1):
        worker.start(attempt := Attempt(job, number), "a")
        for progress in run:
            worker.update(attempt, progress={"total": 9, **progress})
        if number < len(RUNS):
            worker.crashed(attempt, "it was killed")
    worker.update(attempt, state="succeeded", result={})

    with Server(settings).in_background() as url, Api(url) as api, tapwise.Client(url) as client:
        download = api.get(f"/api/v1/jobs/{job}/tensorboard")
        assert [*client.job(job).events(tmp_path / "new folder")][-1]["state"] == "succeeded"
        assert api.get(f"/api/v1/jobs/{other}/tensorboard").status_code == 404
        with pytest.raises(tapwise.InputError, match="only training has curves"):
            next(client.job(other).events(tmp_path))
    (file,) = (tmp_path / "new folder").iterdir()
    assert (download.content, file.name in download.headers["content-disposition"]) == (
        file.read_bytes(),
        True,
    )
    read = EventAccumulator(str(file.parent)).Reload()
    assert {tag: [(p.step, p.value) for p in read.Scalars(tag)] for tag in read.Tags()["scalars"]} == CURVES
    read = ForPlugins(str(file.parent)).Reload()
    assert [(p.step, *p.tensor_proto.float_val) for p in read.Tensors("train/loss")] == CURVES["train/loss"]

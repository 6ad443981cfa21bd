"""A background compile stands still for an urgent one, and a request never waits behind the background."""

import threading
import time

import pytest

from tapwise_server.jobs import routing
from tapwise_server.jobs.context import Context
from tapwise_server.jobs.queue import JobSpec
from tapwise_server.jobs.records import Attempt
from tapwise_server.jobs.transitions import Transitions
from tapwise_server.jobs.yielding import give_way, giving_way
from tests.support.cluster import request_for
from tests.support.references import noise
from tests.support.services import eventually

pytestmark = pytest.mark.parametrize("installation", ["sqlite-folder"], indirect=True)


class Running:
    def __init__(self, services, urgent, worker="here"):
        job = services.job_queue.submit(JobSpec("compile", {}, routing.for_compiler("cpu", urgent), 1))
        self._jobs, attempt = Transitions(services.store.database, services.job_queue), Attempt(job.id, 1)
        self._jobs.start(attempt, worker)
        self.context = Context(services.store, attempt, None, lambda _: None)

    def update(self, **fields):
        self._jobs.update(self.context.attempt, **fields)


def test_a_background_compile_stands_still_while_an_urgent_one_runs(services):
    background, steps, counts = Running(services, urgent=False), [0], []

    def is_still():
        before = steps[0]
        time.sleep(0.3)
        return steps[0] == before

    def interrupt():
        urgent = Running(services, urgent=True)
        try:
            counts.append(eventually(is_still) and steps[0])
            time.sleep(0.5)
            counts.append(steps[0])
        finally:
            urgent.update(state="succeeded")

    with giving_way(background.context):
        (thread := threading.Thread(target=interrupt)).start()
        while thread.is_alive():
            steps[0] += 1
            time.sleep(0.001)
    assert counts[0] == counts[1] > 0


def test_but_not_for_another_worker_or_for_a_job_that_waits_for_it(services, monkeypatch):
    background, urgent = Running(services, urgent=False), Running(services, urgent=True)
    Running(services, urgent=True, worker="elsewhere")
    monkeypatch.setattr("tapwise_server.jobs.yielding.time", None)  # any wait fails
    give_way(urgent.context)
    with pytest.raises(AttributeError, match="sleep"):
        give_way(background.context)
    urgent.update(waiting="another job is compiling the same executable")
    give_way(background.context)


def test_a_background_compile_becomes_urgent_when_a_request_waits_for_it(settings, services, serve, scalers):
    server, api = serve(settings.data_dir)  # and no worker
    api.push(scalers[0][1], compile=False)
    api.infer("scaler", noise(2, 2, 6, 6))  # from the bridge, while the sample's shape waits
    model = server.models._warming["scaler@1"]

    def queues():
        jobs = services.job_queue.newest(9)
        return [job.queue.endswith(routing.URGENT) for job in jobs if job.request["shapes"] == [{"batch": 8}]]

    model.start_loading(model.key({"batch": 8}), urgent=False)
    assert eventually(queues) == [False]
    model.bridge = None
    api.post("/v2/models/scaler/infer", json=request_for(noise(8, 2, 6, 6)), headers={"Request-Timeout": "1"})
    eventually(lambda: queues() == [True, False])

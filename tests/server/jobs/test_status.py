"""What a job says of its wait, its worker and its checkpoint."""

import numpy as np
import pytest
import sqlalchemy as sa

from tapwise_server.jobs.gang import Gangs
from tapwise_server.jobs.queue import JobSpec
from tapwise_server.jobs.records import Attempt
from tapwise_server.jobs.transitions import Transitions
from tapwise_server.jobs.worker_registry import WorkerInfo
from tapwise_server.store.checkpoints import Checkpoints

QUEUE = "training.cuda"


@pytest.fixture
def queue(services):
    return services.job_queue


def submit(queue, count):
    return [queue.submit(JobSpec("train", {}, QUEUE, 10)).id for _ in range(count)]


def worker(name, cards=1):
    return WorkerInfo(name, "elsewhere", 1, ["cuda"], ["cuda:l4"] * cards, [QUEUE])


def test_a_job_names_those_that_it_waits_for(services, queue):
    jobs, transitions = submit(queue, 4), Transitions(services.store.database, queue)
    queue.worker_registry.beat(worker("a", cards=2), 600)
    transitions.start(Attempt(jobs[0], 1), "a")
    assert queue.get(jobs[1]).waiting is None  # the second card is free
    transitions.start(Attempt(jobs[1], 1), "a")
    fourth, third, *running = (job.waiting for job in queue.newest(4))
    assert (running, jobs[0] in third, jobs[1] in third) == ([None, None], True, True)
    assert fourth == f"{third}, behind 1 other queued job"
    transitions.update(Attempt(jobs[2], 1), waiting="its device is in use")
    assert queue.get(jobs[2]).waiting == "its device is in use"
    transitions.update(Attempt(jobs[0], 1), state="succeeded")
    assert queue.get(jobs[3]).waiting == f"it waits for job {jobs[1]} or {jobs[2]} to end"


def test_a_job_with_several_hosts_holds_up_others_only_with_the_workers_that_it_has(services, queue):
    database, (first,) = services.store.database, submit(queue, 1)
    gang = queue.submit(JobSpec("train", {"hosts": 2}, QUEUE, 10))
    (last,), attempt = submit(queue, 1), Attempt(gang.id, 1)
    queue.worker_registry.beat(worker("a"), 600)
    assert not Gangs("a", database, queue).may_gather(attempt, gang)
    Transitions(database, queue).start(Attempt(first, 1), "a")
    assert queue.get(last).waiting == f"it waits for job {first} to end"
    queue.worker_registry.beat(worker("b"), 600)
    assert queue.get(last).waiting is None
    Gangs("b", database, queue).sit(attempt)
    assert queue.get(last).waiting == f"it waits for job {first} or {gang.id} to end"


def test_a_job_says_that_its_worker_is_gone_and_where_it_would_resume(services, queue):
    (job,) = submit(queue, 1)
    queue.worker_registry.beat(worker("a"), 600)
    Transitions(services.store.database, queue).start(Attempt(job, 1), "a")
    assert (queue.get(job).worker_gone, queue.get(job).checkpoint_step) == (False, 0)
    Checkpoints(services.store, job, sa.select(1)).save({"weight": np.zeros(1)}, {"step": 7}, ["last"])
    queue.worker_registry.beat(worker("a"), 0)
    assert queue.get(job).waiting.startswith("its worker a is gone, and no live worker can take this job")
    queue.has_own_worker = True
    assert queue.get(job).waiting == "its worker a is gone, and the server's own worker is starting"
    queue.worker_registry.beat(worker("b"), 600)
    assert (queue.get(job).worker_gone, "another worker" in queue.get(job).waiting) == (True, True)
    assert [queue.cancel(job).checkpoint_step for _ in range(2)] == [7, 7]

"""How workers gather for a job with several hosts, with the test in the place of each worker."""

import socket

import pytest
import sqlalchemy as sa

from tapwise_lowering.errors import InputError
from tapwise_server.jobs.gang import Gangs
from tapwise_server.jobs.queue import JobSpec
from tapwise_server.jobs.records import Attempt
from tapwise_server.jobs.transitions import Transitions
from tapwise_server.jobs.worker_registry import WorkerInfo
from tapwise_server.store.tables import seats

QUEUE = "training.cpu"


class Pool:
    def __init__(self, services):
        self.queue, self.database = services.job_queue, services.store.database
        self.transitions = Transitions(self.database, self.queue)

    def beat(self, *workers, lease=600, machine="here"):
        for worker in workers:
            self.queue.worker_registry.beat(WorkerInfo(worker, machine, 1, [], [], [QUEUE]), lease)

    def submit(self, hosts):
        return self.queue.submit(JobSpec("train", {"hosts": hosts}, QUEUE, 1)).id

    def attempt(self, job):
        return Attempt(job, self.queue.get(job).delivery)

    def gangs(self, worker):
        return Gangs(worker, self.database, self.queue)

    def deliver(self, job, worker):
        """The rank that the worker gets, if any."""
        gangs, attempt = self.gangs(worker), self.attempt(job)
        return gangs.sit(attempt) if gangs.may_gather(attempt, self.queue.get(job)) else None

    def status(self, job):
        return (found := self.queue.get(job)).state, found.waiting


@pytest.fixture
def pool(services, monkeypatch):
    made, send = Pool(services), services.job_queue.dispatcher.send
    made.sent = []

    def noted(connection, queue, job, attempt, *arguments, **options):
        made.sent.append(Attempt(job, attempt))
        send(connection, queue, job, attempt, *arguments, **options)

    monkeypatch.setattr(services.job_queue.dispatcher, "send", noted)
    return made


def test_a_job_starts_with_its_last_worker_and_goes_back_when_any_dies(pool):
    pool.beat("a", "b", "c")
    first = pool.attempt(job := pool.submit(3))
    assert [pool.deliver(job, worker) for worker in "aab"] == [0, None, 1]  # one worker is one host
    assert pool.status(job) == ("queued", "it has 2 of its 3 workers, and waits for more to be free")
    assert (pool.deliver(job, "c"), pool.status(job), pool.queue.get(job).worker) == (
        2,
        ("running", None),
        "a",
    )
    assert pool.sent == [first] * 4  # as many as were taken

    pool.gangs("b").leave(first)  # it has done its part
    pool.beat("b", lease=0)
    pool.transitions.take_over()
    assert pool.attempt(job) == first
    pool.beat("c", lease=0)
    pool.transitions.take_over()
    assert (pool.queue.get(job).crashes, pool.deliver(job, "a")) == (1, None)
    assert "it needs 3 workers, and the pool has 1 that could take it. Start 2 more" in pool.status(job)[1]


def test_only_the_oldest_job_that_can_run_holds_workers(pool):
    pool.beat("a", "b")
    too_large, older, newer = pool.submit(3), pool.submit(2), pool.submit(2)
    assert [pool.deliver(too_large, "a"), pool.deliver(newer, "a"), pool.deliver(older, "b")] == [
        None,
        None,
        0,
    ]
    assert pool.status(newer) == ("queued", f"it waits behind job {older}, which also needs several workers")
    pool.queue.cancel(older)
    assert pool.deliver(newer, "a") == 0

    seated = pool.attempt(newer)
    pool.queue.resume(older)
    assert pool.deliver(older, "b") == 0  # each job now has the worker that the other needs
    assert not pool.gangs("a").may_gather(seated, pool.queue.get(newer))
    assert (pool.transitions.current(seated), pool.queue.get(newer).crashes) == (None, 0)
    assert (pool.deliver(older, "a"), pool.status(older)) == (1, ("running", None))


def test_a_worker_that_dies_while_it_waits_loses_its_seat_at_no_cost(pool):
    pool.beat("a", "b", "c")
    pool.deliver(job := pool.submit(2), "a")
    pool.beat("a", lease=0)
    assert [pool.deliver(job, worker) for worker in "bbc"] == [None, 0, 1]
    assert pool.queue.get(job).crashes == 0
    assert [seat.worker for seat in pool.database.rows(sa.select(seats).order_by(seats.c.worker))] == [
        "b",
        "c",
    ]


def test_hosts_meet_on_loopback_unless_they_are_on_several_machines(pool, monkeypatch):
    def address(workers, given=None):
        job = pool.submit(2)
        assert [pool.deliver(job, worker) for worker in workers] == [0, 1]
        return pool.gangs("a").host(pool.attempt(job), pool.queue.get(job), 0, given).address

    pool.beat("a", "b")
    pool.beat("c", machine="there")
    monkeypatch.setattr(socket, "gethostname", lambda: "192.0.2.1")  # its own address, so nothing is asked
    assert (address("ab"), address("ac"), address("ac", "192.0.2.2")) == (
        "127.0.0.1",
        "192.0.2.1",
        "192.0.2.2",
    )
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.1.1")
    with pytest.raises(
        InputError, match=r"other machines cannot reach\. Start the worker a with --peer-address"
    ):
        address("ac")

"""How long a request waits for its compile job during a shutdown."""

import pytest

from tapwise_export.compiler.local import Terms
from tapwise_server.errors import UnavailableError
from tapwise_server.jobs import routing
from tapwise_server.jobs.queue import JobSpec
from tapwise_server.jobs.records import Attempt
from tapwise_server.jobs.transitions import Transitions
from tapwise_server.jobs.worker_registry import WorkerInfo
from tapwise_server.serving.pool_compiler import PoolCompiler
from tapwise_server.serving.shutdown import Shutdown

QUEUE = routing.for_compiler("cpu", urgent=True)


def test_a_shutdown_waits_for_a_compile_behind_another_but_not_for_one_that_no_worker_can_take(services):
    queue, shutdown, reasons = services.job_queue, Shutdown(60), []
    transitions = Transitions(services.store.database, queue)
    compiler = PoolCompiler(None, services.device, "model@1", services, "model@1", shutdown, None)
    ahead, own = (
        queue.join_or_submit(JobSpec("compile", {"version": number}, QUEUE, 1)) for number in (1, 2)
    )
    shutdown.begin()

    def wait(waiting):
        return compiler._finished(
            lambda urgent: JobSpec("compile", own.request, QUEUE, 1), Terms(waiting=waiting)
        )

    with pytest.raises(UnavailableError, match="no live worker"):
        wait(lambda why: None)

    def finish(why):
        reasons.append(why)
        if len(reasons) == 2:
            transitions.update(Attempt(own.id, 1), state="succeeded")

    queue.worker_registry.beat(WorkerInfo("a", "elsewhere", 1, ["cpu"], [], [QUEUE]), 600)
    transitions.start(Attempt(ahead.id, 1), "a")
    assert (wait(finish).state, reasons[-1]) == ("succeeded", f"it waits for job {ahead.id} to end")

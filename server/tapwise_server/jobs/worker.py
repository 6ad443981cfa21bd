"""A worker: it finds what it can do, listens to those queues, and takes over from the dead."""

import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from dbos import DBOS
from dbos import error as dbos_errors
from sqlalchemy.exc import DBAPIError

from tapwise_export.errors import summary
from tapwise_export.hardware import machine, targets
from tapwise_export.hardware.targets import PLATFORMS, Target
from tapwise_server import tracing
from tapwise_server.errors import UnavailableError
from tapwise_server.jobs import cards, engine, routing, supervisor
from tapwise_server.jobs.executor import JobExecutor
from tapwise_server.jobs.gang import Gangs
from tapwise_server.jobs.queue import JobQueue
from tapwise_server.jobs.records import Attempt
from tapwise_server.jobs.transitions import Transitions
from tapwise_server.jobs.worker_registry import WorkerInfo, WorkerRegistry
from tapwise_server.settings import Settings
from tapwise_server.store.database import Database, Outage
from tapwise_server.store.store import Store

BEATS_A_LEASE = 10
_TIDY_SECONDS = 3600
_LOOK_SECONDS, _BACKSTOP_SECONDS = 0.05, 3

log = logging.getLogger(__name__)


class Worker:
    """One to a process, since DBOS is. Children inherit JAX_PLATFORMS, which should be `cpu`."""

    def __init__(
        self, settings: Settings, wanted: Sequence[str] = (), devices: Collection[str] = PLATFORMS
    ) -> None:
        """`wanted` narrows it to the platforms of those targets. It opens cards only of `devices`."""
        platforms = list(dict.fromkeys(targets.named(name).platform for name in wanted))
        for platform in platforms:
            machine.require_compiler(platform)
        platforms = platforms or [platform for platform in PLATFORMS if machine.compiler(platform)]
        accelerators = {
            p: found for p in platforms if p in devices and (found := cards.available(settings, p))
        }
        listening = [routing.for_compiler(p, urgent) for p in platforms for urgent in (False, True)]
        here = [t for p, found in accelerators.items() if p != "cpu" for t in (Target(p), found[0].target)]
        listening += [routing.for_device(target, urgent) for target in here for urgent in (False, True)]
        trains_on = [*here, *[Target("cpu")] * ("cpu" in platforms)]
        listening += dict.fromkeys(
            queue(target) for target in trains_on for queue in (routing.for_training, routing.for_prediction)
        )
        listening += [routing.EXPORT, routing.SPARE_CORES] * ("cpu" in platforms)
        self.info = WorkerInfo(
            id=f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}",
            host=socket.gethostname(),
            pid=os.getpid(),
            targets=[
                target.name
                for target in map(Target, targets.NAMES)
                if target.platform in (accelerators if target.means_attached else platforms)
            ],
            devices=[each.target.name for found in accelerators.values() for each in found],
            queues=listening,
        )
        self._settings, self._cards = settings, [card for found in accelerators.values() for card in found]
        self._lease, self._store = settings.lease_seconds, Store(settings)
        self._store.prepare()
        engine.migrate(self._store.database)
        self._job_queue = JobQueue(self._store.database)
        self._workers = self._job_queue.worker_registry
        self._transitions = Transitions(self._store.database, self._job_queue)
        gangs = Gangs(self.info.id, self._store.database, self._job_queue)
        self._executor = JobExecutor(
            self.info.id, settings, self._store, self._transitions, gangs, accelerators
        )

    def run(self, stop: threading.Event, ready: Callable[[], None] = lambda: None) -> None:
        """Work until `stop` is set. Running jobs then go back to their queues."""
        supervisor.warm_up()
        self._workers.beat(self.info, self._lease, self._cards)  # first, so that no stranger holds a job
        stop_tracing = tracing.start(self._settings, "tapwise-worker")
        try:
            self._launch()
            threading.Thread(target=self._wake_until_stopping, name="tapwise-wake", daemon=True).start()
            ready()
            self._beat_until(stop)
        finally:
            self._executor.stopping.set()
            DBOS.destroy(workflow_completion_timeout_sec=5)
            with suppress(*Outage):  # expired and not removed: others then recover whatever it still holds
                self._workers.beat(self.info, 0)
            stop_tracing()

    def _launch(self) -> None:
        DBOS(config=engine.worker_config(self._store.database, self.info.id))

        @DBOS.step(name="run")
        def run(job: str, number: int) -> None:
            self._executor.execute(Attempt(job, number))

        @DBOS.workflow(name=engine.WORKFLOW, max_recovery_attempts=None)  # the job's row counts crashes
        def deliver(job: str, number: int) -> None:
            run(job, number)

        DBOS.listen_queues(self.info.queues)
        DBOS.launch()
        for queue in self.info.queues:
            places = routing.places(queue, self.info.devices)
            DBOS.register_queue(queue, worker_concurrency=places, polling_interval_sec=_BACKSTOP_SECONDS)

    def _wake_until_stopping(self) -> None:
        """DBOS polls each queue apart, which at this pace would take a tenth of a core from the jobs."""
        while not self._executor.stopping.wait(_LOOK_SECONDS):
            with suppress(*Outage, dbos_errors.DBOSException):  # the latter, if it is just being stopped
                for queue in self._job_queue.queues_with_work().intersection(self.info.queues):
                    DBOS.wake_queue(queue)

    def _beat_until(self, stop: threading.Event) -> None:
        unbroken_since = last_beat = tidied = time.monotonic()
        reachable = True
        while not stop.wait(self._lease / BEATS_A_LEASE):
            try:
                self._workers.beat(self.info, self._lease, self._cards)
                now = time.monotonic()
                if not reachable or now - last_beat > self._lease / 2:
                    unbroken_since = now
                last_beat, reachable = now, True
                # After an outage everyone looks dead, until they have had a whole lease to beat again.
                if now - unbroken_since >= self._lease:
                    self._take_over()
                if now - tidied > _TIDY_SECONDS:
                    tidied = now
                    self._job_queue.dispatcher.forget_finished()
            except Outage as error:
                if reachable:
                    log.warning("Waiting for the database: %s", summary(error, lines=1))
                reachable = False

    def _take_over(self) -> None:
        self._transitions.take_over()
        if dead := self._workers.dead():
            DBOS.recover_workflows(dead)  # attempts that they had taken but not yet started
            self._workers.remove(dead)


def check_health(settings: Settings) -> None:
    database = Database(settings.database_url, settings.data_dir.expanduser())
    try:
        hosts = [worker["host"] for worker in WorkerRegistry(database).living()]
    except DBAPIError as error:
        raise UnavailableError(f"the database {database} cannot be read: {summary(error, lines=1)}") from None
    if socket.gethostname() not in hosts:
        raise UnavailableError(f"no worker of {socket.gethostname()} is alive")

"""DBOS, as Tapwise sets it up. It is imported at its first use, which a restarted server can put off."""

import uuid
from functools import cached_property
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from tapwise_server.store.database import Database

if TYPE_CHECKING:
    from dbos import DBOSClient, DBOSConfig, EnqueueOptions

APPLICATION = "tapwise"
WORKFLOW = "deliver"
_VERSION = "1"
"""Constant, since DBOS's default is a hash of the code, which would strand queued jobs at an upgrade."""


def _url(database: Database) -> str:
    return database.url.render_as_string(hide_password=False)


def migrate(database: Database) -> None:
    from dbos import DBOS

    DBOS.migrate(_url(database))


def worker_config(database: Database, worker: str) -> "DBOSConfig":
    from dbos import DBOSPortableJSONSerializer

    return {
        "name": APPLICATION,
        "system_database_url": _url(database),
        "system_database_engine": database.engine,
        "executor_id": worker,
        "application_version": _VERSION,
        "serializer": DBOSPortableJSONSerializer(),
        "enable_otlp": False,
        "run_migrations": False,
        "use_listen_notify": False,
        "log_level": "ERROR",
    }


class Dispatcher:
    """Puts attempts in DBOS's queues, and takes them out."""

    def __init__(self, database: Database) -> None:
        self._database = database

    @cached_property
    def _client(self) -> "DBOSClient":
        from dbos import DBOSClient, DBOSPortableJSONSerializer

        return DBOSClient(
            system_database_engine=self._database.engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            retry_connection_errors=False,
            lazy=True,
        )

    def send(
        self,
        connection: Connection,
        queue: str,
        job: str,
        attempt: int,
        delay: float = 0,
        again: bool = False,
    ) -> None:
        """In the transaction that makes the job's row wait for it, so that neither is ever alone.

        An attempt with several hosts is sent `again` for each further one.
        """
        options: EnqueueOptions = {
            "workflow_name": WORKFLOW,
            "workflow_id": f"{job}.{attempt}" + f".{uuid.uuid4().hex}" * again,
            "queue_name": queue,
            "app_version": _VERSION,
        }
        if delay:
            options["delay_seconds"] = delay
        self._client.enqueue_in_transaction(connection, options, job, attempt)

    def withdraw(self, job: str, attempt: int) -> None:
        self._client.cancel_workflow(f"{job}.{attempt}")

    def forget_finished(self) -> None:
        """Their jobs' rows say all that there is to say."""
        while finished := self._client.list_workflows(
            name=WORKFLOW, status=["SUCCESS", "CANCELLED"], limit=500, load_input=False, load_output=False
        ):
            self._client.delete_workflows([workflow.workflow_id for workflow in finished])

"""The log of a server or a worker: a line for each event, as JSON or as text."""

import json
import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        given = {"request_id": request_id.get(), **getattr(record, "fields", {})}
        fields: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            head = {"time": moment, "level": record.levelname.lower(), "message": record.getMessage()}
            return json.dumps(head | fields | ({"traceback": trace} if trace else {}))
        pairs = "".join(f" {name}={json.dumps(value)}" for name, value in fields.items())
        return f"{moment} {record.levelname} {record.getMessage()}{pairs}\n{trace}".rstrip()


def to_stderr(log_format: str | None, with_uvicorn: bool = True, level: str = "info") -> None:
    """By default, text for a terminal and JSON for anything else."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format == "json" if log_format else not sys.stderr.isatty()))
    levels = {"tapwise_server": level.upper()} | ({"uvicorn": "WARNING"} if with_uvicorn else {})
    for name, least in levels.items():
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(least)

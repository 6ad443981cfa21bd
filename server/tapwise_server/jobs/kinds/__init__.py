"""The kinds of job. A new kind is a module with what `Kind` lists, and an entry in `KINDS`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tapwise_server.jobs.context import Context
from tapwise_server.jobs.kinds import compiling, evaluating, exporting, predicting, training
from tapwise_server.jobs.queue import JobSpec
from tapwise_server.jobs.services import Services
from tapwise_server.training.recipe import Recipe


class Kind(NamedTuple):
    request: type[Any]
    """What a user may submit."""
    prepare: Callable[[Mapping[str, Any], Services], JobSpec]
    """Checks such a request in the server, and pins down whatever could change while it waits."""
    run: Callable[[Mapping[str, Any], Context], Any]
    """Does the prepared request in a child process, and returns the result. It may be run more than once."""
    scope: str = "train"
    """Of the token that submits it."""


KINDS = {
    exporting.KIND: Kind(exporting.Request, exporting.prepare, exporting.run, "admin"),
    compiling.KIND: Kind(compiling.Request, compiling.prepare, compiling.run),
    training.KIND: Kind(Recipe, training.prepare, training.run),
    predicting.KIND: Kind(predicting.Request, predicting.prepare, predicting.run),
    evaluating.KIND: Kind(evaluating.Request, evaluating.prepare, evaluating.run),
}

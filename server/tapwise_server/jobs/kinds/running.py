"""For the jobs that run a version as a server would: where it runs, and its loading there."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel, Field, StrictInt

from tapwise_export.hardware import devices, targets
from tapwise_export.hardware.targets import Target
from tapwise_export.runtime.loaded_model import LoadedModel
from tapwise_server.jobs.context import Context
from tapwise_server.jobs.executable_cache import JobCompiler
from tapwise_server.jobs.services import Services
from tapwise_server.store.bundles import Bundles
from tapwise_server.store.versions import Version


class Request(BaseModel, extra="forbid"):
    model: str
    version: StrictInt | str | None = None
    device: str | None = Field(None, description="cpu, cuda or tpu. Default: the server's GPU, or the CPU.")
    precision: str | None = None


def placed(request: Request, version: Version, services: Services) -> tuple[Target, str]:
    """The target and the precision."""
    # A job shares the server's GPU, but could never have its TPU.
    on_gpu = services.target.platform == "cuda" and services.bundles.outline(version).manifest.is_compiled
    if (target := targets.named(request.device or ("cuda" if on_gpu else "cpu"))).platform != "cpu":
        services.bundles.require_xla(version, f"run on {target.name}")
    target.check_precision(precision := request.precision or services.precision_for(target))
    return target, precision


@contextmanager
def loaded(version: Version, target: str, precision: str, context: Context) -> Iterator[LoadedModel]:
    with Bundles(context.store).opened(version) as bundle:
        device = devices.for_job(context.lease, Target(target))
        engine = bundle.engine(JobCompiler(bundle, device, version, context, precision), precision)
        vars(bundle).pop("weights", None)  # the engine has them, and one copy is enough
        yield LoadedModel(bundle.graph, bundle.manifest.weights, engine)

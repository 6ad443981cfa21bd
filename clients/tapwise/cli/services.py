"""`tapwise serve` and `tapwise worker`. Their defaults, and their variables, are the server's `Settings`."""

import logging
import signal
import threading
from pathlib import Path
from typing import Annotated

import typer

from tapwise.cli import options

JobSeconds = Annotated[float | None, typer.Option(help="A job's time limit. Default: 3600.")]
JobMemory = Annotated[int | None, typer.Option(help="A job's memory limit. Default: 3/4 of the machine's.")]


def serve(
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="[DIR]...", help="Served under their folders' names.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="Default: 127.0.0.1. Any other needs TAPWISE_TOKEN.")
    ] = None,
    port: Annotated[int | None, typer.Option(help="Default: 8000. 0 takes a free one.")] = None,
    data_dir: options.DataDir = options.DEFAULT_DATA_DIR,
    device: Annotated[str | None, typer.Option(help="cpu (the default), cuda or tpu.")] = None,
    shapes: options.Shapes = None,
    precision: options.Precision = None,
    worker: Annotated[
        bool | None, typer.Option(help="Start a worker beside the server. Default: yes.")
    ] = None,
    max_body_mb: Annotated[int | None, typer.Option(help="Largest request, in MiB. Default: 256.")] = None,
    max_upload_mb: Annotated[int | None, typer.Option(help="Largest bundle, in MiB. Default: 16384.")] = None,
    max_pixels: Annotated[
        int | None, typer.Option(help="Largest picture or volume. Default: 160,000,000.")
    ] = None,
    job_seconds: JobSeconds = None,
    job_memory_mb: JobMemory = None,
) -> None:
    """Serve models over the Open Inference Protocol (KServe v2, Triton), with a registry and a worker.

    Example: tapwise serve unet --shape x=1,3,512,512
    """
    from tapwise_server.settings import Settings

    settings = Settings.read(
        host=host,
        port=port,
        data_dir=data_dir,
        device=device,
        precision=precision,
        worker=worker,
        max_body_mb=max_body_mb,
        max_upload_mb=max_upload_mb,
        max_pixels=max_pixels,
        job_seconds=job_seconds,
        job_memory_mb=job_memory_mb,
    )
    from tapwise_server.process import Server

    _log_to_stderr()
    server = Server(settings, paths or [], shapes or [])
    typer.echo(f"Serving {', '.join(map(str, server.versions)) or 'the registry'} at {server.url}")
    server.run()


def worker(
    target: Annotated[
        list[str] | None,
        typer.Option(help="Work only for this platform: cpu, cuda or tpu. Default: all that it finds."),
    ] = None,
    data_dir: options.DataDir = options.DEFAULT_DATA_DIR,
    job_seconds: JobSeconds = None,
    job_memory_mb: JobMemory = None,
    health: Annotated[
        bool, typer.Option("--health", help="Only check that a worker of this host is alive.")
    ] = False,
) -> None:
    """Run jobs for the servers that share this data folder, or this database and store."""
    from tapwise_server.jobs.worker import Worker, check_health
    from tapwise_server.settings import Settings

    _log_to_stderr()
    settings = Settings.read(data_dir=data_dir, job_seconds=job_seconds, job_memory_mb=job_memory_mb)
    if health:
        check_health(settings)
        return
    pool_worker, stop = Worker(settings, target or []), threading.Event()

    def on_signal(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends it at once
        threading.Thread(target=stop.set).start()  # this thread may be holding the event's lock

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    member = pool_worker.member
    devices = f", and runs on {', '.join(member.devices)}" if member.devices else ""
    pool_worker.run(
        stop, lambda: typer.echo(f"Worker {member.id} compiles for {', '.join(member.targets)}{devices}")
    )


def _log_to_stderr() -> None:
    logger = logging.getLogger("tapwise_server")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False

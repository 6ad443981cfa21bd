"""`tapwise serve` and `tapwise worker`. Their defaults, and their variables, are the server's `Settings`."""

import signal
import sys
import threading
from pathlib import Path
from typing import Annotated, Any

import typer

from tapwise.cli import options

JobSeconds = Annotated[
    float | None,
    typer.Option(
        help="A job's time limit. For training, it limits the time between two progress reports. Default: "
        "3600."
    ),
]
JobMemory = Annotated[int | None, typer.Option(help="A job's memory limit. Default: 3/4 of the machine's.")]
PeerAddress = Annotated[
    str | None,
    typer.Option(help="This machine's address, for a job with several hosts. Default: its host name's."),
]

LogFormat = Annotated[
    str | None, typer.Option(help="The log's format: text or json. Default: text on a terminal.")
]
LogLevel = Annotated[str | None, typer.Option(help="What is logged: info (the default), warning or error.")]
OtlpEndpoint = Annotated[
    str | None, typer.Option(help="Send spans to this OpenTelemetry collector, as http://HOST:4318.")
]
_NOT_SETTINGS = ("paths", "shapes")


def _option(text: str) -> Any:
    return typer.Option(help=text, show_default=False)


def serve(
    context: typer.Context,
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[DIR]...", help="Bundles to serve, each under its folder's name."),
    ] = None,
    host: Annotated[
        str | None, _option("The address to listen on. Default: 127.0.0.1. Any other needs a token.")
    ] = None,
    port: Annotated[int | None, _option("The HTTP port, or 0 for any free one. Default: 8000.")] = None,
    grpc_port: Annotated[int | None, _option("Also serve gRPC, on this port.")] = None,
    data_dir: options.DataDir = options.DEFAULT_DATA_DIR,
    device: Annotated[str | None, _option("Where models run: cpu (the default), cuda or tpu.")] = None,
    devices: Annotated[
        int | None, _option("How many cards, or virtual CPU devices, get a copy of each model. Default: 1.")
    ] = None,
    device_memory: Annotated[
        float | None, _option("The server's share of each card's memory. Jobs use the rest. Default: 0.5.")
    ] = None,
    shapes: options.Shapes = None,
    precision: options.Precision = None,
    new_shapes: Annotated[
        str | None,
        _option(
            "What happens to a shape that is not compiled yet. bridge (the default): ONNX Runtime answers, "
            "on a CPU. wait: the request waits for the compile."
        ),
    ] = None,
    bridge_idle_seconds: Annotated[
        float | None, _option("Close an ONNX Runtime session that is unused for this long. Default: 60.")
    ] = None,
    worker: Annotated[bool | None, _option("Start a worker beside the server. Default: yes.")] = None,
    tls_cert: Annotated[Path | None, _option("Serve HTTPS with this PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, _option("The certificate's key, unless --tls-cert holds it too.")] = None,
    log_format: LogFormat = None,
    log_level: LogLevel = None,
    access_log: Annotated[bool | None, _option("Also log successful calls and reads. Default: no.")] = None,
    otlp_endpoint: OtlpEndpoint = None,
    header_seconds: Annotated[
        float | None, _option("How long a client may take to send its headers. Default: 20.")
    ] = None,
    idle_seconds: Annotated[
        float | None, _option("How long a client may stop sending or reading. Default: 30.")
    ] = None,
    max_connections: Annotated[
        int | None, _option("The most connections that may be open. Default: 4096.")
    ] = None,
    deadline_seconds: Annotated[
        float | None, _option("How long a request may wait for its turn. Default: 300.")
    ] = None,
    drain_seconds: Annotated[
        float | None, _option("How long requests get to finish after SIGTERM. Default: 30.")
    ] = None,
    max_batch: Annotated[
        int | None, _option("The most rows that are put into one batch. Default: 32.")
    ] = None,
    max_queue: Annotated[
        int | None, _option("The most requests that may wait for one model. Default: 256.")
    ] = None,
    max_queue_mb: Annotated[
        int | None, _option("The total size of all unanswered requests. Default: 2048.")
    ] = None,
    max_shapes: Annotated[
        int | None, _option("How many compiled shapes of one version stay loaded. Default: 64.")
    ] = None,
    max_loaded: Annotated[int | None, _option("How many model versions stay loaded. Default: 16.")] = None,
    max_loaded_mb: Annotated[
        int | None, _option("The memory for loaded versions. Default: half of the server's memory.")
    ] = None,
    max_body_mb: Annotated[
        int | None, _option("The largest inference request, in MiB. Default: 256.")
    ] = None,
    max_inflated_mb: Annotated[
        int | None, _option("The largest request after decompression. Default: --max-body-mb.")
    ] = None,
    max_tensor_mb: Annotated[int | None, _option("The largest input tensor. Default: --max-body-mb.")] = None,
    max_json_depth: Annotated[
        int | None, _option("How deeply a request's JSON may nest. Default: 32.")
    ] = None,
    max_request_memory_mb: Annotated[
        int | None,
        _option("The memory that a file, or a shape not declared with --shape, may need. Default: 4096."),
    ] = None,
    max_decode_mb: Annotated[
        int | None,
        _option(
            "The memory for all files that are being decoded. Further files wait. Default: 128 for each "
            "core, and at least 512."
        ),
    ] = None,
    max_pixels: Annotated[int | None, _option("The largest picture or volume. Default: 160,000,000.")] = None,
    max_upload_mb: Annotated[int | None, _option("The largest bundle or dataset. Default: 16384.")] = None,
    max_bundle_files: Annotated[int | None, _option("The most files in a bundle. Default: 1000.")] = None,
    max_dataset_files: Annotated[
        int | None, _option("The most files in a dataset. Default: 1,000,000.")
    ] = None,
    job_seconds: JobSeconds = None,
    job_memory_mb: JobMemory = None,
    peer_address: PeerAddress = None,
    predict_prefixes: Annotated[
        str | None,
        _option("The store's folders that predict jobs may read, separated by commas. Default: none."),
    ] = None,
    keep_jobs_days: Annotated[
        float | None, _option("Delete a job this many days after it ends. Default: never.")
    ] = None,
    keep_events_days: Annotated[
        float | None, _option("Delete a job's events this many days after it ends. Default: never.")
    ] = None,
    keep_executables_days: Annotated[
        float | None,
        _option("Delete an undeclared shape's executable after this many days without use. Default: never."),
    ] = None,
) -> None:
    """Start a server.

    It speaks the Open Inference Protocol (KServe v2, Triton), and has a registry, a console and a worker.
    Each option but --shape is also a variable: --max-batch is TAPWISE_MAX_BATCH.

    Example: tapwise serve unet --shape x=1,3,512,512
    """
    from tapwise_export.allocator import collecting_rarely
    from tapwise_export.hardware import cuda_plugin
    from tapwise_server import logs
    from tapwise_server.settings import Settings

    settings = Settings.read(**{name: v for name, v in context.params.items() if name not in _NOT_SETTINGS})
    logs.to_stderr(settings.log_format, level=settings.log_level)
    if settings.device == "cpu":
        cuda_plugin.leave_unloaded()
    with collecting_rarely():
        from tapwise_export.hardware import devices as hardware
        from tapwise_server.process import Server, tune_process

        hardware.run_on_the_callers_thread()
        server = Server(settings, paths or [], shapes or [])
        tune_process()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once it has drained
    news = f"Serving {', '.join(map(str, server.versions)) or 'the registry'} at {server.url}"
    server.run(
        lambda: typer.echo(news + f"\nServing gRPC on {server.grpc_address}" * bool(server.grpc_address))
    )


def worker(
    target: Annotated[
        list[str] | None,
        typer.Option(help="Work only for this platform: cpu, cuda or tpu. Default: all that it finds."),
    ] = None,
    data_dir: options.DataDir = options.DEFAULT_DATA_DIR,
    job_seconds: JobSeconds = None,
    job_memory_mb: JobMemory = None,
    log_format: LogFormat = None,
    log_level: LogLevel = None,
    otlp_endpoint: OtlpEndpoint = None,
    peer_address: PeerAddress = None,
    health: Annotated[
        bool, typer.Option("--health", help="Only check that a worker of this host is alive.")
    ] = False,
) -> None:
    """Run jobs for the servers that share this data folder, or this database and store.

    Example: tapwise worker --target tpu
    """
    from tapwise_server import logs
    from tapwise_server.jobs.worker import Worker, check_health
    from tapwise_server.settings import Settings

    settings = Settings.read(
        data_dir=data_dir,
        job_seconds=job_seconds,
        job_memory_mb=job_memory_mb,
        peer_address=peer_address,
        log_format=log_format,
        log_level=log_level,
        otlp_endpoint=otlp_endpoint,
    )
    logs.to_stderr(settings.log_format, level=settings.log_level)
    if health:
        check_health(settings)
        return
    pool_worker, stop = Worker(settings, target or []), threading.Event()

    def on_signal(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends it at once
        threading.Thread(target=stop.set).start()  # this thread may be holding the event's lock

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    info = pool_worker.info
    devices = f", and runs on {', '.join(info.devices)}" if info.devices else ""
    pool_worker.run(
        stop, lambda: typer.echo(f"Worker {info.id} compiles for {', '.join(info.targets)}{devices}")
    )

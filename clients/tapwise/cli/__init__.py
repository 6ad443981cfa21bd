"""The `tapwise` command. Each subcommand imports what it needs when it runs, so help is quick."""

import os
import signal
import sys

import typer

from tapwise.cli import (
    bench,
    bundles,
    compiling,
    datasets,
    doctor,
    evaluating,
    jobs,
    models,
    predicting,
    running,
    services,
    tokens,
    training,
)
from tapwise.errors import AccessError, JobError, UnavailableError
from tapwise_export.allocator import keep_freed_memory
from tapwise_export.errors import CompileError, VerificationError
from tapwise_lowering.errors import TapwiseError, UnsupportedError

_EPILOG = """Start with `tapwise demo`. Each command's --help has an example.

Exit status: 0 done; 1 bad input, or refused; 2 bad usage; 3 an op or a target is unsupported or too small;
4 the numbers differ from the source's; 5 the server is away or busy; 6 a job failed;
7 the token will not do.
"""
_STATUSES = {
    UnsupportedError: 3,
    CompileError: 3,
    VerificationError: 4,
    UnavailableError: 5,
    JobError: 6,
    AccessError: 7,
}

app = typer.Typer(
    help="Export, compile, serve and train models with exact, fast resize and pad.",
    no_args_is_help=True,
    epilog=_EPILOG,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (bundles.export, bundles.inspect, running.run):
    app.command()(_command)
app.command("compile")(compiling.compile_bundle)
for _other in (
    services.serve,
    services.worker,
    models.push,
    running.infer,
    predicting.predict,
    training.train,
    evaluating.evaluate,
):
    app.command()(_other)
for _aid in (bench.bench, doctor.doctor, bundles.demo):
    app.command()(_aid)
app.add_typer(models.app, name="models")
app.add_typer(jobs.app, name="jobs")
app.add_typer(datasets.app, name="datasets")
app.add_typer(tokens.app, name="tokens")


def main() -> None:
    # JAX reserves most of any GPU that it opens, so a command opens one only when it is told to.
    os.environ["JAX_PLATFORMS"] = "cpu"
    keep_freed_memory()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that scratch files go
    try:
        app(prog_name="tapwise")
    except (TapwiseError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 1))

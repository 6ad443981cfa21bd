"""The `tapwise` command. Each subcommand imports what it needs when it runs, so help is quick."""

import os
import signal
import sys

import typer

from tapwise.cli import bundles, compiling, jobs, models, running, services, tokens, training

app = typer.Typer(
    help="Export, compile, serve and train models with exact, fast resize and pad.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (bundles.export, bundles.inspect, running.run):
    app.command()(_command)
app.command("compile")(compiling.compile_bundle)
for _other in (services.serve, services.worker, models.push, running.infer, training.train, bundles.demo):
    app.command()(_other)
app.add_typer(models.app, name="models")
app.add_typer(jobs.app, name="jobs")
app.add_typer(training.datasets, name="datasets")
app.add_typer(tokens.app, name="tokens")


def main() -> None:
    from tapwise_export.allocator import keep_freed_memory
    from tapwise_lowering.errors import TapwiseError

    # JAX reserves most of any GPU that it opens, so a command opens one only when it is told to.
    os.environ["JAX_PLATFORMS"] = "cpu"
    keep_freed_memory()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that scratch files go
    try:
        app(prog_name="tapwise")
    except (TapwiseError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)

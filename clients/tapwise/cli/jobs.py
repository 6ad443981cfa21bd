"""`tapwise jobs`: the pool's jobs and workers."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tapwise.cli import compile_report, job_progress, options, scores, tables
from tapwise.cli.options import AsJson, Token, Url
from tapwise.cli.stages import counter
from tapwise.http.routes import route

if TYPE_CHECKING:
    from tapwise.http.remote import Remote

app = typer.Typer(help="List, follow, cancel and resume a server's jobs.\n\nExample: tapwise jobs follow ID")
JobId = Annotated[str, typer.Argument(metavar="ID")]
OutputFolder = Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="For the results.")]
Logdir = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="Follow a training job, and write its curves here for TensorBoard."),
]


def wait_for(remote: "Remote", job_id: str, logdir: Path | None = None) -> Any:
    """The job, once it has succeeded. Why it waits, and what goes wrong on the way, go to standard error."""
    from tapwise.http.jobs import Job

    job = Job.named(remote, job_id)
    with job_progress.shown(job_id) as show:
        for event in job.events(logdir):
            show(event)
    job.wait()
    return job.data


@app.callback(invoke_without_command=True)
def jobs(context: typer.Context, url: Url = None, token: Token = None, json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        list_jobs(context)


@app.command("list")
def list_jobs(
    context: typer.Context,
    state: Annotated[
        str | None, typer.Option(help="queued, running, succeeded, failed or cancelled.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1)] = 50,
    url: Url = None,
    token: Token = None,
    json: AsJson = False,
) -> None:
    """The newest jobs. This is the default."""
    found = list(islice(options.connect(context).items(route("jobs"), state=state), limit))
    rows = (
        (j["id"], j["kind"], _subject(j), j["state"], _progress(j), tables.moment(j["created_at"]), _why(j))
        for j in found
    )
    header = ("ID", "KIND", "OF", "STATE", "STEPS", "SUBMITTED", "")
    options.say(context, found, tables.table(header, rows, "No jobs."))


@app.command()
def show(
    context: typer.Context, job: JobId, url: Url = None, token: Token = None, json: AsJson = False
) -> None:
    """One job, with its result."""
    _call(context, "GET", job)


@app.command()
def follow(
    context: typer.Context,
    job: JobId,
    logdir: Logdir = None,
    url: Url = None,
    token: Token = None,
    json: AsJson = False,
) -> None:
    """Wait for a job to end. The exit status is 0 only if it succeeds."""
    show_job(context, wait_for(options.connect(context), job, logdir))


@app.command()
def output(
    context: typer.Context,
    job: JobId,
    folder: OutputFolder,
    url: Url = None,
    token: Token = None,
    json: AsJson = False,
) -> None:
    """Wait for a predict job, and download its results."""
    save_output(context, options.connect(context), job, folder.expanduser())


def save_output(context: typer.Context, remote: "Remote", job_id: str, folder: Path) -> None:
    from tapwise.http import transfers

    job = wait_for(remote, job_id)
    with counter("Saving") as progress:
        entries = transfers.download_output(remote, job_id, folder, progress)
    failed = {entry["input"]: entry["error"] for entry in entries if "error" in entry}
    written = [str(folder / entry["result"]) for entry in entries if "result" in entry]
    report = {"job": job_id, "model": _model(job), "written": written, "failed": failed}
    options.say(context, report, f"Wrote {len(written)} files to {folder}, with {report['model']}.")
    for name, why in sorted(failed.items()):
        typer.echo(f"error: {name}: {why}", err=True)
    if failed:
        raise typer.Exit(1)


@app.command()
def cancel(
    context: typer.Context, job: JobId, url: Url = None, token: Token = None, json: AsJson = False
) -> None:
    """Stop a queued or running job."""
    _call(context, "POST", job, "cancel")


@app.command()
def resume(
    context: typer.Context, job: JobId, url: Url = None, token: Token = None, json: AsJson = False
) -> None:
    """Queue a failed or cancelled job again."""
    _call(context, "POST", job, "resume")


@app.command()
def workers(context: typer.Context, url: Url = None, token: Token = None, json: AsJson = False) -> None:
    """The living workers."""
    found = list(options.connect(context).items(route("workers")))
    rows = ((w["id"], w["pid"], *(" ".join(w[key]) for key in ("devices", "jobs", "targets"))) for w in found)
    header = ("ID", "PID", "DEVICES", "RUNNING", "TARGETS")
    table = tables.table(header, rows, "No live worker. Start one with `tapwise worker`.")
    options.say(context, found, table)


def _call(context: typer.Context, method: str, *path: str) -> None:
    show_job(context, options.connect(context).call(method, route("jobs", *path)))


def show_job(context: typer.Context, job: Mapping[str, Any]) -> None:
    if options.as_json(context):
        tables.print_json(job)
        return
    print(f"Job {job['id']}, {job['kind']} {_subject(job)}: {job['state']}, {_progress(job)}")
    if why := _why(job):
        print(why)
    if job["state"] in ("cancelled", "failed") and (saved := job.get("checkpoint_step")) is not None:
        start = f"from its checkpoint at step {saved}" if saved else "from the start, as it has no checkpoint"
        print(f"`tapwise jobs resume {job['id']}` would go on {start}.")
    if job["result"] and "executables" in job["result"]:
        print()
        compile_report.show(job["result"]["executables"])
    elif job["result"] and job["kind"] == "train":
        print(job_progress.outcome(job["result"]))
    elif job["result"] and job["kind"] == "evaluate":
        print(scores.text([job["result"]]))
    elif job["result"] and "helped" in job["result"]:
        print(f"Did {job['result']['shards']} shards of job {job['result']['helped']}")
    elif job["result"] and job["kind"] == "predict":
        counts = f"{job['result']['written']} results, {job['result']['failed']} failed"
        print(f"{counts}. `tapwise jobs output {job['id']} -o FOLDER` downloads them.")
    elif job["result"]:
        print(f"Published {job['result']['model']}@{job['result']['version']}")


def _model(job: Mapping[str, Any]) -> str:
    request = job["request"]
    return f"{request['model']}@{request['version']}" if "version" in request else str(request["model"])


def _subject(job: Mapping[str, Any]) -> str:
    request = job["request"]
    return f"{_model(job)} {request.get('target') or request.get('device') or ''}".strip()


def _progress(job: Mapping[str, Any]) -> str:
    return f"{job['progress']['step']}/{job['progress']['total']}"


def _why(job: Mapping[str, Any]) -> str:
    return str(job["error"] or job["waiting"] or "")

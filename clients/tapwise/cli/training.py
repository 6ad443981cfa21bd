"""`tapwise train`."""

from pathlib import Path
from typing import Annotated

import typer

from tapwise.cli import jobs, options
from tapwise.cli.datasets import upload_from
from tapwise.cli.options import AsJson, Token, Url


def train(
    context: typer.Context,
    path: Annotated[Path, typer.Argument(metavar="JOB.yaml", help="Its paths count from its own folder.")],
    follow: Annotated[bool, typer.Option("--follow", help="Show progress until the job ends.")] = False,
    logdir: jobs.Logdir = None,
    url: Url = None,
    token: Token = None,
    json: AsJson = False,
) -> None:
    """Upload a job's datasets, and train a server's model on them. The result is its next version.

    Example: tapwise train job.yaml --follow
    """
    from tapwise.cli import job_files
    from tapwise.http.jobs import Job

    remote, fields = options.connect(context), job_files.read(path)
    if logdir:  # before the job exists, in case the folder cannot be made
        logdir.expanduser().mkdir(parents=True, exist_ok=True)
    fields = job_files.with_datasets(fields, path.expanduser().parent, lambda p: upload_from(remote, p)["id"])
    job = Job.submit(remote, fields).data
    if follow or logdir:
        typer.echo(f"Job {job['id']} is queued. It goes on if this command is stopped.", err=True)
        job = jobs.wait_for(remote, job["id"], logdir)
    jobs.show_job(context, job)

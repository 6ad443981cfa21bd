"""The schema. A change here needs a migration. DBOS may share the database, hence the prefix."""

from typing import Any

import sqlalchemy as sa

PREFIX = "tapwise_"
metadata = sa.MetaData()


def _required(name: str, *arguments: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, *arguments, nullable=False, **options)


models = sa.Table(
    "tapwise_models",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    _required("last_version", sa.Integer),  # outlives a deleted version, whose number is never used again
)
versions = sa.Table(
    "tapwise_versions",
    metadata,
    sa.Column("model", sa.Text, sa.ForeignKey(models.c.name), primary_key=True),
    sa.Column("version", sa.Integer, primary_key=True),
    _required("digest", sa.Text),
    _required("graph", sa.Text, index=True),
    _required("files", sa.JSON),
    _required("size_bytes", sa.BigInteger),
    _required("sample_sizes", sa.JSON),
    _required("shapes", sa.JSON),
    sa.Column("parent", sa.Integer),
    sa.Column("job", sa.Text, index=True, unique=True),
    _required("created_at", sa.Double),
    sa.Column("promotion", sa.Integer),  # the bare name means the highest; a candidate has none
)
aliases = sa.Table(
    "tapwise_aliases",
    metadata,
    sa.Column("model", sa.Text, primary_key=True),
    sa.Column("alias", sa.Text, primary_key=True),
    _required("version", sa.Integer),
    sa.Column("previous", sa.Integer),
    sa.ForeignKeyConstraint(["model", "version"], [versions.c.model, versions.c.version]),
)
scores = sa.Table(
    "tapwise_scores",
    metadata,
    sa.Column("model", sa.Text, primary_key=True),
    sa.Column("version", sa.Integer, primary_key=True),
    sa.Column("dataset", sa.Text, primary_key=True),
    sa.Column("split", sa.Text, primary_key=True),
    sa.Column("kind", sa.Text, primary_key=True),
    _required("job", sa.Text),
    sa.Column("samples", sa.Integer),
    _required("metrics", sa.JSON),
    _required("details", sa.JSON),  # apart, since a confusion matrix is too large for a list of versions
    _required("created_at", sa.Double),
    sa.ForeignKeyConstraint(["model", "version"], [versions.c.model, versions.c.version], ondelete="CASCADE"),
)
files = sa.Table("tapwise_files", metadata, sa.Column("name", sa.Text, primary_key=True))
holds = sa.Table(
    "tapwise_holds",
    metadata,
    sa.Column("owner", sa.Text, primary_key=True),
    sa.Column("file", sa.Text, sa.ForeignKey(files.c.name), primary_key=True, index=True),
    sa.Column("expires_at", sa.Double),  # set while the file's owner is still being published
)
executables = sa.Table(
    "tapwise_executables",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    _required("graph", sa.Text),
    _required("report", sa.JSON),
    sa.Column("used_at", sa.Double),  # when it was made, or last loaded
)
jobs = sa.Table(
    "tapwise_jobs",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    _required("id", sa.Text, index=True, unique=True),
    _required("kind", sa.Text),
    _required("request", sa.JSON),
    _required("queue", sa.Text),
    _required("state", sa.Text, index=True),
    _required("delivery", sa.Integer),
    _required("crashes", sa.Integer),
    _required("events", sa.Integer),
    _required("progress", sa.JSON),
    sa.Column("idempotency_key", sa.Text, index=True, unique=True),
    sa.Column("fingerprint", sa.Text),
    sa.Column("worker", sa.Text),
    sa.Column("waiting", sa.Text),
    sa.Column("result", sa.JSON),
    sa.Column("error", sa.Text),
    _required("created_at", sa.Double),
    sa.Column("started_at", sa.Double),
    sa.Column("finished_at", sa.Double),
    sa.Column("error_type", sa.Text),
    sa.Column("traceparent", sa.Text),
)
events = sa.Table(
    "tapwise_events",
    metadata,
    sa.Column("job", sa.Text, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    _required("type", sa.Text),
    _required("data", sa.JSON),
    _required("at", sa.Double),
)
claims = sa.Table(
    "tapwise_claims",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    _required("job", sa.Text),
    _required("delivery", sa.Integer),
)
seats = sa.Table(
    "tapwise_seats",
    metadata,
    sa.Column("job", sa.Text, sa.ForeignKey(jobs.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("delivery", sa.Integer, primary_key=True),
    sa.Column("rank", sa.Integer, primary_key=True),
    _required("worker", sa.Text),
    sa.Column("address", sa.Text),  # where rank 0 listens for the others, once it does
)
"""The workers that run an attempt at a job with several hosts."""
workers = sa.Table(
    "tapwise_workers",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    _required("host", sa.Text),
    _required("pid", sa.Integer),
    _required("targets", sa.JSON),
    _required("devices", sa.JSON),
    _required("queues", sa.JSON),
    _required("started_at", sa.Double),
    _required("expires_at", sa.Double),
    sa.Column("cards", sa.JSON),  # each card's memory and its holders, as of the last heartbeat
)
datasets = sa.Table(
    "tapwise_datasets",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    _required("size_bytes", sa.BigInteger),
    _required("summary", sa.JSON),
    _required("created_at", sa.Double),
    sa.Column("listing", sa.Text),  # the hash of its list of contents, unless that was stored without one
)
folders = sa.Table(
    "tapwise_folders",
    metadata,
    sa.Column("model", sa.Text, primary_key=True),
    _required("digest", sa.Text),
    _required("shapes", sa.JSON),
)
"""What each served folder held at the last start."""
shards = sa.Table(
    "tapwise_shards",
    metadata,
    sa.Column("job", sa.Text, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    _required("size", sa.Integer),
    _required("cases", sa.JSON),
    sa.Column("holder", sa.Text),  # with `delivery`, the attempt that works on it
    sa.Column("delivery", sa.Integer),
    sa.Column("digest", sa.Text),  # of its results, once it is done
    sa.Column("summary", sa.JSON),
)
checkpoints = sa.Table(
    "tapwise_checkpoints",
    metadata,
    sa.Column("job", sa.Text, primary_key=True),
    sa.Column("role", sa.Text, primary_key=True),
    _required("digest", sa.Text),
    _required("notes", sa.JSON),
)
tokens = sa.Table(
    "tapwise_tokens",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    _required("digest", sa.Text),
    _required("scopes", sa.JSON),
    _required("created_at", sa.Double),
)
revisions = sa.Table(
    "tapwise_revisions", metadata, sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False)
)
"""One row, which rises with each change to versions, aliases or tokens."""

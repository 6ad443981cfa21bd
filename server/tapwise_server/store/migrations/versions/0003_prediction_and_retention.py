"""Served folders, the shards of predict jobs, and what retention, tracing and hash checks need."""

import time

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("tapwise_jobs", sa.Column("traceparent", sa.Text(), nullable=True))
    op.add_column("tapwise_datasets", sa.Column("listing", sa.Text(), nullable=True))
    op.add_column("tapwise_executables", sa.Column("used_at", sa.Double(), nullable=True))
    op.execute(sa.table("tapwise_executables", sa.column("used_at")).update().values(used_at=time.time()))
    op.create_table(
        "tapwise_shards",
        sa.Column("job", sa.Text(), primary_key=True),
        sa.Column("number", sa.Integer(), primary_key=True),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("cases", sa.JSON(), nullable=False),
        sa.Column("holder", sa.Text(), nullable=True),
        sa.Column("delivery", sa.Integer(), nullable=True),
        sa.Column("digest", sa.Text(), nullable=True),
        sa.Column("summary", sa.JSON(), nullable=True),
    )
    folders = op.create_table(
        "tapwise_folders",
        sa.Column("model", sa.Text(), primary_key=True),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("latest", sa.Integer(), nullable=False),
        sa.Column("shapes", sa.JSON(), nullable=False),
    )
    op.bulk_insert(folders, _served_before())


def _served_before() -> list[dict[str, object]]:
    """Each start left a compile job whose key begins with `serve`. Without this, the next would seem new."""
    connection = op.get_bind()
    rows = connection.execute(sa.text("SELECT model, version, digest FROM tapwise_versions"))
    digests = {(row.model, row.version): row.digest for row in rows}
    query = sa.text("SELECT request FROM tapwise_jobs WHERE idempotency_key LIKE 'serve %' ORDER BY number")
    served = {request["model"]: request for request in connection.scalars(query.columns(request=sa.JSON))}
    return [
        {"model": name, "digest": digest, "version": number, "latest": number, "shapes": request["shapes"]}
        for name, request in served.items()
        if (digest := digests.get((name, number := request["version"])))
    ]

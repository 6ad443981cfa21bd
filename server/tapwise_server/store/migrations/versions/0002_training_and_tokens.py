"""Datasets, checkpoints, tokens, and the type of a job's error."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("tapwise_jobs", sa.Column("error_type", sa.Text(), nullable=True))
    op.create_table(
        "tapwise_datasets",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        sa.Column("summary", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
    )
    op.create_table(
        "tapwise_checkpoints",
        sa.Column("job", sa.Text(), primary_key=True),
        sa.Column("role", sa.Text(), primary_key=True),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("notes", sa.JSON(), nullable=False),
    )
    op.create_table(
        "tapwise_tokens",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("scopes", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
    )
    number = sa.Column("number", sa.BigInteger(), primary_key=True, autoincrement=False)
    op.bulk_insert(op.create_table("tapwise_revisions", number), [{"number": 0}])

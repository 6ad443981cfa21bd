"""Scores, promotions, an alias's previous version, workers' cards, and the hosts of a job."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("tapwise_versions", sa.Column("promotion", sa.Integer(), nullable=True))
    # Each name keeps its meaning: the newest version, unless a served folder had taken the name back.
    op.execute("""
        UPDATE tapwise_versions SET promotion = COALESCE(
            (SELECT 2 * f.latest + 1 FROM tapwise_folders f
             WHERE f.model = tapwise_versions.model AND f.version = tapwise_versions.version),
            2 * version
        )
    """)
    with op.batch_alter_table("tapwise_folders") as folders:
        folders.drop_column("version")
        folders.drop_column("latest")
    op.add_column("tapwise_aliases", sa.Column("previous", sa.Integer(), nullable=True))
    op.add_column("tapwise_workers", sa.Column("cards", sa.JSON(), nullable=True))
    op.create_table(
        "tapwise_seats",
        sa.Column("job", sa.Text(), sa.ForeignKey("tapwise_jobs.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("delivery", sa.Integer(), primary_key=True),
        sa.Column("rank", sa.Integer(), primary_key=True),
        sa.Column("worker", sa.Text(), nullable=False),
        sa.Column("address", sa.Text(), nullable=True),
    )
    op.create_table(
        "tapwise_scores",
        sa.Column("model", sa.Text(), primary_key=True),
        sa.Column("version", sa.Integer(), primary_key=True),
        sa.Column("dataset", sa.Text(), primary_key=True),
        sa.Column("split", sa.Text(), primary_key=True),
        sa.Column("kind", sa.Text(), primary_key=True),
        sa.Column("job", sa.Text(), nullable=False),
        sa.Column("samples", sa.Integer(), nullable=True),
        sa.Column("metrics", sa.JSON(), nullable=False),
        sa.Column("details", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(
            ["model", "version"], ["tapwise_versions.model", "tapwise_versions.version"], ondelete="CASCADE"
        ),
    )

"""Workloads and daily usage. No statement reads or rewrites the rows of `requests`."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

Id = sa.String(30).with_variant(sa.String(30, collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("requests", sa.Column("workload", sa.Text))
    op.add_column("requests", sa.Column("end_user", sa.Text))
    op.add_column("events", sa.Column("workload", sa.Text, nullable=False, server_default=""))
    op.add_column(
        "routes", sa.Column("discovery_until", sa.Double, nullable=False, server_default="0")
    )
    op.add_column("audits", sa.Column("workload", sa.Text, nullable=False, server_default=""))
    op.add_column("audits", sa.Column("client", sa.Text))
    op.add_column("audits", sa.Column("end_user", sa.Text))
    op.drop_index("audits_by_campaign", "audits")
    op.create_index("audits_by_campaign", "audits", ["route", "workload", "label_campaign", "seq"])
    op.create_index("audits_by_workload", "audits", ["route", "workload", "verdict", "seq"])
    has_end_user = sa.text("end_user IS NOT NULL")
    op.create_index(
        "audits_by_end_user",
        "audits",
        ["end_user"],
        sqlite_where=has_end_user,
        postgresql_where=has_end_user,
    )
    op.create_table(
        "workloads",
        sa.Column("route", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("campaign", sa.Integer, nullable=False),
        sa.Column("counted", sa.Text, nullable=False),
        sa.Column("info", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("plan", sa.Text, nullable=False),
        sa.Column("template", sa.Text, nullable=False),
    )
    baseline_columns = [
        f"baseline_{source}_{term}"
        for source in ("cheap", "measured")
        for term in ("count", "output", "observed", "predicted", "warmest")
    ]
    total_columns = ["requests", "cheap", "top_tier_usd", "baseline_recorded", *baseline_columns]
    op.create_table(
        "workload_totals",
        sa.Column("route", sa.Text, primary_key=True),
        sa.Column("workload", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Double, nullable=False) for name in total_columns),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "fingerprints",
        sa.Column("request_id", Id, primary_key=True),
        sa.Column("route", sa.Text, nullable=False),
        sa.Column("workload", sa.Text, nullable=False),
        sa.Column("is_new", sa.Boolean, nullable=False),
        sa.Column("fingerprint", sa.Text, nullable=False),
    )
    op.create_index(
        "fingerprints_by_workload", "fingerprints", ["route", "workload", "request_id", "is_new"]
    )
    op.create_table(
        "excerpts",
        sa.Column("route", sa.Text, primary_key=True),
        sa.Column("workload", sa.Text, primary_key=True),
        sa.Column("request_id", Id, nullable=False),
        sa.Column("excerpt", sa.Text, nullable=False),
    )
    op.create_table(
        "daily_usage",
        sa.Column("day", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("route", sa.Text, primary_key=True),
        sa.Column("workload", sa.Text, primary_key=True),
        sa.Column("client", sa.Text, primary_key=True),
        sa.Column("requests", sa.BigInteger, nullable=False),
        sa.Column("cheap_requests", sa.BigInteger, nullable=False),
        sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
        sa.Column("completion_tokens", sa.BigInteger, nullable=False),
        sa.Column("serving_usd", sa.Double, nullable=False),
        sa.Column("audit_usd", sa.Double, nullable=False),
        sa.Column("baseline_usd", sa.Double, nullable=False),
        sa.Column("cheap_baseline_usd", sa.Double, nullable=False),
        sqlite_with_rowid=False,
    )

"""The ledger, the audit queue and each route's state."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Id = sa.String(30).with_variant(sa.String(30, collation="C"), "postgresql")
Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "requests",
        sa.Column("id", Id, primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("route", sa.Text, nullable=False),
        sa.Column("api", sa.Text, nullable=False),
        sa.Column("client", sa.Text, nullable=False),
        sa.Column("request_group", sa.Text, nullable=False),
        sa.Column("ending", sa.Text, nullable=False),
        sa.Column("tier", sa.Text),
        sa.Column("reason", sa.Text),
        sa.Column("cheap", sa.Boolean, nullable=False),
        sa.Column("score", sa.Double),
        sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
        sa.Column("completion_tokens", sa.BigInteger, nullable=False),
        sa.Column("estimated", sa.Boolean, nullable=False),
        sa.Column("cost_usd", sa.Double, nullable=False),
        sa.Column("top_tier_usd", sa.Double, nullable=False),
        sa.Column("latency_s", sa.Double, nullable=False),
        sa.Column("audit_probability", sa.Double, nullable=False),
        sa.Column("story", sa.Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "audits",
        sa.Column("seq", Serial, primary_key=True),
        sa.Column("request_id", Id, nullable=False, unique=True),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("route", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("available_at", sa.Double, nullable=False),
        sa.Column("tries", sa.Integer, nullable=False),
        sa.Column("tried_by", sa.Text),
        sa.Column("reserve_usd", sa.Double, nullable=False),
        sa.Column("cost_usd", sa.Double, nullable=False),
        sa.Column("finding", sa.Text, nullable=False),
        sa.Column("epoch", sa.Integer, nullable=False),
        sa.Column("probability", sa.Double, nullable=False),
        sa.Column("tier", sa.Text),
        sa.Column("score", sa.Double),
        sa.Column("verdict", sa.Text),
        sa.Column("label_campaign", sa.Integer),
        sa.Index("audits_by_state", "state", "route", "seq"),
        sa.Index("audits_by_verdict", "route", "verdict", "seq"),
        sa.Index("audits_by_campaign", "route", "label_campaign", "seq"),
    )
    op.create_table(
        "texts",
        sa.Column("request_id", Id, primary_key=True),
        sa.Column("exchange", sa.Text, nullable=False),
        sa.Column("review", sa.Text),
    )
    op.create_table(
        "feedback",
        sa.Column("request_id", Id, primary_key=True),
        sa.Column("correct", sa.Boolean, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "sheets",
        sa.Column("id", Serial, primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("route", sa.Text, nullable=False),
        sa.Column("epoch", sa.Integer, nullable=False),
        sa.Column("since", sa.Double, nullable=False),
        sa.Column("disagreement", sa.Text, nullable=False),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("labelled", sa.Integer, nullable=False),
        sa.Column("error", sa.Text),
    )
    op.create_table(
        "sheet_rows",
        sa.Column("id", Id, primary_key=True),
        sa.Column("sheet", sa.BigInteger, nullable=False),
        sa.Column("request_id", Id, nullable=False),
        sa.Column("tier", sa.Text, nullable=False),
        sa.Column("disagreed", sa.Boolean, nullable=False),
        sa.Column("weight", sa.Double, nullable=False),
        sa.Column("correct", sa.Boolean),
        sa.Index("sheet_rows_by_sheet", "sheet", "id"),
    )
    op.create_table(
        "tallies",
        sa.Column("span", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("route", sa.Text, primary_key=True),
        sa.Column("measure", sa.Text, primary_key=True),
        sa.Column("start", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("label", sa.Text, primary_key=True),
        sa.Column("value", sa.Double, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "routes",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("state", sa.Text),
        sa.Column("plan", sa.Text),
        sa.Column("campaign", sa.Integer, nullable=False),
        sa.Column("counted", sa.Text),
        sa.Column("training_until", sa.Double, nullable=False),
    )
    op.create_table(
        "events",
        sa.Column("id", Serial, primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("route", sa.Text, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("message", sa.Text, nullable=False),
        sa.Column("evidence", sa.Text, nullable=False),
        sa.Index("events_by_route", "route", "id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "deliveries",
        sa.Column("webhook", sa.Text, primary_key=True),
        sa.Column("route", sa.Text, primary_key=True),
        sa.Column("after_id", sa.BigInteger, nullable=False),
        sa.Column("tries", sa.Integer, nullable=False),
        sa.Column("available_at", sa.Double, nullable=False),
        sa.Column("dropped", sa.Integer, nullable=False),
    )
    op.create_table(
        "versions",
        sa.Column("route", sa.Text, primary_key=True),
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("certificate", sa.Text, nullable=False),
    )
    op.create_table(
        "facts",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("value", sa.Text, nullable=False),
    )
    op.create_table(
        "keys",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False, unique=True),
        sa.Column("hint", sa.Text, nullable=False),
        sa.Column("terms", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("revoked_at", sa.Double),
        sa.Column("revision", sa.Integer, nullable=False),
    )
    op.create_table(
        "claims",
        sa.Column("meter", sa.Text, primary_key=True),
        sa.Column("holder", sa.Text, primary_key=True),
        sa.Column("claimed", sa.BigInteger, nullable=False),
        sa.Column("used", sa.BigInteger, nullable=False),
        sa.Column("ends_at", sa.Double, nullable=False),
        sqlite_with_rowid=False,
    )

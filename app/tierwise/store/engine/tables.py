"""The schema. Times are seconds since 1970, and structured values are JSON text."""

from enum import StrEnum

import sqlalchemy as sa


class AuditState(StrEnum):
    """The values of `audits.state`, in order."""

    PENDING = "pending"
    DONE = "done"
    APPLIED = "applied"  # included in the route's state


metadata = sa.MetaData()

# Byte order is time order, whatever the database's locale.
Id = sa.String(30).with_variant(sa.String(30, collation="C"), "postgresql")
Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

requests = sa.Table(
    "requests",
    metadata,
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
    sa.Column("workload", sa.Text),
    sa.Column("end_user", sa.Text),  # keyed hashes, separated by spaces
    sqlite_with_rowid=False,
)

# Sampled requests: the audit queue, and the results of completed audits.
audits = sa.Table(
    "audits",
    metadata,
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
    # These repeat parts of `finding`, for queries.
    sa.Column("epoch", sa.Integer, nullable=False),
    sa.Column("probability", sa.Double, nullable=False),
    sa.Column("tier", sa.Text),
    sa.Column("score", sa.Double),
    sa.Column("verdict", sa.Text),
    sa.Column("label_campaign", sa.Integer),
    # The workload whose plan sampled the request. It is empty for the plan of a whole route.
    sa.Column("workload", sa.Text, nullable=False, server_default=""),
    # These repeat the request's columns, so that erasing text needs no scan of `requests`.
    sa.Column("client", sa.Text),
    sa.Column("end_user", sa.Text),
    sa.Index("audits_by_state", "state", "route", "seq"),
    sa.Index("audits_by_verdict", "route", "verdict", "seq"),
    sa.Index("audits_by_workload", "route", "workload", "verdict", "seq"),
    sa.Index("audits_by_campaign", "route", "workload", "label_campaign", "seq"),
    sa.Index(
        "audits_by_end_user",
        "end_user",
        sqlite_where=sa.text("end_user IS NOT NULL"),
        postgresql_where=sa.text("end_user IS NOT NULL"),
    ),
)

# Prompts and responses. `fingerprints` and `excerpts` expire with them.
texts = sa.Table(
    "texts",
    metadata,
    sa.Column("request_id", Id, primary_key=True),
    sa.Column("exchange", sa.Text, nullable=False),
    sa.Column("review", sa.Text),
)

# Client feedback on served responses.
feedback = sa.Table(
    "feedback",
    metadata,
    sa.Column("request_id", Id, primary_key=True),
    sa.Column("correct", sa.Boolean, nullable=False),
    sqlite_with_rowid=False,
)

# Random samples of audits, for people to label blind.
sheets = sa.Table(
    "sheets",
    metadata,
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

sheet_rows = sa.Table(
    "sheet_rows",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("sheet", sa.BigInteger, nullable=False),
    sa.Column("request_id", Id, nullable=False),
    sa.Column("tier", sa.Text, nullable=False),
    sa.Column("disagreed", sa.Boolean, nullable=False),
    sa.Column("weight", sa.Double, nullable=False),
    sa.Column("correct", sa.Boolean),
    sa.Index("sheet_rows_by_sheet", "sheet", "id"),
)

tallies = sa.Table(
    "tallies",
    metadata,
    sa.Column("span", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("route", sa.Text, primary_key=True),
    sa.Column("measure", sa.Text, primary_key=True),
    sa.Column("start", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("label", sa.Text, primary_key=True),
    sa.Column("value", sa.Double, nullable=False),
    sqlite_with_rowid=False,
)

routes = sa.Table(
    "routes",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("state", sa.Text),
    sa.Column("plan", sa.Text),
    sa.Column("campaign", sa.Integer, nullable=False),
    sa.Column("counted", sa.Text),  # the `TrafficCounters` that `state` includes
    sa.Column("training_until", sa.Double, nullable=False),
    sa.Column("discovery_until", sa.Double, nullable=False, server_default="0"),
)

# Written only under the lock of the route's row.
workloads = sa.Table(
    "workloads",
    metadata,
    sa.Column("route", sa.Text, primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("revision", sa.BigInteger, nullable=False),  # random, and new at each write
    sa.Column("campaign", sa.Integer, nullable=False),
    sa.Column("counted", sa.Text, nullable=False),
    sa.Column("info", sa.Text, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("plan", sa.Text, nullable=False),
    sa.Column("template", sa.Text, nullable=False),
)

# The totals that most requests add to, in one row. A workload's other totals are in `tallies`.
workload_totals = sa.Table(
    "workload_totals",
    metadata,
    sa.Column("route", sa.Text, primary_key=True),
    sa.Column("workload", sa.Text, primary_key=True),
    *(
        sa.Column(name, sa.Double, nullable=False)
        for name in (
            *("requests", "cheap", "top_tier_usd", "baseline_recorded"),
            *(
                f"baseline_{source}_{term}"
                for source in ("cheap", "measured")
                for term in ("count", "output", "observed", "predicted", "warmest")
            ),
        )
    ),
    sqlite_with_rowid=False,
)

# The input of discovery: recent requests of each catch-all workload.
fingerprints = sa.Table(
    "fingerprints",
    metadata,
    sa.Column("request_id", Id, primary_key=True),
    sa.Column("route", sa.Text, nullable=False),
    sa.Column("workload", sa.Text, nullable=False),
    sa.Column("is_new", sa.Boolean, nullable=False),  # discovery has not read it
    sa.Column("fingerprint", sa.Text, nullable=False),
    sa.Index("fingerprints_by_workload", "route", "workload", "request_id", "is_new"),
)

# The start of each workload's instructions, from one recent request.
excerpts = sa.Table(
    "excerpts",
    metadata,
    sa.Column("route", sa.Text, primary_key=True),
    sa.Column("workload", sa.Text, primary_key=True),
    sa.Column("request_id", Id, nullable=False),
    sa.Column("excerpt", sa.Text, nullable=False),
)

# Sums for reports over a period. `workload` and `client` are empty where there is none.
daily_usage = sa.Table(
    "daily_usage",
    metadata,
    sa.Column("day", sa.BigInteger, primary_key=True, autoincrement=False),  # midnight UTC
    sa.Column("route", sa.Text, primary_key=True),
    sa.Column("workload", sa.Text, primary_key=True),
    sa.Column("client", sa.Text, primary_key=True),
    sa.Column("requests", sa.BigInteger, nullable=False),
    sa.Column("cheap_requests", sa.BigInteger, nullable=False),
    sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
    sa.Column("completion_tokens", sa.BigInteger, nullable=False),
    sa.Column("serving_usd", sa.Double, nullable=False),
    sa.Column("audit_usd", sa.Double, nullable=False),
    sa.Column("baseline_usd", sa.Double, nullable=False),  # the sum of `requests.top_tier_usd`
    # The part of `baseline_usd` that was predicted from drafts, which audits revise.
    sa.Column("cheap_baseline_usd", sa.Double, nullable=False),
    sqlite_with_rowid=False,
)

events = sa.Table(
    "events",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("route", sa.Text, nullable=False),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("message", sa.Text, nullable=False),
    sa.Column("evidence", sa.Text, nullable=False),
    sa.Column("workload", sa.Text, nullable=False, server_default=""),
    sa.Index("events_by_route", "route", "id"),
    # SQLite would reuse the ids of expired events, which webhooks have already passed.
    sqlite_autoincrement=True,
)

# The cursor of each webhook in each route's events.
deliveries = sa.Table(
    "deliveries",
    metadata,
    sa.Column("webhook", sa.Text, primary_key=True),
    sa.Column("route", sa.Text, primary_key=True),
    sa.Column("after_id", sa.BigInteger, nullable=False),
    sa.Column("tries", sa.Integer, nullable=False),
    sa.Column("available_at", sa.Double, nullable=False),
    sa.Column("dropped", sa.Integer, nullable=False),
)

versions = sa.Table(
    "versions",
    metadata,
    sa.Column("route", sa.Text, primary_key=True),
    sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("certificate", sa.Text, nullable=False),
)

# Client keys. A revoked key keeps its row, since the ledger refers to its name.
keys = sa.Table(
    "keys",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("digest", sa.Text, nullable=False, unique=True),
    sa.Column("hint", sa.Text, nullable=False),
    sa.Column("terms", sa.Text, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("revoked_at", sa.Double),
    sa.Column("revision", sa.Integer, nullable=False),
)

# How much of a key's budget or rate limit each process has taken, in one period.
claims = sa.Table(
    "claims",
    metadata,
    sa.Column("meter", sa.Text, primary_key=True),
    sa.Column("holder", sa.Text, primary_key=True),
    sa.Column("claimed", sa.BigInteger, nullable=False),
    sa.Column("used", sa.BigInteger, nullable=False),
    sa.Column("ends_at", sa.Double, nullable=False),
    sqlite_with_rowid=False,
)

# Installation-wide key-value pairs.
facts = sa.Table(
    "facts",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("value", sa.Text, nullable=False),
)

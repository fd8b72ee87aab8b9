"""Workloads, policy snapshots, the log of decisions and rewards, and answered keys."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Integer, LargeBinary, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "workloads",
        Column("id", Text, primary_key=True),
        Column("name", Text, nullable=False, index=True),
        *(Column(name, Integer, nullable=False) for name in ("nodes", "ranks")),
        *(Column(name, JSON, nullable=False) for name in ("fingerprint", "settings", "controls")),
        *(Column(name, BigInteger, nullable=False) for name in ("version", "since", "decisions", "rewards")),
        Column("deleted", Boolean, nullable=False),
    )
    op.create_table(
        "snapshots",
        Column("workload_id", Text, primary_key=True),
        Column("version", BigInteger, nullable=False),
        Column("state", Text, nullable=False),
    )
    op.create_table(
        "decisions",
        Column("workload_id", Text, primary_key=True),
        Column("stamp", BigInteger, primary_key=True),
        Column("position", Integer, nullable=False),
        *(Column(name, BigInteger, nullable=False) for name in ("size_bytes", "mask")),
        *(Column(name, Text, nullable=False) for name in ("collective", "action")),
        Column("probability", Double, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "rewards",
        Column("workload_id", Text, primary_key=True),
        Column("stamp", BigInteger, primary_key=True),
        Column("decision", BigInteger, nullable=False),
        Column("time_us", Double),
        Column("outcome", Text),
        sqlite_with_rowid=False,
    )
    op.create_index("one_reward_per_decision", "rewards", ["workload_id", "decision"], unique=True)
    op.create_table(
        "answers",
        Column("workload_id", Text, primary_key=True),
        Column("key", Text, primary_key=True),
        Column("digest", LargeBinary, nullable=False),
        Column("first", BigInteger, nullable=False),
        Column("size", Integer, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "imported",
        Column("workload_id", Text, primary_key=True),
        Column("collective", Text, primary_key=True),
        Column("size_bytes", BigInteger, primary_key=True),
        Column("action", Text, primary_key=True),
        Column("time_us", Double, primary_key=True),
        Column("repeats", Integer, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("answers_by_age", "answers", ["workload_id", "first"])
    op.create_table(
        "events",
        Column("workload_id", Text, primary_key=True),
        Column("stamp", BigInteger, primary_key=True),
        Column("what", Text, nullable=False),
        Column("detail", JSON, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "fleet",
        Column("number", BigInteger, primary_key=True, autoincrement=False),
        Column("controls", JSON, nullable=False),
    )

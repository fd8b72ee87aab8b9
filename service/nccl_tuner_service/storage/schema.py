"""The tables as they are today. `migrations` builds them, and a test checks that the two agree."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, MetaData, Table, Text

metadata = MetaData()

workloads = Table(
    "workloads",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False, index=True),
    Column("nodes", Integer, nullable=False),
    Column("ranks", Integer, nullable=False),
    Column("fingerprint", JSON, nullable=False),
    Column("settings", JSON, nullable=False),
    Column("controls", JSON, nullable=False),
    Column("version", BigInteger, nullable=False),
    Column("since", BigInteger, nullable=False),
    Column("decisions", BigInteger, nullable=False),
    Column("rewards", BigInteger, nullable=False),
    Column("deleted", Boolean, nullable=False),
)

snapshots = Table(
    "snapshots",
    metadata,
    Column("workload_id", Text, primary_key=True),
    Column("version", BigInteger, nullable=False),
    Column("state", Text, nullable=False),
)

# The log is clustered by workload and stamp, so a workload's tail is one range scan.
decisions = Table(
    "decisions",
    metadata,
    Column("workload_id", Text, primary_key=True),
    Column("stamp", BigInteger, primary_key=True),
    Column("position", Integer, nullable=False),
    Column("collective", Text, nullable=False),
    Column("size_bytes", BigInteger, nullable=False),
    Column("mask", BigInteger, nullable=False),
    Column("action", Text, nullable=False),
    Column("probability", Double, nullable=False),
    sqlite_with_rowid=False,
)

rewards = Table(
    "rewards",
    metadata,
    Column("workload_id", Text, primary_key=True),
    Column("stamp", BigInteger, primary_key=True),
    Column("decision", BigInteger, nullable=False),
    Column("time_us", Double),
    Column("outcome", Text),
    Index("one_reward_per_decision", "workload_id", "decision", unique=True),
    sqlite_with_rowid=False,
)

answers = Table(
    "answers",
    metadata,
    Column("workload_id", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("digest", LargeBinary, nullable=False),
    Column("first", BigInteger, nullable=False),
    Column("size", Integer, nullable=False),
    Index("answers_by_age", "workload_id", "first"),
    sqlite_with_rowid=False,
)

imported = Table(
    "imported",
    metadata,
    Column("workload_id", Text, primary_key=True),
    Column("collective", Text, primary_key=True),
    Column("size_bytes", BigInteger, primary_key=True),
    Column("action", Text, primary_key=True),
    Column("time_us", Double, primary_key=True),
    Column("repeats", Integer, nullable=False),
    sqlite_with_rowid=False,
)

events = Table(
    "events",
    metadata,
    Column("workload_id", Text, primary_key=True),
    Column("stamp", BigInteger, primary_key=True),
    Column("what", Text, nullable=False),
    Column("detail", JSON, nullable=False),
    sqlite_with_rowid=False,
)

# Each change adds a row, and the last is in force.
fleet = Table(
    "fleet",
    metadata,
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("controls", JSON, nullable=False),
)

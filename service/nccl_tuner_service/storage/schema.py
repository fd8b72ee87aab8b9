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

# What each bit of a mask, and each byte of `answers.runs`, stands for.
actions = Table(
    "actions",
    metadata,
    Column("name", Text, primary_key=True),
    Column("bit", Integer, nullable=False),
)

# The observations are `rewards` and `imported`. A summary holds what they have shown, and outlives their pruning.
summaries = Table(
    "summaries",
    metadata,
    Column("workload_id", Text, primary_key=True),
    Column("version", BigInteger, nullable=False),
    Column("content", Text, nullable=False),
)

# Only a cache: any row may be lost.
snapshots = Table(
    "snapshots",
    metadata,
    Column("workload_id", Text, primary_key=True),
    Column("version", BigInteger, nullable=False),
    Column("policy_version", Text, nullable=False),
    Column("state", Text, nullable=False),
)

# The calls for plans since each workload's summary.
plans = Table(
    "plans",
    metadata,
    Column("workload_id", Text, primary_key=True),
    Column("stamp", BigInteger, primary_key=True),
    Column("requests", Text, nullable=False),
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
    Column("calls", BigInteger),  # Null is 1.
    Column("request", Integer),  # Null unless it is a probe.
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
    Column("position", Integer),  # Null is 0.
    Column("default_us", Double),
    Index("one_reward_per_decision", "workload_id", "decision", unique=True),
    sqlite_with_rowid=False,
)

# A settled job adds little but these, so the index holds a short hash and not the key again.
answers = Table(
    "answers",
    metadata,
    Column("workload_id", Text, primary_key=True),
    Column("first", BigInteger, primary_key=True),
    Column("key", Text, nullable=False),
    Column("key_hash", Integer, nullable=False),
    Column("digest", LargeBinary, nullable=False),
    Column("size", Integer, nullable=False),
    Column("runs", LargeBinary),
    Index("answers_by_key", "workload_id", "key_hash"),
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
    Column("default_us", Double, primary_key=True),  # 0 if it is in no comparison.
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

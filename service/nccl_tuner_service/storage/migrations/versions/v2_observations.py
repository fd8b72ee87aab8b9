"""Summaries take the place of snapshots as what is kept for good. The log gains plans, probes and calls.

It reads and writes plain JSON, and imports nothing of ours, so that it still works whatever becomes of the policies.
"""

import json
import math
import zlib
from itertools import product
from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, LargeBinary, Table, Text, insert, text

revision = "2"
down_revision = "1"

Json = dict[str, Any]

_ALGORITHMS = ("ring", "tree", "collnet_direct", "collnet_chain", "nvls", "nvls_tree", "pat")
_ACTIONS_BY_BIT = ("default", *("/".join(pair) for pair in product(_ALGORITHMS, ("ll", "ll128", "simple"))))
_ROWS_AT_ONCE = 1000
_STALL_MEMORY = 48.0
_CHANCE_STALLS = 4.0
_STALL_EXCESS = 4.0  # Schema 1 kept only the share of stalls, and took each to add this many times the usual time.


def upgrade() -> None:
    actions = op.create_table("actions", Column("name", Text, primary_key=True), Column("bit", Integer, nullable=False))
    op.bulk_insert(actions, [{"name": name, "bit": bit} for bit, name in enumerate(_ACTIONS_BY_BIT)])
    op.add_column("decisions", Column("calls", BigInteger))
    op.add_column("decisions", Column("request", Integer))
    op.add_column("rewards", Column("position", Integer))
    op.add_column("rewards", Column("default_us", Double))
    op.create_table(
        "plans",
        Column("workload_id", Text, primary_key=True),
        Column("stamp", BigInteger, primary_key=True),
        Column("requests", Text, nullable=False),
    )
    _recluster_answers()
    _pair_imports()
    _summarise_snapshots()


def _recluster_answers() -> None:
    answers = op.create_table(
        "answers_2",
        Column("workload_id", Text, primary_key=True),
        Column("first", BigInteger, primary_key=True),
        Column("key", Text, nullable=False),
        Column("key_hash", Integer, nullable=False),
        Column("digest", LargeBinary, nullable=False),
        Column("size", Integer, nullable=False),
        Column("runs", LargeBinary),
        sqlite_with_rowid=False,
    )
    old = op.get_bind().execute(text("SELECT * FROM answers").execution_options(yield_per=_ROWS_AT_ONCE))
    for rows in old.mappings().partitions():
        op.get_bind().execute(
            insert(answers), [{**row, "key_hash": zlib.crc32(row["key"].encode()) >> 1} for row in rows]
        )
    op.drop_table("answers")
    op.rename_table("answers_2", "answers")
    op.create_index("answers_by_key", "answers", ["workload_id", "key_hash"])


def _pair_imports() -> None:
    """Schema 1 did not say which times were taken together, so none has a time of `default` beside it."""
    op.create_table(
        "imported_2",
        Column("workload_id", Text, primary_key=True),
        Column("collective", Text, primary_key=True),
        Column("size_bytes", BigInteger, primary_key=True),
        Column("action", Text, primary_key=True),
        Column("time_us", Double, primary_key=True),
        Column("default_us", Double, primary_key=True),
        Column("repeats", Integer, nullable=False),
        sqlite_with_rowid=False,
    )
    op.execute(
        "INSERT INTO imported_2 SELECT workload_id, collective, size_bytes, action, time_us, 0, repeats FROM imported"
    )
    op.drop_table("imported")
    op.rename_table("imported_2", "imported")


def _summarise_snapshots() -> None:
    summaries: Table = op.create_table(
        "summaries",
        Column("workload_id", Text, primary_key=True),
        Column("version", BigInteger, nullable=False),
        Column("content", Text, nullable=False),
    )
    for row in op.get_bind().execute(text("SELECT * FROM snapshots").execution_options(yield_per=_ROWS_AT_ONCE)):
        try:
            collectives = {name: _series(series) for name, series in json.loads(row.state)["evidence"].items()}
        except (ValueError, LookupError, TypeError, AttributeError):
            continue  # It was damaged. Without a summary, the workload is rebuilt from its imports and its log.
        content = json.dumps({"format": 1, "collectives": collectives})
        op.get_bind().execute(
            insert(summaries), {"workload_id": row.workload_id, "version": row.version, "content": content}
        )
    op.drop_table("snapshots")
    op.create_table(
        "snapshots",
        Column("workload_id", Text, primary_key=True),
        Column("version", BigInteger, nullable=False),
        Column("policy_version", Text, nullable=False),
        Column("state", Text, nullable=False),
    )


def _series(old: Json) -> Json:
    kept = ("samples", "noise", "residuals", "changes", "changed", "shift", "returned")
    earlier_us = sum(_earlier_regimes_us(bucket) for bucket in old["buckets"].values())
    sites = [_site(int(index), bucket) for index, bucket in old["buckets"].items()]
    return {name: old[name] for name in kept} | {
        "rounds": old["now"],
        "level": 0.0,
        "level_moves": 0,
        "untuned_us": earlier_us,
        "spent_us": earlier_us,
        "best_us": earlier_us,
        "probing_us": 0.0,
        "stalls": _worst_stalls(sites),
        "sites": sites,
    }


def _worst_stalls(sites: list[Json]) -> Json:
    """Each action's sums over all sites were not kept, so those of its worst site stand in."""
    each = [(action, tally["stalls"]) for site in sites for action, tally in site["actions"].items()]
    return dict(sorted(each, key=lambda pair: pair[1][1]))


def _earlier_regimes_us(bucket: Json) -> float:
    """Nothing was proven of the runs before the last change, so they count as neither a gain nor a loss."""
    cells = bucket["cells"] | bucket["former"]
    return sum(math.exp(cell["y"]) * bucket["tallies"][action]["billed"] for action, cell in cells.items())


def _site(index: int, bucket: Json) -> Json:
    """A bucket held an octave, with each size as the log of its ratio to 2^index. Its usual size becomes a site."""
    size_bytes = round(2**index * math.exp(bucket["x"]))
    offset = math.log(size_bytes / 2**index)
    masks = [(demand["mask"], demand["asked"]) for demand in bucket["demands"]]
    offers = [(mask, asked) for mask, asked in masks if len(mask) > 1]
    calls = {action: tally["rewards"] - tally["billed"] for action, tally in bucket["tallies"].items()}
    return {
        "size_bytes": size_bytes,
        "offset": 0.0,
        "slope": bucket["slope"],
        "born": bucket["born"],
        "requests": bucket["requests"],
        "calls": bucket["requests"],
        "turns": sum(tally["rewards"] for tally in bucket["tallies"].values()),
        "masks": masks,
        "offered": offers[-1] if offers else None,
        "actions": {action: _tally(tally) for action, tally in bucket["tallies"].items()},
        "present": _regime(bucket["cells"], offset, calls),
        "slower_nearby": [],
        "former": _regime(bucket["former"], offset, calls={}),
    }


def _tally(old: Json) -> Json:
    runs = min(old["rewards"], _STALL_MEMORY)
    stalls = old["stalls"] * runs
    return {
        "decisions": old["decisions"],
        "rewards": old["rewards"],
        "stalls": (runs, stalls, stalls * _STALL_EXCESS, old["stalled"], stalls > _CHANCE_STALLS),
    }


def _regime(cells: Json, offset: float, calls: Json) -> Json:
    means = {
        action: {
            "offset": round(cell["x"] - offset, 9),
            "log_time": cell["y"],
            "weight": cell["weight"],
            "runs": cell["runs"],
            "seen": cell["seen"],
            "imported": cell["hearsay"],
        }
        for action, cell in cells.items()
    }
    return {"means": means, "comparisons": {}, "calls": calls, "relative": False}

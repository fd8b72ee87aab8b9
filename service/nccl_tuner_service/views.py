"""The API's replies in words and tables, for both `nccl-tuner status` and the dashboard."""

import math
from collections.abc import Iterator

from nccl_tuner.client import Json
from nccl_tuner_offline.reports.blocks import Block, Table, interval, percent, size


def fingerprint(workload: Json) -> str:
    return " ".join(f"{name}={value}" for name, value in workload["fingerprint"].items())


def state(workload: Json) -> str:
    controls = workload["controls"]
    marks = ["off"] * controls["off"] + ["frozen"] * (controls["frozen"] is not None)
    return ", ".join(
        [workload["policy"]["name"], *marks, *(kind for kind in ("pins", "bans", "failed") if controls[kind])]
    )


def controls(found: Json, whose: str = "This workload") -> Iterator[str]:
    if found["off"]:
        yield f"{whose} is switched off: every answer is default."
    if found["frozen"] is not None:
        yield f"{whose} is frozen."
    for kind, verb in (("pins", "pins"), ("bans", "bans"), ("failed", "withholds, after a failure,")):
        if found[kind]:
            yield f"{whose} {verb} {'; '.join(map(_rule, found[kind]))}."


def headline(w: Json) -> Iterator[Block]:
    yield f"{w['id']}: nodes={w['nodes']} ranks={w['ranks']} {fingerprint(w)}".rstrip()
    counts = f"Decisions: {w['decisions']}. Rewards: {w['rewards']}. Changes of timing: {w['changes']}."
    yield f"Policy: {w['policy']['name']}. {counts}"
    if w["gain"]:
        yield f"Gain over default, in the total time of all sizes: {gain(w['gain'])}."
    if w["net_gain"] is not None:
        net, cost = percent(w["net_gain"], signed=True), percent(w["exploring_cost"])
        yield f"So far, net of exploring: {net}. Exploring has made the average run {cost} slower than the best."
    if barred := dict.fromkeys(action for view in w["sizes"] for action in _faster_but_barred(view)):
        yield f"Measured faster than the leader at some size, but not allowed at present: {', '.join(barred)}."
    yield from controls(w["controls"])


def gain(found: Json) -> str:
    """An interval of no width would claim that nothing could be gained."""
    return interval(found) if found["low"] != found["high"] else "none, default leads"


def sizes(views: list[Json]) -> Table:
    columns = ["collective", ">size", "leader", ">busbw", ">rewards", ">gain (95% interval)", "settled"]
    return Table(columns, [*map(_size_row, views)])


def events(found: list[Json]) -> Table:
    rows = [
        [clock(e["time"]), e["workload_id"] or "fleet", e["what"], " ".join(f"{k}={v}" for k, v in e["detail"].items())]
        for e in found
    ]
    return Table(["time (UTC)", "workload", "event", "detail"], rows)


def clock(time: str) -> str:
    return time[:19].replace("T", " ")


def _rule(rule: Json) -> str:
    where = f" for {rule['collective']}" if rule["collective"] else ""
    near = f" near {size(rule['size_bytes'])}" if rule["size_bytes"] else ""
    return f"{rule['action']}{where}{near}"


def _faster_but_barred(view: Json) -> Iterator[str]:
    times = {action["action"]: action["time_us"] for action in view["actions"] if action["time_us"]}
    for action in view["actions"]:
        if action["preference"] is None and times.get(action["action"], math.inf) < times.get(view["leader"], 0):
            yield action["action"]


def _size_row(view: Json) -> list[object]:
    busbw = next(action["busbw"] for action in view["actions"] if action["action"] == view["leader"])
    return [
        view["collective"],
        size(view["size_bytes"]),
        view["leader"],
        f"{busbw:.4g}" if busbw else "",
        sum(action["rewards"] for action in view["actions"]),
        interval(view["gain"]) if view["gain"] and view["leader"] != "default" else "",
        "yes" if view["settled"] else "no",
    ]

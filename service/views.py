"""The API's replies in words and tables, for both `nccl-tuner status` and the dashboard."""

from collections.abc import Iterator

from simulators.report.blocks import Block, Table, interval, percent, size
from tuner.client import Json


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
    yield f"Policy {w['policy']['name']}: {w['decisions']} decisions, {w['rewards']} rewards, {w['changes']} changes."
    if w["gain"]:
        yield f"Gain over default: {interval(w['gain'])}. Exploring has cost {percent(w['exploring_cost'] or 0)}."
    yield from controls(w["controls"])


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

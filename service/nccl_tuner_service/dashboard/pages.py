"""Pages for people. They run no script, load nothing from elsewhere and change nothing."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import HTMLResponse

from nccl_tuner.client import Json
from nccl_tuner.context import locate
from nccl_tuner.learning.evidence.bucket import moved
from nccl_tuner_offline.reports.blocks import Block, Chart, Heading, Link, Table
from nccl_tuner_offline.units import size
from nccl_tuner_service import views
from nccl_tuner_service.api import queries
from nccl_tuner_service.api.bodies import Name, Text
from nccl_tuner_service.api.replies import Summary
from nccl_tuner_service.controls import Controls
from nccl_tuner_service.core.inspection import overall_gain
from nccl_tuner_service.core.live import DamagedError, existing, load
from nccl_tuner_service.core.reader import Reader
from nccl_tuner_service.records import LoggedDecision, Stamp, WorkloadRecord
from nccl_tuner_service.storage.store import Store

PAGE = 25
WINDOWS, WINDOW = 48, 64  # The learning curve is drawn from this many runs of this many decisions.
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}


def routes(reader: Reader) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/")
    async def overview(request: Request, name: Text = "", page: Annotated[int, Query(ge=0, le=10**6)] = 0) -> Response:
        return HTMLResponse(await reader.run(_overview, str(request.base_url), name, page), headers=_HEADERS)

    @router.get("/workloads/{workload_id}")
    async def workload(workload_id: Name) -> Response:
        return HTMLResponse(await reader.run(_workload, workload_id), headers=_HEADERS)

    return router


def warm_up() -> None:
    """The first chart takes a second, to load Matplotlib and its fonts."""
    _page("", [Chart("", "size", "", {"default": {1: 1.0, 2: 2.0}})])


def _overview(store: Store, url: str, name: str, page: int) -> str:
    records, fleet = store.recent(name or None, PAGE * page, PAGE + 1), store.fleet()
    blocks: list[Block] = [*views.controls(fleet.model_dump(), "The fleet")]
    if records:
        blocks += ["Most recently active first. A gain is over NCCL's default, with its 95% interval."]
        blocks += [_listing(store, records[:PAGE], fleet)]
    else:
        blocks += _how_to_start(url.rstrip("/")) if not (name or page) else ["Nothing here."]
    if len(records) > PAGE:
        blocks.append(Link("Older", "?" + urlencode({"name": name, "page": page + 1})))
    return _page("Workloads", blocks)


def _workload(store: Store, workload_id: str) -> str:
    detail = queries.detail(store, workload_id).model_dump(mode="json")
    events = queries.events(store, workload_id, 20).model_dump(mode="json")["events"]
    latest = queries.decisions(store, workload_id, None, None, 20).model_dump(mode="json")["decisions"]
    blocks = [
        Link("All workloads", "../"),
        *views.controls(store.fleet().model_dump(), "The fleet"),
        *views.headline(detail),
        *_learning(detail, _windows(store, existing(store, workload_id))),
        *_collectives(detail),
        Heading("Detected changes and other events"),
        views.events(events) if events else "None.",
        Heading("Recent decisions"),
        _decisions(latest),
    ]
    return _page(detail["name"], blocks)


def _page(title: str, blocks: Sequence[Block]) -> str:
    from nccl_tuner_offline.reports.page import html  # Only the reader's process needs Matplotlib.

    return html(title, blocks)


def _how_to_start(url: str) -> list[Block]:
    ways = [
        ["Try a simulated job", f"nccl-tuner simulate --url {url}"],
        ["Import nccl-tests logs", f"nccl-tuner import *.log --workload NAME --url {url}"],
        ["Tune a PyTorch job", f'hook = nccl_tuner.Hook("NAME", url="{url}"), then hook.step() after each step'],
    ]
    return [
        "No workloads yet. One appears with its first request.",
        Table(["To start", "Run"], ways),
        Link("API", "docs"),
    ]


def _listing(store: Store, records: Sequence[WorkloadRecord], fleet: Controls) -> Table:
    rows = []
    for record in records:
        w = Summary.of(record).model_dump(mode="json")
        try:
            gain = views.gain(vars(found)) if (found := overall_gain(load(store, record), fleet)) else ""
        except DamagedError:
            gain = "damaged"
        link = Link(w["name"], f"workloads/{w['id']}")
        rows.append([link, gain, w["nodes"], w["ranks"], views.fingerprint(w), views.state(w), w["rewards"]])
    return Table(["name", ">gain", ">nodes", ">ranks", "fingerprint", "policy", ">rewards"], rows)


def _collectives(detail: Json) -> Iterator[Block]:
    by_collective = defaultdict(list)
    for view in detail["sizes"]:
        by_collective[view["collective"]].append(view)
    for collective, sizes in by_collective.items():
        lines: dict[str, dict[int, float]] = defaultdict(dict)
        for view in sizes:
            for action in (action for action in view["actions"] if action["busbw"]):
                lines[action["action"]][view["size_bytes"]] = action["busbw"]
        yield Heading(collective)
        if lines:
            yield Chart("Bus bandwidth, where each action has been measured", "size", "GB/s", lines)
        yield views.sizes(sizes)


def _windows(store: Store, record: WorkloadRecord) -> list[list[LoggedDecision]]:
    """All of a short log, in pieces, or pieces of a long one that are evenly spread in time."""
    if record.decisions <= WINDOWS * WINDOW:
        entries = store.following(record.id, record.since, WINDOWS * WINDOW)
        length = max(len(entries) // WINDOWS, 1)
        return [entries[start : start + length] for start in range(0, len(entries), length)]
    stride = (record.version - record.since) // WINDOWS
    return [store.following(record.id, record.since + i * stride, WINDOW) for i in range(WINDOWS)]


def _learning(detail: Json, windows: Sequence[Sequence[LoggedDecision]]) -> Iterator[Block]:
    defaults = {
        (view["collective"], locate(view["size_bytes"])[0]): (view["size_bytes"], time_us)
        for view in detail["sizes"]
        if (time_us := view["actions"][0]["time_us"])
    }
    speeds: dict[Stamp, float] = {}
    for window in windows:
        ratios = []
        for (collective, size_bytes, _), reward in ((d.choice.context, d.reward) for d in window):
            if reward and reward.time_us and (default := defaults.get((collective, locate(size_bytes)[0]))):
                ratios.append(moved(default[1], size_bytes / default[0]) / reward.time_us)
        if ratios:
            speeds[window[0].id.stamp] = statistics.geometric_mean(ratios)
    if len(speeds) > 1:
        start, span = min(speeds), max(speeds) - min(speeds)
        unit, micros = next(
            pair for pair in (("hours", 3600e6), ("minutes", 60e6), ("seconds", 1e6), ("ms", 0)) if span > 3 * pair[1]
        )
        line = {(stamp - start) / (micros or 1e3): speed for stamp, speed in speeds.items()}
        lines = {"as run": line, "default": dict.fromkeys((0, max(line)), 1.0)}
        yield Chart(
            "Learning over time, with all sizes counting equally",
            f"{unit} since its start",
            "speed ÷ the default's latest",
            lines,
        )


def _decisions(latest: Sequence[Json]) -> Table:
    rows = [
        [
            views.clock(d["time"]),
            d["collective"],
            size(d["size_bytes"]),
            d["action"],
            f"{d['probability']:.3f}",
            f"{d['time_us']:.1f}" if d["time_us"] else d["outcome"] or "",
        ]
        for d in latest
    ]
    return Table(["time (UTC)", "collective", ">size", "action", ">probability", ">µs"], rows)

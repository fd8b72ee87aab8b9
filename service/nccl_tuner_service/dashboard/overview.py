"""The front page: a list of workloads, or how to make the first."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from urllib.parse import urlencode

from nccl_tuner.replies import Controls, Gain, Summary
from nccl_tuner_offline.reports.blocks import Block, Link, Table
from nccl_tuner_service import views
from nccl_tuner_service.api import replies as api_replies
from nccl_tuner_service.controls import Controls as StoredControls
from nccl_tuner_service.core import inspection
from nccl_tuner_service.core.loading import load
from nccl_tuner_service.records import WorkloadRecord
from nccl_tuner_service.storage.store import Store

WORKLOADS_PER_PAGE = 25


def blocks(store: Store, url: str, name: str, page: int) -> Iterator[Block]:
    """An empty `name` lists every workload. Pages count from 0."""
    fleet = store.fleet()
    yield from views.fleet_controls(Controls(fleet.model_dump(mode="json")))

    # One more than fits shows whether there is another page.
    records = store.recent(name or None, WORKLOADS_PER_PAGE * page, WORKLOADS_PER_PAGE + 1)
    if records:
        yield "Most recently active first. A gain is over NCCL's default, with its 95% interval."
        yield _listing(store, records[:WORKLOADS_PER_PAGE], fleet)
    elif name or page:
        yield "Nothing here."
    else:
        yield from _how_to_start(url)
    if len(records) > WORKLOADS_PER_PAGE:
        yield Link("Older", "?" + urlencode({"name": name, "page": page + 1}))


def _how_to_start(url: str) -> Iterator[Block]:
    ways = [
        ["Try a simulated job", f"nccl-tuner simulate --url {url}"],
        ["Import nccl-tests logs", f"nccl-tuner import *.log --workload NAME --url {url}"],
        ["Tune a PyTorch job", f'hook = nccl_tuner.Hook("NAME", url="{url}"), then hook.step() after each step'],
    ]
    yield "No workloads yet. One appears with its first request."
    yield Table(["To start", "Run"], ways)
    yield Link("API", "docs")


def _listing(store: Store, records: Sequence[WorkloadRecord], fleet: StoredControls) -> Table:
    rows = []
    for record in records:
        summary = Summary(api_replies.Summary.of(record).model_dump(mode="json"))
        link = Link(summary.name, f"workloads/{summary.id}")
        rows.append([link, _gain(store, record, fleet), *views.summary_cells(summary)])
    return Table(["name", ">gain", *views.SUMMARY_COLUMNS], rows)


def _gain(store: Store, record: WorkloadRecord, fleet: StoredControls) -> str:
    gain = inspection.overall_gain(load(store, record), fleet)
    return views.overall_gain(Gain(asdict(gain)) if gain else None)

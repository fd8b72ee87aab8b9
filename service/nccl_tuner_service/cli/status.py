"""`nccl-tuner status` and `nccl-tuner events`."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from typer import Argument, Option

from nccl_tuner.client import DEFAULT_URL, Client
from nccl_tuner.replies import Detail, Summary
from nccl_tuner.vocabulary import MAX_BATCH
from nccl_tuner_offline.reports.blocks import Block, Heading, Table
from nccl_tuner_service import views
from nccl_tuner_service.cli import options
from nccl_tuner_service.cli.display import print_result

AnyWorkload = Annotated[str | None, Argument(help="A name or an id. Without one, every workload.")]


def status(workload: AnyWorkload = None, url: options.Url = DEFAULT_URL, as_json: options.JsonFlag = False) -> None:
    """Show what a running service has learned."""
    with Client(url, retries=0, timeout=30) as client:
        workloads: Sequence[Summary]
        if workload:
            details = [client.inspect(summary.id) for summary in client.find(workload)]
            workloads = details
            blocks = _details(details)
        else:
            workloads = client.workloads()
            blocks = _listing(workloads, url)
        fleet = client.fleet()
    print_result({"workloads": workloads, "fleet": fleet}, [*views.fleet_controls(fleet), *blocks], as_json)


def events(
    workload: AnyWorkload = None,
    limit: Annotated[int, Option(min=1, max=MAX_BATCH)] = 50,
    url: options.Url = DEFAULT_URL,
    as_json: options.JsonFlag = False,
) -> None:
    """Show what operators did, which actions failed, and when timings changed."""
    with Client(url, retries=0) as client:
        workload_ids = options.workload_ids(client, workload)
        gathered = [event for workload_id in workload_ids for event in client.events(workload_id, limit=limit)]
    newest = sorted(gathered, key=lambda event: event.time, reverse=True)[:limit]
    print_result({"events": newest}, [views.events(newest)], as_json)


def _details(details: Sequence[Detail]) -> Iterator[Block]:
    for detail in details:
        yield Heading(detail.name)
        yield from views.headline(detail)
        yield views.sizes(detail.sizes)


def _listing(summaries: Sequence[Summary], url: str) -> Iterator[Block]:
    if not summaries:
        yield f"No workloads yet. To make one: nccl-tuner simulate --url {url}"
        return
    in_order = sorted(summaries, key=lambda summary: (summary.name, summary.nodes, summary.ranks))
    rows = [[summary.id, summary.name, *views.summary_cells(summary)] for summary in in_order]
    yield Table(["id", "name", *views.SUMMARY_COLUMNS], rows)

"""`nccl-tuner status` and `nccl-tuner events`."""

from typing import Annotated

from typer import Argument, Option

from nccl_tuner.client import DEFAULT_URL, Client
from nccl_tuner.vocabulary import MAX_BATCH
from nccl_tuner_offline.reports.blocks import Heading, Table
from nccl_tuner_service import views
from nccl_tuner_service.cli import options
from nccl_tuner_service.cli.display import print_json, show

AnyWorkload = Annotated[str | None, Argument(help="A name or an id. Without one, every workload.")]


def status(workload: AnyWorkload = None, url: options.Url = DEFAULT_URL, as_json: options.JsonFlag = False) -> None:
    """Show what a running service has learned."""
    with Client(url, retries=0, timeout=30) as client:
        found = [client.inspect(w["id"]) for w in client.find(workload)] if workload else client.workloads()
        fleet = client.fleet()
    if as_json:
        print_json({"workloads": found, "fleet": fleet})
        return
    show(views.controls(fleet, "The fleet"))
    if workload:
        for detail in found:
            show([Heading(detail["name"]), *views.headline(detail), views.sizes(detail["sizes"])])
    elif found:
        rows = [
            (w["id"], w["name"], w["nodes"], w["ranks"], views.fingerprint(w), views.state(w), w["rewards"])
            for w in sorted(found, key=lambda w: (w["name"], w["nodes"], w["ranks"]))
        ]
        show([Table(["id", "name", ">nodes", ">ranks", "fingerprint", "policy", ">rewards"], rows)])
    else:
        print(f"No workloads yet. To make one: nccl-tuner simulate --url {url}")


def events(
    workload: AnyWorkload = None,
    limit: Annotated[int, Option(min=1, max=MAX_BATCH)] = 50,
    url: options.Url = DEFAULT_URL,
    as_json: options.JsonFlag = False,
) -> None:
    """Show what operators did, which actions failed, and when timings changed."""
    with Client(url, retries=0) as client:
        ids = [w["id"] for w in client.find(workload)] if workload else [None]
        found = [event for id_ in ids for event in client.events(id_, limit=limit)]
    found = sorted(found, key=lambda event: event["time"], reverse=True)[:limit]
    print_json({"events": found}) if as_json else show([views.events(found)])

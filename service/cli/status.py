"""`nccl-tuner status`."""

from typing import Annotated

from typer import Argument

from service.cli import options
from service.cli.display import print_json, show
from simulators.report.blocks import Table, interval, percent, size
from tuner.client import DEFAULT_URL, Client, Json


def status(
    workload: Annotated[str | None, Argument(help="A name or an id. Without one, list every workload.")] = None,
    url: options.Url = DEFAULT_URL,
    as_json: options.JsonFlag = False,
) -> None:
    """Show what a running service has learned."""
    with Client(url, retries=0) as client:
        found = [client.inspect(w["id"]) for w in client.find(workload)] if workload else client.workloads()
    if as_json:
        print_json({"workloads": found})
    elif workload:
        for detail in found:
            _print_detail(detail)
    elif found:
        _print_list(found)
    else:
        print(f"No workloads yet. To make one: nccl-tuner simulate --url {url}")


def _print_list(workloads: list[Json]) -> None:
    table = Table(
        ["id", "name", ">nodes", ">ranks", "fingerprint", "policy", ">rewards"],
        [
            (w["id"], w["name"], w["nodes"], w["ranks"], _fingerprint(w), w["policy"]["name"], w["rewards"])
            for w in sorted(workloads, key=lambda w: (w["name"], w["nodes"], w["ranks"]))
        ],
    )
    show([table])


def _print_detail(w: Json) -> None:
    print(f"{w['name']} ({w['id']}): nodes={w['nodes']} ranks={w['ranks']} {_fingerprint(w)}".rstrip())
    print(f"Policy {w['policy']['name']}: {w['decisions']} decisions, {w['rewards']} rewards, {w['changes']} changes.")
    if w["gain"]:
        print(
            f"Gain over default: {interval(w['gain'])}. Exploring has cost {percent(w['exploring_cost'] or 0)} so far."
        )
    for collective, actions in w["failed"].items():
        print(f"Withheld from {collective} after failing: {', '.join(actions)}")
    columns = ["collective", ">size", "leader", ">busbw", ">rewards", ">gain (95% interval)", "settled"]
    show([Table(columns, [*map(_size_row, w["sizes"])])])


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


def _fingerprint(workload: Json) -> str:
    return " ".join(f"{name}={value}" for name, value in workload["fingerprint"].items())

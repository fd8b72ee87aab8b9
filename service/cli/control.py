"""`nccl-tuner control`."""

from typing import Annotated

from typer import Argument, Option

from service import views
from service.cli import options
from service.cli.display import print_json, show
from tuner.client import DEFAULT_URL, Client
from tuner.errors import InvalidInputError
from tuner.vocabulary import Control


def control(
    what: Annotated[Control, Argument(metavar="CONTROL", help=", ".join(Control))],
    workload: Annotated[str | None, Argument(help="An id, or a name for all workloads that have it.")] = None,
    fleet: Annotated[
        bool, Option("--fleet", help="All workloads, present and future: for ban, unban, off and on.")
    ] = False,
    action: Annotated[str | None, Option(help="For pin and ban. For unpin, unban and clear, only this one.")] = None,
    collective: Annotated[str | None, Option(help="Only this collective.")] = None,
    size: Annotated[str | None, Option(help="Only the octave of sizes around this one, such as 25M.")] = None,
    url: options.Url = DEFAULT_URL,
    as_json: options.JsonFlag = False,
) -> None:
    """Freeze a workload, pin or ban an action, clear a failure, or switch tuning off."""
    if fleet == bool(workload):
        raise InvalidInputError("give either a workload or --fleet")
    size_bytes = options.parse_size(size) if size else None
    with Client(url) as client:
        ids = [found["id"] for found in client.find(workload)] if workload else [None]
        results = {
            id_ or "fleet": client.control(what, id_, action=action, collective=collective, size_bytes=size_bytes)
            for id_ in ids
        }
    if as_json:
        print_json(results)
        return
    for id_, controls in results.items():
        whose = "The fleet" if fleet else f"Workload {id_}"
        show([*views.controls(controls, whose)] or [f"{whose} has no controls."])

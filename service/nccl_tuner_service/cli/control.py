"""The commands that change how a running service answers."""

from typing import Annotated

from typer import Argument, Option

from nccl_tuner.client import DEFAULT_URL, Client
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import Control
from nccl_tuner_service import views
from nccl_tuner_service.cli import options
from nccl_tuner_service.cli.display import print_json, show

_NAMED_HELP = "An id, or a name for all workloads that have it."
Named = Annotated[str, Argument(help=_NAMED_HELP)]
OnlyOne = Annotated[str, Argument(help="An id, or a name that only one workload has.")]


def control(
    what: Annotated[Control, Argument(metavar="CONTROL", help=", ".join(Control))],
    workload: Annotated[str | None, Argument(help=_NAMED_HELP)] = None,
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
        results = {}
        for workload_id in options.workload_ids(client, workload):
            in_force = client.control(what, workload_id, action=action, collective=collective, size_bytes=size_bytes)
            results[workload_id or "fleet"] = in_force
        if as_json:
            print_json(results)
            return
        for workload_id, in_force in results.items():
            subject = "The fleet" if fleet else f"Workload {workload_id}"
            show(list(views.controls(in_force, subject)) or [f"{subject} has no controls."])
        if workload:
            show(views.fleet_controls(client.fleet()))


def policy(
    workload: Named,
    spec: Annotated[str, Argument(metavar="POLICY", help="NAME or NAME:setting=value,...")],
    url: options.Url = DEFAULT_URL,
) -> None:
    """Choose a workload's policy. Its measurements are kept."""
    from nccl_tuner_service.cli.sources import settings_of

    settings = settings_of(spec)
    with Client(url) as client:
        for summary in client.find(workload):
            client.set_policy(summary.workload, **settings.model_dump())
            print(f"Workload {summary.id} now uses {settings.name}.")


def reset(workload: OnlyOne, url: options.Url = DEFAULT_URL) -> None:
    """Forget what a workload has learned or imported. Its controls and log stay."""
    with Client(url, timeout=60) as client:
        summary = client.reset(_only_id(client, workload))
    print(f"Workload {summary.id} was reset.")


def delete(workload: OnlyOne, url: options.Url = DEFAULT_URL) -> None:
    """Remove a workload, with its log."""
    with Client(url, timeout=60) as client:
        summary = client.delete(_only_id(client, workload))
    print(f"Workload {summary.id} was deleted.")


def _only_id(client: Client, name_or_id: str) -> str:
    """What cannot be undone is never done to several workloads at once."""
    ids = [summary.id for summary in client.find(name_or_id)]
    if len(ids) > 1:
        raise InvalidInputError(f"several workloads have that name, so choose by id: {', '.join(ids)}")
    return ids[0]

"""The commands that change how a running service answers."""

from typing import Annotated

from typer import Argument, Option

from nccl_tuner.client import DEFAULT_URL, Client
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import Control
from nccl_tuner.workload import Workload
from nccl_tuner_service import views
from nccl_tuner_service.cli import options
from nccl_tuner_service.cli.display import print_json, show

Named = Annotated[str, Argument(help="An id, or a name for all workloads that have it.")]
OnlyOne = Annotated[str, Argument(help="An id, or a name that only one workload has.")]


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
        above = client.fleet() if workload and not as_json else None
    if as_json:
        print_json(results)
        return
    for id_, controls in results.items():
        whose = "The fleet" if fleet else f"Workload {id_}"
        show([*views.controls(controls, whose)] or [f"{whose} has no controls."])
    if above:
        show(views.controls(above, "The fleet"))


def policy(
    workload: Named,
    spec: Annotated[str, Argument(metavar="POLICY", help="NAME or NAME:setting=value,...")],
    url: options.Url = DEFAULT_URL,
) -> None:
    """Choose a workload's policy. Its measurements are kept."""
    from nccl_tuner_service.cli.sources import settings_of

    settings = settings_of(spec)
    with Client(url) as client:
        for w in client.find(workload):
            client.set_policy(Workload(w["name"], w["nodes"], w["ranks"], w["fingerprint"]), **settings.model_dump())
            print(f"Workload {w['id']} now uses {settings.name}.")


def reset(workload: OnlyOne, url: options.Url = DEFAULT_URL) -> None:
    """Forget what a workload has learned or imported. Its controls and log stay."""
    with Client(url, timeout=60) as client:
        client.reset(id_ := _only(client, workload))
    print(f"Workload {id_} was reset.")


def delete(workload: OnlyOne, url: options.Url = DEFAULT_URL) -> None:
    """Remove a workload, with its log."""
    with Client(url, timeout=60) as client:
        client.delete(id_ := _only(client, workload))
    print(f"Workload {id_} was deleted.")


def _only(client: Client, name_or_id: str) -> str:
    """What cannot be undone is never done to several workloads at once."""
    first, *others = ids = [str(found["id"]) for found in client.find(name_or_id)]
    if others:
        raise InvalidInputError(f"several workloads have that name, so choose by id: {', '.join(ids)}")
    return first

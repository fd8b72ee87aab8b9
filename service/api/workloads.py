"""The routes for looking at workloads and managing them."""

from typing import Annotated

from fastapi import APIRouter, Query

from service.api.bodies import ImportBody, Name, PolicyBody, Text
from service.api.errors import JsonRoute, documented
from service.api.replies import Detail, Export, Imports, Log, LoggedDecision, Summaries, Summary, Taught
from service.core import imports, operations
from service.core.export import export
from service.core.inspection import inspect
from service.core.session import existing, load, named
from service.core.writer import Writer
from service.records import DecisionId
from tuner.errors import InvalidInputError, NotFoundError
from tuner.vocabulary import MAX_BATCH

Limit = Annotated[int, Query(ge=1, le=MAX_BATCH)]


def routes(writer: Writer) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["workloads"], route_class=JsonRoute, responses=documented(422))
    database, missing = writer.database, documented(404)

    @router.get("/workloads")
    def list_workloads(name: Name | None = None, after: Text = "", limit: Limit = 100) -> Summaries:
        """Workloads in the order of their ids. For the next page, pass the last id as `after`."""
        with database.read() as store:
            return Summaries(workloads=[Summary.of(record) for record in store.workloads(name, after, limit)])

    @router.put("/workloads", responses=documented(413))
    async def set_policy(body: PolicyBody) -> Summary:
        """Choose a workload's policy and its settings, creating the workload if it is new.

        Measurements are kept, and the default policy makes use of them. Repeating the call changes nothing.
        """
        return Summary.of(
            await writer.operate(lambda s: operations.set_policy(s, body.workload.workload(), body.policy))
        )

    @router.get("/workloads/{workload_id}", responses=missing)
    def inspect_workload(workload_id: Name) -> Detail:
        """The gain over `default`, and for each size and action its preference, probability, counts and bandwidth."""
        with database.read() as store:
            live, fleet = load(store, existing(store, workload_id)), store.fleet()
        return Detail.of(live.record, inspect(live, fleet))

    @router.get("/workloads/{workload_id}/decisions", responses=missing)
    def look_up_decisions(
        workload_id: Name, key: Name | None = None, after: Text | None = None, limit: Limit = 100
    ) -> Log:
        """The decisions that answered `key`, in request order. Or `limit` of them: the latest, newest first, or else
        those that follow the id `after`, oldest first. An empty `after` starts from the beginning."""
        with database.read() as store:
            existing(store, workload_id)
            if key is None and after is not None:
                if not (last := DecisionId.parse(after)) and after:
                    raise InvalidInputError("after: must be a decision's id, or empty")
                entries = store.following(workload_id, last.stamp if last else 0, limit)
            elif key is None:
                entries = store.latest(workload_id, limit)
            elif answers := store.answers([(workload_id, key)]):
                entries = store.entries_of(answers[0])
            else:
                raise NotFoundError(f"key: {key!r} has not been answered for this workload")
        return Log(decisions=[LoggedDecision.of(entry) for entry in entries])

    @router.post("/imports", responses=documented(413))
    async def import_measurements(body: ImportBody) -> Imports:
        """Teach workloads from times measured elsewhere: all of them, or none. Repeating the call changes nothing.

        An import never widens what a job allows. Once a workload has rewards, an import only guides its exploring.
        """
        lessons = [workload.lesson() for workload in body.workloads]
        results = await writer.operate(lambda session: imports.teach(session, lessons))
        return Imports(
            workloads=[
                Taught(id=record.id, **vars(record.workload), new=new, repeated=lesson.times.total() - new)
                for lesson, (record, new) in zip(lessons, results, strict=True)
            ]
        )

    @router.get("/export", responses=missing)
    def export_tables(workload: Annotated[list[Name], Query(max_length=64, description="A name or an id.")]) -> Export:
        """The actions that surely beat `default`: by range of sizes, and as one choice for each collective.

        Workloads of equal nodes and ranks that would claim the same sizes are refused, and listed.
        """
        with database.read() as store:
            records = {record.id: record for wanted in workload for record in named(store, wanted)}
            lives, fleet = [load(store, record) for record in records.values()], store.fleet()
        rows, launch = export(lives, fleet)
        return Export(workloads=[Summary.of(live.record) for live in lives], rows=rows, launch=launch)

    @router.post("/workloads/{workload_id}/reset", responses=missing)
    async def reset_workload(workload_id: Name) -> Summary:
        """Forget what was learned. The policy's settings, the controls, the log and the answered keys stay."""
        return Summary.of(await writer.operate(lambda session: operations.reset(session, workload_id)))

    @router.delete("/workloads/{workload_id}", responses=missing)
    async def delete_workload(workload_id: Name) -> Summary:
        """Remove a workload with its settings, controls and log. Keys keep their answers, so that ranks agree."""
        return Summary.of(await writer.operate(lambda session: operations.delete(session, workload_id)))

    return router

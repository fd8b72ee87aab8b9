"""The routes for looking at workloads and managing them."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from nccl_tuner_service.api import queries
from nccl_tuner_service.api.bodies import ImportBody, Limit, Name, PolicyBody, Text
from nccl_tuner_service.api.errors import documented
from nccl_tuner_service.api.intake import JsonRoute
from nccl_tuner_service.api.replies import Detail, Export, ImportResult, Imports, Log, Summaries, Summary
from nccl_tuner_service.core import imports, operations
from nccl_tuner_service.core.reader import Reader
from nccl_tuner_service.core.writer import Writer

MAX_EXPORTED_NAMES = 64


def routes(writer: Writer, reader: Reader) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["workloads"], route_class=JsonRoute, responses=documented(422))
    missing = documented(404)

    @router.get("/workloads", response_model=Summaries)
    async def list_workloads(name: Name | None = None, after: Text = "", limit: Limit = 100) -> Response:
        """Workloads in the order of their ids. For the next page, pass the last id as `after`."""
        return await queries.respond(reader, queries.workloads, name, after, limit)

    @router.put("/workloads", responses=documented(413))
    async def set_policy(body: PolicyBody) -> Summary:
        """Choose a workload's policy and its settings, creating the workload if it is new.

        Measurements are kept, and the default policy makes use of them. Repeating the call changes nothing.
        """
        workload = body.workload.to_workload()
        record = await writer.operate(lambda transaction: operations.set_policy(transaction, workload, body.policy))
        return Summary.of(record)

    @router.get("/workloads/{workload_id}", response_model=Detail, responses=missing)
    async def inspect_workload(workload_id: Name) -> Response:
        """The gain over `default`, and for each size and action its preference, probability, counts and bandwidth."""
        return await queries.respond(reader, queries.detail, workload_id)

    @router.get("/workloads/{workload_id}/decisions", response_model=Log, responses=missing)
    async def look_up_decisions(
        workload_id: Name, key: Name | None = None, after: Text | None = None, limit: Limit = 100
    ) -> Response:
        """The decisions that answered `key`, in request order. Or `limit` of them: the latest, newest first, or else
        those that follow the id `after`, oldest first. An empty `after` starts from the beginning."""
        return await queries.respond(reader, queries.decisions, workload_id, key, after, limit)

    @router.post("/imports", responses=documented(413))
    async def import_measurements(body: ImportBody) -> Imports:
        """Teach workloads from times measured elsewhere: all of them, or none. Repeating the call changes nothing.

        An import never widens what a job allows, and never outranks what jobs have measured.
        """
        offered = [item.to_import() for item in body.workloads]
        taught = await writer.operate(lambda transaction: imports.teach(transaction, offered))
        results = [
            ImportResult(id=each.record.id, **vars(each.record.workload), new=each.new, repeated=each.repeated)
            for each in taught
        ]
        return Imports(workloads=results)

    @router.get("/export", response_model=Export, responses=missing)
    async def export_tables(
        workload: Annotated[list[Name], Query(max_length=MAX_EXPORTED_NAMES, description="A name or an id.")],
    ) -> Response:
        """The actions that surely beat `default`: by range of sizes, and as one choice for each collective.

        Workloads of equal nodes and ranks that would claim the same sizes are refused, and listed.
        """
        return await queries.respond(reader, queries.tables, workload)

    @router.post("/workloads/{workload_id}/reset", responses=missing)
    async def reset_workload(workload_id: Name) -> Summary:
        """Forget what was learned. The policy's settings, the controls, the log and the answered keys stay."""
        record = await writer.operate(lambda transaction: operations.reset(transaction, workload_id))
        return Summary.of(record)

    @router.delete("/workloads/{workload_id}", responses=missing)
    async def delete_workload(workload_id: Name) -> Summary:
        """Remove a workload with its settings, controls and log. Keys keep their answers, so that ranks agree."""
        record = await writer.operate(lambda transaction: operations.delete(transaction, workload_id))
        return Summary.of(record)

    return router

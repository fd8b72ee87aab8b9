"""The routes for operators' controls, and the record of their use."""

from fastapi import APIRouter, Response

from nccl_tuner_service.api import queries
from nccl_tuner_service.api.bodies import ControlBody, Limit, Name
from nccl_tuner_service.api.errors import documented
from nccl_tuner_service.api.intake import JsonRoute
from nccl_tuner_service.api.replies import Events
from nccl_tuner_service.controls import Controls
from nccl_tuner_service.core import operations
from nccl_tuner_service.core.reader import Reader
from nccl_tuner_service.core.writer import Writer
from nccl_tuner_service.storage.store import Store


def routes(writer: Writer, reader: Reader) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["controls"], route_class=JsonRoute, responses=documented(422))

    @router.post("/controls", responses=documented(404, 413))
    async def control(body: ControlBody) -> Controls:
        """Overrule the policy, for a workload or for the fleet. Returns that one's controls as they now stand.

        No control can produce an action outside `allowed`, or change the answer to a key that was already answered.
        """
        change = body.to_change()
        return await writer.operate(lambda transaction: operations.change_controls(transaction, change))

    @router.get("/controls")
    async def fleet_controls() -> Controls:
        """The fleet's bans and its off switch. A workload's own controls are in its summary."""
        return await reader.run(Store.fleet)

    @router.get("/events", response_model=Events)
    async def list_events(workload_id: Name | None = None, limit: Limit = 100) -> Response:
        """What operators did, which actions failed, and when timings were seen to change. Newest first."""
        return await queries.respond(reader, queries.events, workload_id, limit)

    return router

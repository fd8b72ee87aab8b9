"""The routes for operators' controls, and the record of their use."""

from typing import Annotated

from fastapi import APIRouter, Query

from service.api.bodies import ControlBody, Name
from service.api.errors import JsonRoute, documented
from service.api.replies import Event, Events
from service.controls import Controls
from service.core import operations
from service.core.writer import Writer
from tuner.vocabulary import MAX_BATCH


def routes(writer: Writer) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["controls"], route_class=JsonRoute, responses=documented(422))

    @router.post("/controls", responses=documented(404, 413))
    async def control(body: ControlBody) -> Controls:
        """Overrule the policy, for a workload or for the fleet. Returns that one's controls as they now stand.

        No control can produce an action outside `allowed`, or change the answer to a key that was already answered.
        """
        return await writer.operate(lambda session: operations.control(session, body.order()))

    @router.get("/controls")
    def fleet_controls() -> Controls:
        """The fleet's bans and its off switch. A workload's own controls are in its summary."""
        with writer.database.read() as store:
            return store.fleet()

    @router.get("/events")
    def list_events(workload_id: Name | None = None, limit: Annotated[int, Query(ge=1, le=MAX_BATCH)] = 100) -> Events:
        """What operators did, which actions failed, and when timings were seen to change. Newest first."""
        with writer.database.read() as store:
            return Events(events=[Event.of(event) for event in store.events(workload_id, limit)])

    return router

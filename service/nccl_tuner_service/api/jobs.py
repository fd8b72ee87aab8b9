"""The routes that training jobs call."""

from typing import Any

from fastapi import APIRouter, Response
from pydantic_core import to_json

from nccl_tuner_service.api import replies
from nccl_tuner_service.api.bodies import DecisionsBody, RewardsBody
from nccl_tuner_service.api.errors import documented
from nccl_tuner_service.api.metrics import Metrics
from nccl_tuner_service.core import decisions, rewards
from nccl_tuner_service.core.writer import Writer
from nccl_tuner_service.records import LoggedDecision


def routes(writer: Writer, metrics: Metrics) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["jobs"])

    @router.post("/decisions", response_model=replies.Decisions, responses=documented(409, 413, 422))
    async def decide(body: DecisionsBody) -> Response:
        """Choose an action for each request. The answer is on disk before it is sent.

        Every rank must run the same action, or the job hangs. Let rank 0 ask and broadcast the answer,
        or let every rank ask with the same `key`.
        """
        call = body.to_call()
        drawn: list[LoggedDecision] = await writer.submit(decisions.decide, call, [call.workload_id])
        metrics.decisions.inc(len(drawn))
        items = [
            {"id": str(decision.id), "action": str(decision.choice.action), "probability": decision.choice.probability}
            for decision in drawn
        ]
        return _json_response({"decisions": items})

    @router.post("/rewards", response_model=replies.Results, responses=documented(413, 422))
    async def reward(body: RewardsBody) -> Response:
        """Report what was measured under earlier decisions, in any order. A decision's first reward is the one
        that counts, so a retry is safe."""
        call = [item.to_reward() for item in body.rewards]
        workload_ids = {reward.decision_id.workload_id for reward in call}
        statuses = await writer.submit(rewards.apply_rewards, call, workload_ids)
        metrics.count_rewards(statuses)
        items = [{"id": item.id, "status": str(status)} for item, status in zip(body.rewards, statuses, strict=True)]
        return _json_response({"results": items})

    return router


def _json_response(content: dict[str, Any]) -> Response:
    """Skips the response model, which would validate up to 1,024 items that the core has just made."""
    return Response(to_json(content), media_type="application/json")

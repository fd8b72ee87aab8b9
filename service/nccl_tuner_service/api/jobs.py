"""The routes that training jobs call."""

from typing import Any

from fastapi import APIRouter, Response
from pydantic_core import to_json

from nccl_tuner_service.api import replies
from nccl_tuner_service.api.bodies import DecisionsBody, RewardsBody
from nccl_tuner_service.api.errors import documented
from nccl_tuner_service.api.metrics import Metrics
from nccl_tuner_service.core import tuning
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
        question = body.question()
        logged: list[LoggedDecision] = await writer.submit(tuning.decide, question, [question.workload_id])
        metrics.decisions.inc(len(logged))
        return _json(
            decisions=[
                {"id": str(d.id), "action": str(d.choice.action), "probability": d.choice.probability} for d in logged
            ]
        )

    @router.post("/rewards", response_model=replies.Results, responses=documented(413, 422))
    async def reward(body: RewardsBody) -> Response:
        """Report what was measured under earlier decisions, in any order. A decision's first reward is the one
        that counts, so a retry is safe."""
        reports = [reward.reward() for reward in body.rewards]
        statuses = await writer.submit(tuning.reward, reports, {r.decision_id.workload_id for r in reports})
        metrics.count_rewards(statuses)
        return _json(results=[{"id": r.id, "status": str(s)} for r, s in zip(body.rewards, statuses, strict=True)])

    return router


def _json(**content: Any) -> Response:
    """Skips the response model, which would validate up to 1,024 items that the core has just made."""
    return Response(to_json(content), media_type="application/json")

"""The routes that training jobs call."""

from typing import Any

from fastapi import APIRouter, Response
from pydantic_core import to_json

from nccl_tuner_service.api import replies
from nccl_tuner_service.api.bodies import RequestsBody, RewardsBody
from nccl_tuner_service.api.errors import documented
from nccl_tuner_service.api.metrics import Metrics
from nccl_tuner_service.core import answers, rewards
from nccl_tuner_service.core.writer import Writer


def routes(writer: Writer, metrics: Metrics) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["jobs"])

    async def ask(call: answers.Call) -> answers.Answer:
        answer: answers.Answer = await writer.submit(answers.answer, call, [call.workload_id])
        metrics.decisions.inc(len(answer.drawn))
        return answer

    @router.post("/plans", response_model=replies.Plans, responses=documented(409, 413, 422))
    async def plan(body: RequestsBody) -> Response:
        """For each request, what the job's real collectives should run, and what to probe on scratch buffers.

        Send each probe's `time_us`, with the `default_us` beside it, to `/v1/rewards`. Keys, controls and durability
        are as for decisions, and every rank must follow the same plan.
        """
        answer = await ask(body.to_call(for_plans=True))
        items: list[dict[str, Any]] = [{"run": str(run), "probes": []} for run in answer.runs or ()]
        for probe in answer.drawn:
            items[probe.request or 0]["probes"].append({"id": str(probe.id), "action": str(probe.choice.action)})
        return _json_response({"plans": items})

    @router.post("/decisions", response_model=replies.Decisions, responses=documented(409, 413, 422))
    async def decide(body: RequestsBody) -> Response:
        """Choose an action for each request. The answer is on disk before it is sent.

        Every rank must run the same action, or the job hangs. Let rank 0 ask and broadcast the answer,
        or let every rank ask with the same `key`.
        """
        answer = await ask(body.to_call(for_plans=False))
        items = [
            {"id": str(decision.id), "action": str(decision.choice.action), "probability": decision.choice.probability}
            for decision in answer.drawn
        ]
        return _json_response({"decisions": items})

    @router.post("/rewards", response_model=replies.Results, responses=documented(413, 422))
    async def reward(body: RewardsBody) -> Response:
        """Report what was measured under earlier decisions and probes, in any order. The first reward for each is
        the one that counts, so a retry is safe."""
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

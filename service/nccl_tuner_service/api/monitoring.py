"""The routes for health checks and Prometheus."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from nccl_tuner_service.api.metrics import Metrics
from nccl_tuner_service.storage.database import Database


def routes(database: Database, metrics: Metrics) -> APIRouter:
    router = APIRouter(tags=["monitoring"])

    @router.get("/healthz", openapi_extra={"security": []})
    def health() -> dict[str, str]:
        """200 while the database can be read."""
        with database.read() as store:
            store.workloads(name=None, after="", limit=1)
        return {"status": "ok"}

    @router.get("/metrics", response_class=PlainTextResponse)
    async def prometheus_metrics() -> Response:
        """Counters since the process started, in Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router

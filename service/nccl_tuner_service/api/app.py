"""The web application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import ASGIApp

from nccl_tuner.access import Tokens
from nccl_tuner_service.api import controls, errors, jobs, workloads
from nccl_tuner_service.api.gate import Gate
from nccl_tuner_service.api.intake import Shortcut
from nccl_tuner_service.api.metrics import Metrics
from nccl_tuner_service.core.reader import Reader
from nccl_tuner_service.core.retention import keep_pruning
from nccl_tuner_service.core.writer import Writer
from nccl_tuner_service.storage.database import Database

DESCRIPTION = """
Learns which of NCCL's algorithms and protocols is fastest for each collective and message size.

1. Ask `POST /v1/decisions` for an action for each collective and size.
2. Run those actions, the same on every rank, for some steps.
3. Send what you measured to `POST /v1/rewards`, and repeat.

Sizes are in bytes, times in microseconds and bandwidths in GB/s, all as nccl-tests prints them.
If the service has tokens, the job token opens decisions, rewards, export and metrics, and the admin token everything.
"""


def create_app(
    database: Database, reader: Reader, pages: APIRouter, tokens: Tokens, keep_days: float, max_workloads: int
) -> ASGIApp:
    """The application closes `database` and `reader` when it shuts down."""
    writer, metrics = Writer(database, max_workloads), Metrics()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with writer.running():
            pruning = asyncio.create_task(keep_pruning(writer, reader, keep_days))
            yield
            pruning.cancel()
        reader.close()
        database.close()

    app = FastAPI(
        title="nccl-tuner",
        version=version("nccl-tuner"),
        description=DESCRIPTION,
        lifespan=lifespan,
        redoc_url=None,
        responses=errors.documented(401, 403, 503),
        generate_unique_id_function=lambda route: route.name,
    )
    errors.install(app)
    app.include_router(for_jobs := jobs.routes(writer, metrics))
    app.include_router(workloads.routes(writer, reader))
    app.include_router(controls.routes(writer, reader))
    app.include_router(pages)
    _describe_tokens(app)

    @app.get("/healthz", tags=["monitoring"], openapi_extra={"security": []})
    def health() -> dict[str, str]:
        """200 while the database can be read."""
        with database.read() as store:
            store.workloads(name=None, after="", limit=1)
        return {"status": "ok"}

    @app.get("/metrics", tags=["monitoring"], response_class=PlainTextResponse)
    async def prometheus_metrics() -> Response:
        """Counters since the process started, in Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return Gate(Shortcut(app, for_jobs), tokens, metrics)


def _describe_tokens(app: FastAPI) -> None:
    """The gate checks tokens before any route, so FastAPI does not know of them."""
    plain = app.openapi

    def openapi() -> dict[str, Any]:
        schema = plain()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return schema | {"security": [{"token": []}]}

    app.openapi = openapi  # type: ignore[method-assign]

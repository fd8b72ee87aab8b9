"""The web application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI
from starlette.types import ASGIApp

from nccl_tuner.access import Tokens
from nccl_tuner_service.api import controls, errors, jobs, monitoring, workloads
from nccl_tuner_service.api.gate import Gate
from nccl_tuner_service.api.metrics import Metrics
from nccl_tuner_service.api.shortcut import Shortcut
from nccl_tuner_service.core.reader import Reader
from nccl_tuner_service.core.retention import keep_pruning
from nccl_tuner_service.core.writer import Writer
from nccl_tuner_service.storage.database import Database

DESCRIPTION = """
Learns which of NCCL's algorithms and protocols is fastest for each collective and message size.

1. Ask `POST /v1/plans` what to run and what to probe, for each collective and size.
2. Follow those plans, the same on every rank, for some steps.
3. Send the probes' times to `POST /v1/rewards`, and repeat.

A job that cannot probe asks `POST /v1/decisions`, and times its real collectives.

Sizes are in bytes, times in microseconds and bandwidths in GB/s, all as nccl-tests prints them.
If the service has tokens, the job token opens plans, decisions, rewards, export and metrics,
and the admin token everything.
"""


def create_app(
    database: Database, reader: Reader, pages: APIRouter, tokens: Tokens, keep_days: float, max_workloads: int
) -> ASGIApp:
    """The API, with `pages` served beside it. The application closes `database` and `reader` when it shuts down."""
    writer = Writer(database, max_workloads)
    metrics = Metrics()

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
    job_routes = jobs.routes(writer, metrics)
    app.include_router(job_routes)
    app.include_router(workloads.routes(writer, reader))
    app.include_router(controls.routes(writer, reader))
    app.include_router(pages)
    app.include_router(monitoring.routes(database, metrics))
    _describe_tokens(app)
    return Gate(Shortcut(app, job_routes), tokens, metrics)


def _describe_tokens(app: FastAPI) -> None:
    """The gate checks tokens before any route, so FastAPI does not know of them."""
    without_tokens = app.openapi

    def openapi() -> dict[str, Any]:
        schema = without_tokens()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return schema | {"security": [{"token": []}]}

    app.openapi = openapi  # type: ignore[method-assign]

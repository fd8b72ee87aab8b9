"""The web application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse, RedirectResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from service.api import errors, jobs, workloads
from service.api.metrics import Metrics
from service.core.writer import Writer
from service.storage.database import Database

DESCRIPTION = """
Learns which of NCCL's algorithms and protocols is fastest for each collective and message size.

1. Ask `POST /v1/decisions` for an action for each collective and size.
2. Run those actions, the same on every rank, for some steps.
3. Send what you measured to `POST /v1/rewards`, and repeat.

Sizes are in bytes, times in microseconds and bandwidths in GB/s, all as nccl-tests prints them.
"""


def create_app(database: Database) -> FastAPI:
    """The application closes `database` when it shuts down."""
    writer, metrics = Writer(database), Metrics()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await writer.close()
        database.close()

    app = FastAPI(
        title="nccl-tuner",
        version=version("nccl-tuner"),
        description=DESCRIPTION,
        lifespan=lifespan,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    errors.install(app)
    app.include_router(jobs.routes(writer, metrics))
    app.include_router(workloads.routes(writer))

    @app.get("/healthz", tags=["monitoring"], responses=errors.documented(503))
    def health() -> dict[str, str]:
        """200 while the database can be read."""
        with database.read() as store:
            store.workloads(name=None, after="", limit=1)
        return {"status": "ok"}

    @app.get("/metrics", tags=["monitoring"], response_class=PlainTextResponse)
    async def prometheus_metrics() -> Response:
        """Counters since the process started, in Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")

    return app

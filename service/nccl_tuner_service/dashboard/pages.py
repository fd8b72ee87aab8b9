"""The dashboard's routes. Each page is queried and drawn in the reader."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import HTMLResponse

from nccl_tuner.replies import Detail
from nccl_tuner_offline.reports.blocks import Block, Chart
from nccl_tuner_service.api import queries
from nccl_tuner_service.api.bodies import Name, Text
from nccl_tuner_service.core.reader import Reader
from nccl_tuner_service.dashboard import overview, workload
from nccl_tuner_service.storage.store import Store

PageNumber = Annotated[int, Query(ge=0, le=10**6)]

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}


def routes(reader: Reader) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/")
    async def overview_page(request: Request, name: Text = "", page: PageNumber = 0) -> Response:
        url = str(request.base_url).rstrip("/")
        return HTMLResponse(await reader.run(_overview_html, url, name, page), headers=_HEADERS)

    @router.get("/workloads/{workload_id}")
    async def workload_page(workload_id: Name) -> Response:
        return HTMLResponse(await reader.run(_workload_html, workload_id), headers=_HEADERS)

    return router


def warm_up() -> None:
    """The first chart takes a second, to load Matplotlib and its fonts."""
    _html("", [Chart("", "size", "", {"default": {1: 1.0, 2: 2.0}})])


def _overview_html(store: Store, url: str, name: str, page: int) -> str:
    return _html("Workloads", list(overview.blocks(store, url, name, page)))


def _workload_html(store: Store, workload_id: str) -> str:
    detail = Detail(queries.detail(store, workload_id).model_dump(mode="json"))
    return _html(detail.name, list(workload.blocks(store, detail)))


def _html(title: str, blocks: Sequence[Block]) -> str:
    from nccl_tuner_offline.reports.page import html  # Only the reader's process needs Matplotlib.

    return html(title, blocks)

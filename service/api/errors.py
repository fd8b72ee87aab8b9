"""Every refusal is JSON with a one-line `message`."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from service.api.replies import Error, Problem
from tuner.errors import InvalidInputError, KeyConflictError, NotFoundError, TunerError, UnavailableError

MAX_BODY_BYTES = 2**21
BODY_SECONDS = 30  # A caller that stalls must not keep its share of the room for calls.

_MEANINGS = {
    401: "The token is missing or wrong.",
    403: "This needs the admin token. Or, with no tokens set, the call came from another site.",
    404: "There is no such workload or key.",
    409: "The key was already answered for different requests.",
    413: "The body is over 2 MiB.",
    422: "The request is malformed. Nothing changed.",
    503: "The service is overloaded, or cannot use its database. Retry.",
}

logger = logging.getLogger("nccl-tuner")


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Error, "description": _MEANINGS[status]} for status in statuses}


class _JsonRequest(Request):
    """Has a size limit, and a parser that says where it stopped and refuses text that is not Unicode."""

    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            if self.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
                raise HTTPException(422, "Content-Type: must be application/json")
            body = bytearray()
            try:
                async with asyncio.timeout(BODY_SECONDS):
                    async for chunk in self.stream():
                        body += chunk
                        if len(body) > MAX_BODY_BYTES:
                            raise HTTPException(413, f"body: must be at most {MAX_BODY_BYTES} bytes")
            except (TimeoutError, ClientDisconnect):
                raise HTTPException(408, f"body: did not arrive within {BODY_SECONDS} s") from None
            self._body = bytes(body)
        return self._body

    async def json(self) -> Any:
        try:
            return from_json((await self.body()).removeprefix(b"\xef\xbb\xbf"))
        except ValueError as error:
            raise HTTPException(422, f"body: invalid JSON: {error}") from None


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            return await handler(_JsonRequest(request.scope, request.receive))

        return handle


def install(app: FastAPI) -> None:
    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        problems = [Problem(loc=e["loc"], msg=e["msg"].removeprefix("Value error, ")) for e in error.errors()[:20]]
        message = "; ".join(f"{_field(problem.loc)}: {problem.msg}" for problem in problems[:3])
        return _reply(422, Error(message=message, detail=problems))

    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> Response:
        return refusal(error)

    @app.exception_handler(NotFoundError)
    @app.exception_handler(KeyConflictError)
    @app.exception_handler(InvalidInputError)
    async def declined(_: Request, error: TunerError) -> Response:
        return _reply({NotFoundError: 404, KeyConflictError: 409}.get(type(error), 422), Error(message=str(error)))

    @app.exception_handler(UnavailableError)
    async def unavailable(_: Request, error: UnavailableError) -> Response:
        logger.error("%s", error)
        return _reply(503, Error(message=str(error)), {"Retry-After": "1"})


def refusal(error: HTTPException) -> Response:
    return _reply(error.status_code, Error(message=error.detail), error.headers)


def _field(location: list[str | int]) -> str:
    """`requests[0].size_bytes`. The first part only says body, query or path."""
    parts = [f"[{part}]" if isinstance(part, int) else f".{part!r:.60}".replace("'", "") for part in location]
    return "".join(parts[1:] or parts).lstrip(".")


def _reply(status: int, error: Error, headers: Mapping[str, str] | None = None) -> Response:
    return JSONResponse(error.model_dump(), status, headers)

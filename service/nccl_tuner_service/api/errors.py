"""Every refusal is JSON with a one-line `message`."""

import logging
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from nccl_tuner.errors import KeyConflictError, NotFoundError, TunerError, UnavailableError
from nccl_tuner_service.api.replies import Error, Problem

REFUSED = (RequestValidationError, HTTPException, TunerError)

_STATUSES: dict[type, int] = {NotFoundError: 404, KeyConflictError: 409}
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


def install(app: FastAPI) -> None:
    async def handle(_: Request, error: Exception) -> Response:
        return refusal(error)

    for kind in REFUSED:
        app.add_exception_handler(kind, handle)


def refusal(error: Exception) -> Response:
    match error:
        case RequestValidationError():
            found = error.errors()[:20]
            problems = [Problem(loc=e["loc"], msg=e["msg"].removeprefix("Value error, ")) for e in found]
            message = "; ".join(f"{_field(problem.loc)}: {problem.msg}" for problem in problems[:3])
            return _reply(422, Error(message=message, detail=problems))
        case HTTPException():
            return _reply(error.status_code, Error(message=error.detail), error.headers)
        case UnavailableError():
            logger.error("%s", error)
            return _reply(503, Error(message=str(error)))
    return _reply(_STATUSES.get(type(error), 422), Error(message=str(error)))


def _field(location: list[str | int]) -> str:
    """`requests[0].size_bytes`. The first part only says body, query or path."""
    parts = [f"[{part}]" if isinstance(part, int) else f".{part!r:.60}".replace("'", "") for part in location]
    return "".join(parts[1:] or parts).lstrip(".")


def _reply(status: int, error: Error, headers: Mapping[str, str] | None = None) -> Response:
    return JSONResponse(error.model_dump(), status, {"Retry-After": "1"} if status == 503 else headers)

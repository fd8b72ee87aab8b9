"""Every refusal is JSON with a one-line `message`."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from nccl_tuner.errors import KeyConflictError, NotFoundError, TunerError, UnavailableError
from nccl_tuner_service.api.replies import Error, Problem
from nccl_tuner_service.logs import logger

REFUSALS = (RequestValidationError, HTTPException, TunerError)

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

_RETRY_AFTER_SECONDS = 1
_MAX_PROBLEMS = 20
_MAX_PROBLEMS_IN_MESSAGE = 3
_MAX_FIELD_CHARACTERS = 60


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Error, "description": _MEANINGS[status]} for status in statuses}


def install(app: FastAPI) -> None:
    async def handle(_: Request, error: Exception) -> Response:
        return refusal(error)

    for error_type in REFUSALS:
        app.add_exception_handler(error_type, handle)


def refusal(error: Exception) -> Response:
    match error:
        case RequestValidationError():
            return _reply(422, _malformed(error))
        case HTTPException():
            return _reply(error.status_code, Error(message=error.detail), error.headers)
        case UnavailableError():
            logger.error("%s", error)
            return _reply(503, Error(message=str(error)))
    return _reply(_STATUSES.get(type(error), 422), Error(message=str(error)))


def _malformed(error: RequestValidationError) -> Error:
    problems = [
        Problem(loc=problem["loc"], msg=problem["msg"].removeprefix("Value error, "))
        for problem in error.errors()[:_MAX_PROBLEMS]
    ]
    lines = [f"{_field_path(problem.loc)}: {problem.msg}" for problem in problems[:_MAX_PROBLEMS_IN_MESSAGE]]
    return Error(message="; ".join(lines), detail=problems)


def _field_path(location: list[str | int]) -> str:
    """Such as `requests[0].size_bytes`."""
    path = ""
    # The first part only says body, query or path, so it is shown only if it stands alone.
    for part in location[1:] or location:
        if isinstance(part, int):
            path += f"[{part}]"
        else:
            # An unknown field's name is the caller's own text, and must not break the line.
            escaped = repr(part)[:_MAX_FIELD_CHARACTERS]
            path += "." + escaped.replace("'", "")
    return path.lstrip(".")


def _reply(status: int, error: Error, headers: Mapping[str, str] | None = None) -> Response:
    if status == 503:
        headers = {"Retry-After": str(_RETRY_AFTER_SECONDS)}
    return JSONResponse(error.model_dump(), status, headers)

"""How a request's body becomes a model: by FastAPI, or for the routes that jobs call, by a shorter way."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from nccl_tuner_service.api.errors import REFUSED, refusal

MAX_BODY_BYTES = 2**21
BODY_SECONDS = 30  # A caller that stalls must not keep its share of the room for calls.


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            return await handler(_JsonRequest(request.scope, request.receive))

        return handle


class Shortcut:
    """Calls a router's endpoints, which take only `body`, without FastAPI's middleware and dependency solver.

    Those cost more than a decision does. The router is still part of the application, which documents it.
    """

    def __init__(self, app: ASGIApp, router: APIRouter) -> None:
        self._app = app
        self._endpoints = {route.path: route.endpoint for route in router.routes if isinstance(route, APIRoute)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or not (endpoint := self._endpoints.get(scope["path"])):
            await self._app(scope, receive, send)
            return
        try:
            response = await endpoint(_validated(endpoint.__annotations__["body"], await _read(scope, receive)))
        except REFUSED as error:
            response = refusal(error)
        await response(scope, receive, send)


class _JsonRequest(Request):
    """Has a size limit, and a parser that says where it stopped and refuses text that is not Unicode."""

    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            self._body = await _read(self.scope, self.receive)
        return self._body

    async def json(self) -> Any:
        try:
            return from_json(await self.body())
        except ValueError as error:
            raise HTTPException(422, f"body: Invalid JSON: {error}") from None


def check_length(length: int) -> None:
    if length > MAX_BODY_BYTES:
        raise HTTPException(413, f"body: must be at most {MAX_BODY_BYTES} bytes")


def _validated(model: type[BaseModel], body: bytes) -> BaseModel:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        problems = error.errors(include_input=False, include_url=False)
        raise RequestValidationError([problem | {"loc": ("body", *problem["loc"])} for problem in problems]) from None


async def _read(scope: Scope, receive: Receive) -> bytes:
    content_type = next((value for name, value in scope["headers"] if name == b"content-type"), b"")
    if content_type.partition(b";")[0].strip().lower() != b"application/json":
        raise HTTPException(422, "Content-Type: must be application/json")
    body, more = bytearray(), True
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while more:
                if (message := await receive())["type"] == "http.disconnect":
                    raise TimeoutError
                body += message["body"]
                more = message.get("more_body", False)
                check_length(len(body))
    except TimeoutError:
        raise HTTPException(408, f"body: did not arrive within {BODY_SECONDS} s") from None
    return bytes(body).removeprefix(b"\xef\xbb\xbf")

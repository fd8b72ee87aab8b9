"""Reads a request's body, which must be JSON, of bounded size, and prompt."""

import asyncio
import codecs
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

MAX_BODY_BYTES = 2 * 2**20
BODY_SECONDS = 30  # A caller that stalls must not keep its share of the room for calls.


class JsonRoute(APIRoute):
    """Has FastAPI read bodies through `read_body`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            return await handler(_JsonRequest(request.scope, request.receive))

        return handle


class _JsonRequest(Request):
    """Has a size limit, and a parser that says where it stopped and refuses text that is not Unicode."""

    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            self._body = await read_body(self.scope, self.receive)
        return self._body

    async def json(self) -> Any:
        try:
            return from_json(await self.body())
        except ValueError as error:
            raise HTTPException(422, f"body: Invalid JSON: {error}") from None


def check_length(length: int) -> None:
    if length > MAX_BODY_BYTES:
        raise HTTPException(413, f"body: must be at most {MAX_BODY_BYTES} bytes")


async def read_body(scope: Scope, receive: Receive) -> bytes:
    content_type = next((value for name, value in scope["headers"] if name == b"content-type"), b"")
    media_type, _, _ = content_type.partition(b";")
    if media_type.strip().lower() != b"application/json":
        raise HTTPException(422, "Content-Type: must be application/json")
    try:
        async with asyncio.timeout(BODY_SECONDS):
            body = await _receive_all(receive)
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"body: did not arrive within {BODY_SECONDS} s") from None
    return body.removeprefix(codecs.BOM_UTF8)


async def _receive_all(receive: Receive) -> bytes:
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        body += message["body"]
        check_length(len(body))
        if not message.get("more_body", False):
            return bytes(body)

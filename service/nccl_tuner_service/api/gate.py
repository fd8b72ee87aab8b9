"""What every request passes first: who may call, and whether there is room. It is plain ASGI, for speed."""

import asyncio
import time

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nccl_tuner.access import Tokens
from nccl_tuner_service.api.authorisation import Authoriser
from nccl_tuner_service.api.errors import refusal
from nccl_tuner_service.api.intake import MAX_BODY_BYTES, check_length
from nccl_tuner_service.api.metrics import Metrics

# Calls under way are charged their body and a fixed sum, so memory is bounded whether they are many or large.
BUDGET_BYTES = 24 * 2**20
CALL_BYTES = 12 * 2**10

_OPEN_PATHS = frozenset(("/healthz", "/docs", "/openapi.json"))
_URGENT_PATHS = frozenset(("/metrics", "/v1/controls"))  # These have some more room, to see an overload and act on it.


class Gate:
    def __init__(self, app: ASGIApp, tokens: Tokens, metrics: Metrics) -> None:
        self._app = app
        self._authoriser = Authoriser(tokens)
        self._metrics = metrics
        self._budget = _Budget()
        metrics.load.set_function(lambda: self._budget.used_bytes / BUDGET_BYTES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        started = time.perf_counter()
        exchange = _Exchange(scope["path"], receive, send, self._budget)
        app = self._app
        try:
            self._admit(scope, exchange)
        except HTTPException as error:
            app = refusal(error)

        try:
            await app(scope, exchange.receive_chunk if exchange.chunked else receive, exchange.send)
        except asyncio.CancelledError:  # uvicorn has waited long enough to shut down, and would send a 500.
            if exchange.status is None:
                response = refusal(HTTPException(503, "the service is shutting down"))
                await response(scope, receive, exchange.send)
        finally:
            self._budget.refund(exchange.charged_bytes)
            self._metrics.count_request(exchange.path, exchange.status or 500, time.perf_counter() - started)

    def _admit(self, scope: Scope, exchange: "_Exchange") -> None:
        if exchange.path in _OPEN_PATHS:
            return
        headers = dict(scope["headers"])
        self._authoriser.check(scope["method"], exchange.path, headers)
        body_bytes = int(headers.get(b"content-length", 0))
        check_length(body_bytes)
        exchange.charge(CALL_BYTES + body_bytes)
        exchange.chunked = b"transfer-encoding" in headers


class _Budget:
    """The room for calls under way."""

    def __init__(self) -> None:
        self.used_bytes = 0

    def charge(self, path: str, size_bytes: int) -> None:
        limit_bytes = BUDGET_BYTES + MAX_BODY_BYTES if path in _URGENT_PATHS else BUDGET_BYTES
        if self.used_bytes + size_bytes > limit_bytes:
            raise HTTPException(503, "the service is overloaded: try again shortly")
        self.used_bytes += size_bytes

    def refund(self, size_bytes: int) -> None:
        self.used_bytes -= size_bytes


class _Exchange:
    """One request and its response: what it has been charged, and which status it got."""

    def __init__(self, path: str, receive: Receive, send: Send, budget: _Budget) -> None:
        self.path = path
        self.status: int | None = None
        self.charged_bytes = 0
        self.chunked = False
        self._receive = receive
        self._send = send
        self._budget = budget

    def charge(self, size_bytes: int) -> None:
        self._budget.charge(self.path, size_bytes)
        self.charged_bytes += size_bytes

    async def receive_chunk(self) -> Message:
        """A chunked body does not declare its length, so it is charged as it arrives."""
        message = await self._receive()
        self.charge(len(message.get("body", b"")))
        return message

    async def send(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        await self._send(message)

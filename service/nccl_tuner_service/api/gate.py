"""What every request passes first: who may call, and whether there is room. It is plain ASGI, for speed."""

import asyncio
import base64
import binascii
import hashlib
import hmac
import re
import time

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nccl_tuner.access import JOB_ROUTES, Tokens
from nccl_tuner_service.api.errors import refusal
from nccl_tuner_service.api.intake import MAX_BODY_BYTES, check_length
from nccl_tuner_service.api.metrics import Metrics

# Calls under way are charged their body and a fixed sum, so memory is bounded whether they are many or large.
BUDGET_BYTES = 24 * 2**20
CALL_BYTES = 12 * 2**10

_OPEN = frozenset(("/healthz", "/docs", "/openapi.json"))
_FOR_JOBS = frozenset((*JOB_ROUTES, "/metrics"))
_URGENT = frozenset(("/metrics", "/v1/controls"))  # These have some more room, to see an overload and act on it.
_LOOPBACK = re.compile(rb"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)

Headers = dict[bytes, bytes]


class Gate:
    def __init__(self, app: ASGIApp, tokens: Tokens, metrics: Metrics) -> None:
        self._app, self._metrics, self._guarded = app, metrics, bool(tokens)
        self._job, self._admin = (_digest(token.encode()) if token else b"" for token in (tokens.job, tokens.admin))
        self._charged = 0
        metrics.load.set_function(lambda: self._charged / BUDGET_BYTES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status, charge, path = time.perf_counter(), 0, 0, scope["path"]

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        async def charged() -> Message:
            nonlocal charge
            message = await receive()
            charge += self._charge(path, len(message.get("body", b"")))
            return message

        app, chunked = self._app, False
        try:
            if path not in _OPEN:
                headers = dict(scope["headers"])
                self._authorise(path, headers) if self._guarded else _refuse_other_sites(scope["method"], headers)
                check_length(length := int(headers.get(b"content-length", 0)))
                charge, chunked = self._charge(path, CALL_BYTES + length), b"transfer-encoding" in headers
        except HTTPException as error:
            app = refusal(error)
        try:
            await app(scope, charged if chunked else receive, watched)
        except asyncio.CancelledError:  # uvicorn has waited long enough to shut down, and would send a 500.
            if not status:
                await refusal(HTTPException(503, "the service is shutting down"))(scope, receive, watched)
        finally:
            self._charged -= charge
            self._metrics.count_request(path, status or 500, time.perf_counter() - started)

    def _authorise(self, path: str, headers: Headers) -> None:
        # A browser resends Basic credentials for any site that asks, so they open only pages, which change nothing.
        is_page = path == "/" or path.startswith("/workloads/")
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if is_page and scheme.lower() == b"basic":
            token = _password(token)
        elif scheme.lower() != b"bearer":
            token = b""
        given = _digest(token.strip())
        is_admin, is_job = hmac.compare_digest(given, self._admin), hmac.compare_digest(given, self._job)
        if is_admin or (is_job and path in _FOR_JOBS):
            return
        if is_job and not is_page:
            raise HTTPException(403, "this needs the admin token, TUNER_ADMIN_TOKEN")
        needed = "TUNER_TOKEN" if path in _FOR_JOBS else "TUNER_ADMIN_TOKEN"
        challenge = {"WWW-Authenticate": 'Basic realm="nccl-tuner"' if is_page else "Bearer"}
        raise HTTPException(401, f"the token is missing or wrong: send the service's {needed}", challenge)

    def _charge(self, path: str, cost: int) -> int:
        if self._charged + cost > BUDGET_BYTES + MAX_BODY_BYTES * (path in _URGENT):
            raise HTTPException(503, "the service is overloaded: try again shortly")
        self._charged += cost
        return cost


def _refuse_other_sites(method: str, headers: Headers) -> None:
    """With no token, only the browser stands between any web page and this port."""
    host = headers.get(b"host", b"localhost")
    if not _LOOPBACK.fullmatch(host):
        raise HTTPException(403, "Host: without tokens, the service answers only to localhost")
    if method != "GET":
        if headers.get(b"origin", b"http://" + host) != b"http://" + host:
            raise HTTPException(403, "Origin: without tokens, other sites may not call the service")
        if not headers.get(b"content-type", b"application/json").lower().startswith(b"application/json"):
            raise HTTPException(422, "Content-Type: must be application/json")


def _digest(token: bytes) -> bytes:
    """Digests have one length, so comparing them gives away nothing of a token's."""
    return hashlib.sha256(token).digest()


def _password(credentials: bytes) -> bytes:
    try:
        return base64.b64decode(credentials).partition(b":")[2]
    except binascii.Error:
        return b""

"""HTTP for the client: kept connections, timeouts and retries, on the standard library alone."""

import os
import random
import ssl
import time
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection, InvalidURL
from urllib.parse import quote, urlsplit

from nccl_tuner.errors import InvalidInputError, UnavailableError

MAX_IDLE_CONNECTIONS = 16
BACKOFF_SECONDS = 0.1
RETRIED_STATUSES = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)

_PATH_PUNCTUATION = "/%:@!$&'()*+,;="
_jitter = random.SystemRandom()  # Ranks that share a seed must not retry in step, nor lose draws from that seed.


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes


@dataclass(frozen=True)
class _Idle:
    """A connection between two calls, and the process that opened it."""

    connection: HTTPConnection
    process_id: int


class Transport:
    """Sends requests to one service. Threads may share it, and a forked child may go on using it.

    A call takes a connection out of `_idle` and has it to itself until it puts it back. A deque does both atomically,
    so there is no lock that a fork could leave held.
    """

    def __init__(self, url: str, timeout: float, retries: int) -> None:
        if not url.startswith(("http://", "https://")):
            raise InvalidInputError(f"the service's URL must start with http:// or https://, not {url!r}")
        if timeout <= 0:
            raise InvalidInputError(f"the timeout must be over 0 seconds, not {timeout}")
        self._url = url
        self._timeout = timeout
        self._retries = retries
        self._tls = ssl.create_default_context() if url.startswith("https://") else None
        self._idle: deque[_Idle] = deque()
        weakref.finalize(self, _close_all, self._idle)

    def close(self) -> None:
        """Close the idle connections. A later request opens a new one."""
        _close_all(self._idle)

    def request(self, method: str, path: str, body: bytes | None, headers: Mapping[str, str]) -> Response:
        """The first response that is not worth retrying, or else the last. Redirects are not followed."""
        for attempt in range(self._retries):
            with suppress(UnavailableError):
                response = self._attempt(method, path, body, headers)
                if response.status not in RETRIED_STATUSES:
                    return response
            self._back_off(attempt)
        return self._attempt(method, path, body, headers)

    def _back_off(self, attempt: int) -> None:
        """The first retry is immediate. Then the pause doubles, up to the timeout."""
        if attempt > 0:
            seconds = BACKOFF_SECONDS * (2**attempt + _jitter.random())
            time.sleep(min(seconds, self._timeout))

    def _attempt(self, method: str, path: str, body: bytes | None, headers: Mapping[str, str]) -> Response:
        connection = self._take_idle() or self._new_connection()
        prefix = quote(urlsplit(self._url).path, safe=_PATH_PUNCTUATION)
        try:
            response = _exchange(connection, method, prefix + path, body, headers)
        except (OSError, HTTPException) as error:
            connection.close()
            raise UnavailableError(f"no answer from {self._url}: {str(error).strip()}") from error
        except BaseException:
            connection.close()
            raise
        self._keep(connection)
        return response

    def _new_connection(self) -> HTTPConnection:
        """It connects when it is first used."""
        try:
            parts = urlsplit(self._url)
            if not parts.hostname:
                raise InvalidURL("it has no host")
            host = parts.hostname.encode("idna").decode()
            if self._tls:
                port = HTTPSConnection.default_port if parts.port is None else parts.port
                return HTTPSConnection(host, port, timeout=self._timeout, context=self._tls)
            port = HTTPConnection.default_port if parts.port is None else parts.port
            return HTTPConnection(host, port, timeout=self._timeout)
        except (ValueError, InvalidURL) as error:
            raise InvalidInputError(f"{self._url!r} is not a valid URL") from error

    def _take_idle(self) -> HTTPConnection | None:
        while True:
            try:
                idle = self._idle.pop()
            except IndexError:
                return None
            # After a fork the socket is still the parent's. Closing the child's copy sends nothing.
            if idle.process_id == os.getpid() and _is_open(idle.connection):
                return idle.connection
            idle.connection.close()

    def _keep(self, connection: HTTPConnection) -> None:
        if connection.sock is not None and len(self._idle) < MAX_IDLE_CONNECTIONS:
            self._idle.append(_Idle(connection, os.getpid()))
        else:
            connection.close()


def _exchange(
    connection: HTTPConnection, method: str, path: str, body: bytes | None, headers: Mapping[str, str]
) -> Response:
    if connection.sock is None:
        connection.connect()
    # A server may refuse a large body and hang up before it has all been sent. Its answer can still be read.
    with suppress(BrokenPipeError, ConnectionResetError):
        connection.request(method, path, body, headers)
    with connection.getresponse() as response:
        return Response(response.status, response.read())


def _is_open(connection: HTTPConnection) -> bool:
    """A server says nothing between calls, so anything to read means that it has hung up."""
    connection.sock.settimeout(0)
    try:
        connection.sock.recv(1)
    except (BlockingIOError, ssl.SSLWantReadError):
        connection.sock.settimeout(connection.timeout)
        return True
    except OSError:
        return False
    return False


def _close_all(idle: deque[_Idle]) -> None:
    with suppress(IndexError):
        while True:
            idle.pop().connection.close()

"""Runs the application on a port."""

import ipaddress
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from nccl_tuner.access import Tokens
from nccl_tuner.errors import InvalidInputError, UnavailableError
from nccl_tuner_service.api.app import create_app
from nccl_tuner_service.core.reader import ProcessReader, Reader
from nccl_tuner_service.dashboard import pages as dashboard
from nccl_tuner_service.limits import KEEP_DAYS, MAX_WORKLOADS
from nccl_tuner_service.storage.database import Database

NO_TOKENS = Tokens()

# Longer than a typical epoch, so that a job's connection is still there when it reports.
KEEP_ALIVE_SECONDS = 600
DRAIN_SECONDS = 2
BACKLOG_CONNECTIONS = 2048


class Server:
    """Takes the port and opens the database at once, so that either failure is one clear error.

    With `reads_apart`, pages and inspections are made in a second process, where they cannot hold up jobs.
    """

    def __init__(
        self,
        db: str,
        host: str = "127.0.0.1",
        port: int = 0,
        tokens: Tokens = NO_TOKENS,
        keep_days: float = KEEP_DAYS,
        max_workloads: int = MAX_WORKLOADS,
        reads_apart: bool = False,
    ) -> None:
        self._socket = _listen(host, port, has_tokens=bool(tokens))
        try:
            self.database = Database(db)
        except BaseException:
            self._socket.close()
            raise
        self.url = _url_of(self._socket)

        reader = ProcessReader(self.database, dashboard.warm_up) if reads_apart else Reader(self.database)
        app = create_app(self.database, reader, dashboard.routes(reader), tokens, keep_days, max_workloads)
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)

    def run(self) -> None:
        """Serve until SIGINT or SIGTERM, then finish the calls under way."""
        self._uvicorn.run([self._socket])

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    @contextmanager
    def in_background(self) -> Iterator[str]:
        """Serve from a thread, and give the URL."""
        thread = threading.Thread(target=self.run, name="server")
        thread.start()
        try:
            yield self.url
        finally:
            self.stop()
            thread.join()


def _listen(host: str, port: int, has_tokens: bool) -> socket.socket:
    try:
        candidates = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InvalidInputError(f"--host {host!r} is not an address or a known name") from None
    family, *_, address = min(candidates)  # IPv4 sorts first.
    ip, *_ = address

    if not has_tokens and not ipaddress.ip_address(ip).is_loopback:
        raise InvalidInputError(
            f"refusing to listen on {host!r}: set TUNER_TOKEN and TUNER_ADMIN_TOKEN, or use only loopback"
        )
    try:
        return socket.create_server((ip, port), family=family, backlog=BACKLOG_CONNECTIONS)
    except OSError as error:
        raise UnavailableError(f"cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}") from error


def _url_of(listener: socket.socket) -> str:
    ip, port, *_ = listener.getsockname()
    if listener.family == socket.AF_INET6:
        return f"http://[{ip}]:{port}"
    return f"http://{ip}:{port}"

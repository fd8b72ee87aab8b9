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


class Server:
    """Takes the port and opens the database at once, so that either failure is one clear error."""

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
        self._socket = _listen(host, port, guarded=bool(tokens))
        try:
            self.database = Database(db)
        except BaseException:
            self._socket.close()
            raise
        address, port = self._socket.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        reader = ProcessReader(self.database, dashboard.warm_up) if reads_apart else Reader(self.database)
        config = uvicorn.Config(
            create_app(self.database, reader, dashboard.routes(reader), tokens, keep_days, max_workloads),
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            ws="none",
            # Longer than a typical epoch, so that a job's connection is still there when it reports.
            timeout_keep_alive=600,
            timeout_graceful_shutdown=2,
        )
        self._uvicorn = uvicorn.Server(config)

    def run(self) -> None:
        """Serve until SIGINT or SIGTERM, then finish the calls under way."""
        self._uvicorn.run([self._socket])

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    @contextmanager
    def in_background(self) -> Iterator[str]:
        thread = threading.Thread(target=self.run, name="server")
        thread.start()
        try:
            yield self.url
        finally:
            self.stop()
            thread.join()


def _listen(host: str, port: int, guarded: bool) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError):
        raise InvalidInputError(f"--host {host!r} is not an address or a known name") from None
    if not guarded and not ipaddress.ip_address(address[0]).is_loopback:
        raise InvalidInputError(
            f"refusing to listen on {host!r}: set TUNER_TOKEN and TUNER_ADMIN_TOKEN, or use only loopback"
        )
    try:
        return socket.create_server(address[:2], family=family, backlog=2048)
    except OSError as error:
        raise UnavailableError(f"cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}") from error

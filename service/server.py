"""Runs the application on a port."""

import ipaddress
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from service.api.app import create_app
from service.storage.database import Database
from tuner.errors import InvalidInputError, UnavailableError


class Server:
    """Takes the port and opens the database at once, so that either failure is one clear error."""

    def __init__(self, db: str, host: str = "127.0.0.1", port: int = 0) -> None:
        self._socket = _listen(host, port)
        try:
            self.database = Database(db)
        except BaseException:
            self._socket.close()
            raise
        address, port = self._socket.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        config = uvicorn.Config(
            create_app(self.database),
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            # Longer than a typical epoch, so that a job's connection is still there when it reports.
            timeout_keep_alive=600,
            timeout_graceful_shutdown=4,
        )
        self._uvicorn = uvicorn.Server(config)

    def run(self) -> None:
        """Serve until SIGINT or SIGTERM, then finish the calls under way."""
        self._uvicorn.run([self._socket])

    @contextmanager
    def in_background(self) -> Iterator[str]:
        thread = threading.Thread(target=self.run, name="server")
        thread.start()
        try:
            yield self.url
        finally:
            self._uvicorn.should_exit = True
            thread.join()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError):
        raise InvalidInputError(f"--host {host!r} is not an address or a known name") from None
    if not ipaddress.ip_address(address[0]).is_loopback:
        raise InvalidInputError(f"refusing to listen on {host!r}: without authentication, only loopback is safe")
    try:
        return socket.create_server(address[:2], family=family, backlog=2048)
    except OSError as error:
        raise UnavailableError(f"cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}") from error

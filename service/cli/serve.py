"""`nccl-tuner serve`."""

import gc
from typing import Annotated

from typer import Option


def serve(
    db: Annotated[str, Option(envvar="TUNER_DB", help="A SQLite file on a local disk, or its URL.")] = "nccl-tuner.db",
    host: Annotated[str, Option(envvar="TUNER_HOST", help="A loopback address.")] = "127.0.0.1",
    port: Annotated[int, Option(envvar="TUNER_PORT", min=0, max=65535, help="0 takes any free port.")] = 8000,
) -> None:
    """Run the service."""
    from service.server import Server

    server = Server(db, host, port)
    # Full collections would otherwise walk every imported module, and stall all callers while they do.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
    print(f"Serving {server.database.path} at {server.url} (API docs at {server.url}/docs)", flush=True)
    server.run()

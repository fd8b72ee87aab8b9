"""`nccl-tuner serve`, and the commands that work on its database directly."""

import gc
import os
import signal
from typing import Annotated

from typer import Argument, Option

from nccl_tuner.access import Tokens
from nccl_tuner_service.cli.display import progress
from nccl_tuner_service.limits import EXPIRY_DAYS, KEEP_DAYS, MAX_WORKLOADS

DEFAULT_DB = "nccl-tuner.db"
_GC_THRESHOLDS = (20_000, 20, 100)  # Allocations before a young collection; collections before each older one.
_COPY_NICENESS = 10

Db = Annotated[str, Option(envvar="TUNER_DB", help="A SQLite file on a local disk, or a postgresql:// URL.")]


def serve(
    db: Db = DEFAULT_DB,
    host: Annotated[str, Option(envvar="TUNER_HOST", help="Beyond loopback, it needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(envvar="TUNER_PORT", min=0, max=65535, help="0 takes any free port.")] = 8000,
    keep_days: Annotated[
        int, Option(envvar="TUNER_KEEP_DAYS", min=EXPIRY_DAYS, max=10_000, help="How long the log is kept.")
    ] = KEEP_DAYS,
    max_workloads: Annotated[int, Option(envvar="TUNER_MAX_WORKLOADS", min=1)] = MAX_WORKLOADS,
) -> None:
    """Run the service. Its tokens come from TUNER_TOKEN, for jobs, and TUNER_ADMIN_TOKEN."""
    from nccl_tuner_service import logs
    from nccl_tuner_service.server import Server

    logs.configure()
    server = Server(db, host, port, Tokens.from_environment(), keep_days, max_workloads, reads_apart=True)
    # Full collections would otherwise walk every imported module, and stall all callers while they do.
    gc.freeze()
    gc.set_threshold(*_GC_THRESHOLDS)
    for stop_signal in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises them again once it has drained.
        signal.signal(stop_signal, lambda *_: server.stop())
    print(f"Serving at {server.url} from {server.database.location}", flush=True)
    server.run()


def backup(file: Annotated[str, Argument(help="A new SQLite file.")], db: Db = DEFAULT_DB) -> None:
    """Save the database as it is at one moment. The service may be running."""
    copy(to=file, db=db)


def restore(file: Annotated[str, Argument(help="A backup.")], db: Db = DEFAULT_DB) -> None:
    """Put a backup into a new file, or an empty PostgreSQL database."""
    copy(to=db, db=file)


def copy(
    to: Annotated[str, Argument(help="An empty PostgreSQL database, or a new file.")], db: Db = DEFAULT_DB
) -> None:
    """Copy the database, as when moving from SQLite to PostgreSQL."""
    os.nice(_COPY_NICENESS)  # A service on this machine has jobs waiting for it.
    from nccl_tuner_service.storage.location import locate
    from nccl_tuner_service.storage.transfer import transfer

    with progress("Copying", None) as advance:
        transfer(db, to, advance)
    print(f"Copied {locate(db)} to {locate(to)}.")

"""A real PostgreSQL server of the tests' own."""

import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from tests.support import free_port


class Postgres:
    def __init__(self, programs, folder):
        self.programs, self.folder, self.port, self.numbers = programs, folder, free_port(), itertools.count()
        self.user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self.user:
            shutil.chown(folder, self.user)
        self.run("initdb", "--username=tuner", "--auth=trust", "--no-sync", "--encoding=UTF8")

    def run(self, program, *arguments):
        command = [self.programs / program, "-D", self.folder / "data", *arguments]
        subprocess.run(command, user=self.user, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        self.run("pg_ctl", "start", "-l", self.folder / "log", "-o", f"-h 127.0.0.1 -p {self.port} -k {self.folder}")

    def crash(self):
        self.run("pg_ctl", "stop", "--mode=immediate")

    def new_database(self):
        server, name = f"postgresql://tuner:hunter2@127.0.0.1:{self.port}", f"db{next(self.numbers)}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"


@contextmanager
def running():
    found = [*Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), *filter(None, [shutil.which("pg_ctl")])]
    if not found:
        pytest.skip("needs PostgreSQL's server programs")
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(found[-1]).parent, Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.crash()

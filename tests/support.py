"""Ways to reach the product as its users do."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import urllib3

ROOT = Path(__file__).parents[1]
COMMAND = str(Path(sys.executable).with_name("nccl-tuner"))
MIB = 2**20
SHARED = ROOT.parent / "shared" / "data"
"""What others measured on real GPUs. It is not part of the project."""


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs the measurements in {name}")
    return SHARED / name


def measured_table(name):
    return shared_file(f"tables/{name}.csv")


def cli(*arguments, **options):
    return subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)


def printed(*arguments, **options):
    result = cli(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def rendered(url, folder, *options):
    """The page's DOM once Chromium has loaded it."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    quiet = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
    flags = [f"--{flag}" for flag in quiet.split()] + ["--no-sandbox"] * (os.geteuid() == 0)
    command = [chromium, "--headless", *flags, f"--user-data-dir={folder}/browser", *options, "--dump-dom", url]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


def children(process):
    return [
        int(pid) for task in Path(f"/proc/{process.pid}/task").glob("*/children") for pid in task.read_text().split()
    ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def torchrun(ranks, *arguments):
    """The command and the environment for a job on this machine."""
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", f"--nproc-per-node={ranks}"
    env = {name: value for name, value in os.environ.items() if not name.startswith(("NCCL_", "TUNER_"))}
    return [sys.executable, *launcher, *map(str, arguments)], env | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def http(method, url, body=None, content_type="application/json", headers=None):
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    with urllib3.PoolManager(retries=False, timeout=60) as pool:
        return pool.request(method, url, body=data, headers={"Content-Type": content_type} | (headers or {}))


@contextmanager
def serving(db, port=0, **options):
    """`nccl-tuner serve` in its own process, which is killed without warning at the end."""
    with subprocess.Popen(
        [COMMAND, "serve", "--db", db, "--port", str(port)], stdout=subprocess.PIPE, text=True, **options
    ) as process:
        try:
            yield process, re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.kill()

import os
import subprocess
import sys
from pathlib import Path

import pytest

from nccl_tuner import Workload
from nccl_tuner_service.storage.database import Database
from tests.support import ROOT, free_port, torchrun


def test_the_http_example_learns_between_launches_and_reports_wrong_data(url, client, workload):
    nccl_tests = """
        case $NCCL_ALGO/$NCCL_PROTO in
            ring/simple) echo '# Out of bounds values : 12 FAILED'; exit 1;;
            tree/simple) echo '# Avg bus bandwidth    : 150.5 ';;
            *) echo '# Avg bus bandwidth    : 100 ';;
        esac"""
    options = "--url", url, "--name", workload.name, "--ranks", "8", "--", "sh", "-c", nccl_tests
    subprocess.run([sys.executable, ROOT / "examples" / "http_only.py", *options], check=True)
    detail = client.inspect(Workload(workload.name, 1, 8))
    assert (detail["sizes"][0]["leader"], [rule["action"] for rule in detail["controls"]["failed"]]) == (
        "tree/simple",
        ["ring/simple"],
    )


def test_the_slurm_script_runs_the_ddp_example_and_keeps_the_database(tmp_path):
    """On one node and on gloo, with an `srun` that only runs its command."""
    pytest.importorskip("torch")
    (tmp_path / "srun").write_text('#!/bin/sh\nSLURM_NODEID=0 exec "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    Database(str(tmp_path / "kept.db")).close()
    before = (tmp_path / "kept.db").stat().st_ino
    env = torchrun(2)[1] | {
        "PATH": os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "CUDA_VISIBLE_DEVICES": "",
        "SLURM_JOB_ID": "1",
        "SLURM_NNODES": "1",
        "SLURM_GPUS_PER_NODE": "2",
        "SLURMD_NODENAME": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "TUNER_PORT": str(free_port()),
        "TUNER_DB": str(tmp_path / "kept.db"),
    }
    command = ["examples/slurm.sh", "--steps", "40", "--width", "8"]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert "trained for 40 steps" in done.stdout
    assert done.stderr.count("NCCL had not loaded the plugin") == 1
    assert (tmp_path / "kept.db").stat().st_ino != before
    Database(str(tmp_path / "kept.db")).close()

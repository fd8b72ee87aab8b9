"""Each import contract in `pyproject.toml` fails when it is broken."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

WRONG_IMPORTS = [
    ("nccl_tuner_offline.measurements", "nccl_tuner_service.records"),
    ("nccl_tuner.learning.policies", "nccl_tuner_offline.measurements"),
    ("nccl_tuner", "nccl_tuner.learning.policies"),
    ("nccl_tuner.torch", "nccl_tuner.learning.evidence"),
    ("nccl_tuner.client", "urllib3"),
    ("nccl_tuner.plugin.live", "numpy"),
    ("nccl_tuner.table", "torch"),
    ("nccl_tuner_offline.formats", "sqlalchemy"),
    ("nccl_tuner_service.server", "nccl_tuner_service.cli"),
    ("nccl_tuner_service.dashboard", "nccl_tuner_service.server"),
    ("nccl_tuner_service.api", "nccl_tuner_service.dashboard"),
    ("nccl_tuner_service.core", "nccl_tuner_service.api"),
    ("nccl_tuner_service.storage", "nccl_tuner_service.core"),
    ("nccl_tuner_offline.clusters", "nccl_tuner_offline.formats"),
    ("nccl_tuner_offline.simulation", "nccl_tuner_offline.reports"),
]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """What the import check says of a copy of the source that has all the wrong imports."""
    folder = tmp_path_factory.mktemp("source")
    for package in ("tuner/nccl_tuner", "simulators/nccl_tuner_offline", "service/nccl_tuner_service"):
        shutil.copytree(ROOT / package, folder / Path(package).name)
    for importer, imported in WRONG_IMPORTS:
        path = folder.joinpath(*importer.split("."))
        module = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        module.write_text(f"{module.read_text()}\nimport {imported}\n")

    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache", "--config", ROOT / "pyproject.toml"]
    env = os.environ | {"PYTHONPATH": str(folder), "COLUMNS": "200"}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True).stdout


def test_every_contract_can_be_broken(report):
    assert "Contracts: 0 kept" in report


@pytest.mark.parametrize(("importer", "imported"), WRONG_IMPORTS)
def test_a_wrong_import_is_named(report, importer, imported):
    assert f" {importer} -> {imported} (l." in report

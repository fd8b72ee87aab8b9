"""The two distributions agree, and the job's side needs nothing. `.ci/check-install` really installs them."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from nccl_tuner.plugin import library_path
from tests.support import ROOT

JOB_ROOT = ROOT / "tuner"
PACKAGE = JOB_ROOT / "nccl_tuner"
FULL = tomllib.loads((ROOT / "pyproject.toml").read_text())
JOB = tomllib.loads((JOB_ROOT / "pyproject.toml").read_text())


def plugin_build(project, folder):
    [extension] = project["tool"]["setuptools"]["ext-modules"]
    files = {key: {folder / name for name in extension[key]} for key in ("sources", "depends")}
    return extension | files


def imported_packages(module):
    for node in ast.walk(ast.parse(module.read_text(), feature_version=(3, 10))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def run_python(*arguments, folder=None):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


def test_the_version_is_the_same_everywhere():
    version = FULL["project"]["version"]
    assert JOB["project"]["version"] == version
    assert (ROOT / "CHANGELOG.md").read_text().startswith(f"# Changelog\n\n## {version}\n")
    assert f"image: nccl-tuner:{version}\n" in (ROOT / "docker" / "kubernetes.yaml").read_text()


def test_both_distributions_have_one_licence():
    assert JOB["project"]["license"] == FULL["project"]["license"]
    assert (JOB_ROOT / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()


def test_both_distributions_build_the_same_plugin_from_all_its_files():
    assert JOB["build-system"] == FULL["build-system"]
    build = plugin_build(JOB, JOB_ROOT)
    assert build == plugin_build(FULL, ROOT)
    assert build["sources"] == set(PACKAGE.glob("plugin/*.c"))
    assert build["depends"] == set(PACKAGE.glob("plugin/*.h"))


def test_the_jobs_side_imports_only_the_standard_library_and_the_hook_pytorch():
    """The import contracts can only forbid packages by name. This allows them by name."""
    assert JOB["project"]["dependencies"] == []
    for module in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("learning/**/*.py")):
        allowed = {"nccl_tuner", *sys.stdlib_module_names}
        if module.is_relative_to(PACKAGE / "torch"):
            allowed.add("torch")
        assert set(imported_packages(module)) <= allowed, module


def test_pytorch_is_loaded_only_for_the_hook():
    pytest.importorskip("torch")
    program = """
import sys
from nccl_tuner import *
print("torch" in sys.modules)
from nccl_tuner import Hook
print("torch" in sys.modules, Hook.__name__)
"""
    assert run_python("-c", program).stdout.splitlines() == ["False", "True Hook"]


def test_plugin_path_prints_the_library():
    done = run_python("-m", "nccl_tuner", "plugin-path")
    assert (done.returncode, done.stdout) == (0, f"{library_path()}\n")


def test_plugin_path_says_in_one_line_that_the_library_was_not_built(tmp_path):
    for module in [*PACKAGE.glob("*.py"), *PACKAGE.glob("plugin/*.py")]:
        copy = Path(tmp_path, module.relative_to(JOB_ROOT))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(module.read_bytes())
    done = run_python("-S", "-m", "nccl_tuner", "plugin-path", folder=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    [message] = done.stderr.splitlines()
    assert message.startswith("error: the NCCL plugin was not built")


@pytest.mark.parametrize("arguments", [[], ["serve"], ["plugin-path", "--all"]])
def test_a_wrong_command_gets_one_line(arguments):
    done = run_python("-m", "nccl_tuner", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    [message] = done.stderr.splitlines()
    assert message.startswith("error: ")
    assert message.endswith("see python -m nccl_tuner --help")

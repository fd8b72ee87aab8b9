"""The manual's examples run, its commands exist and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from nccl_tuner.client import DEFAULT_URL
from nccl_tuner_service.cli import app
from tests.support import ROOT, printed, serving

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

ALL_REDUCE_PERF = """
import os
from nccl_tuner_offline.clusters.builtin import CLUSTERS
from tests.offline.perf_logs import DEBUG, log
from nccl_tuner import Collective

forced = {name: os.environ[name] for name in ("NCCL_ALGO", "NCCL_PROTO") if name in os.environ}
timings = CLUSTERS["pcie"].timings(Collective.ALLREDUCE)
column = timings.actions.index("/".join(forced.values()).lower() or "default")
for name, value in forced.items():
    print(f"{DEBUG}{name} set by environment to {value}")
print(log(times={size: (round(t, 2),) * 2 for size, t in zip(timings.sizes, timings.times_us[:, column].tolist())}))
"""


def script(page):
    """A page's examples in order, as one shell would meet them."""
    blocks = re.findall(r"(<!-- not run: .+ -->\n)?```(sh|python)\n((?s:.*?))```", page.read_text())
    return "".join(code if kind == "sh" else f"python <<'END'\n{code}END\n" for skip, kind, code in blocks if not skip)


def anchors(page):
    return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in re.findall(r"#+ (.+)", page.read_text())}


@pytest.mark.parametrize("page", [*filter(script, PAGES)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    if "curl" in script(page) and not shutil.which("curl"):
        pytest.skip("needs curl")
    (stand_in := tmp_path / "all_reduce_perf").write_text(f"#!{sys.executable}{ALL_REDUCE_PERF}")
    stand_in.chmod(0o755)
    with serving(str(tmp_path / "nccl-tuner.db")) as (_, url):
        path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
        env = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "TUNER_URL": url}
        code = script(page).replace(DEFAULT_URL, url)
        if "status llama-70b" in page.read_text():  # These pages follow a job that has run.
            printed("simulate", "--url", url, "--workload", "llama-70b", "--rounds", 40)
        done = subprocess.run(["bash", "-euxo", "pipefail", "-c", code], cwd=tmp_path, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    for shown in re.findall(r"^# (\{.+)", code, re.MULTILINE):
        assert re.search(re.escape(shown).replace("…", '[^"]+'), done.stdout.decode())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_options_exist(page):
    commands = typer.main.get_command(app).commands
    for name, rest in re.findall(
        r"(?:^|[`(]|exec tuner )nccl-tuner ([a-z][a-z-]+)([^`|#)\n]*)", page.read_text(), re.M
    ):
        assert set(re.findall(r"--[a-z-]+", rest)) <= {option for p in commands[name].params for option in p.opts}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"

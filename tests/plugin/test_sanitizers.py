import os
import platform
import random
import subprocess

import pytest

from tests.plugin.host import HERE, compile_c
from tests.support import ROOT


@pytest.fixture(scope="module", params=["address,undefined", "thread"])
def stress(request, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("sanitized"), (f"-fsanitize={request.param}", "-fno-sanitize-recover=all")
    sources = sorted((ROOT / "tuner" / "nccl_tuner" / "plugin").glob("*.c"))
    plugin = compile_c(folder / "plugin.so", *flags, "-shared", "-fvisibility=hidden", "-Wl,-z,nodelete", *sources)
    program = compile_c(folder / "stress", *flags, HERE / "stress.c", HERE / "host.c")

    def stress(table=None):
        """How many calls were forced, how many were sampled, and how many communicators were refused."""
        env = os.environ | {"NCCL_TUNER_PLUGIN": str(plugin), "NCCL_PROFILER_PLUGIN": str(plugin)}
        if table is not None:
            (folder / "table").write_bytes(table)
            env["NCCL_TUNER_CONFIG_FILE"] = str(folder / "table")
        # Older sanitizers cannot cope with the address randomisation of newer kernels.
        fixed = ["setarch", platform.machine(), "-R"]
        fixed = fixed if subprocess.run([*fixed, "true"], capture_output=True).returncode == 0 else []
        done = subprocess.run([*fixed, program], env=env, capture_output=True, text=True, errors="replace", timeout=300)
        assert done.returncode == 0, done.stderr
        return [int(count) for count in done.stdout.split()]

    return stress


def test_live_mode_is_clean_under_threads(stress):
    forced, samples, refused = stress()
    assert min(forced, samples) >= 5000
    assert not refused


def test_fixed_mode_is_clean_on_good_and_mangled_files(stress):
    good = (
        b"\xef\xbb\xbf# c\r\nallreduce,0,-1,pat,simple,2,-1,-1,1,-1\r\nreduce,9,18446744073709551615,ring,ll128,0,2,16"
    )
    forced, _, refused = stress(good)
    assert forced > 1000
    assert not refused

    rng = random.Random(0)
    for _ in range(6):
        mangled = bytearray(good[: rng.randrange(20, len(good))] + b"x")
        mangled[rng.randrange(10, len(mangled))] = rng.choice(b',"\r\xff-9')
        assert stress(bytes(mangled)) == [0, 0, 80]

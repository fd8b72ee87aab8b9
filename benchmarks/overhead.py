"""What tuning costs a job: the plugin's lookup, `step()`, and the meetings. It needs PyTorch, and takes two minutes.

Four ranks take 100 ms a step against a real service. The stand-in NCCL runs ten sizes on each of three groups.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from nccl_tuner.plugin import library_path
from tests.plugin.host import HERE, Host, compile_c
from tests.support import ROOT, serving, torchrun

STEPS, WARM_UP, STEP_SECONDS = 800, 100, 0.1


def lookups(folder):
    program = compile_c(folder / "lookup", Path(__file__).with_name("lookup.c"))
    bounds = [round(1024 * 2 ** (22 * row / 200)) for row in range(201)]
    rows = [f"allreduce,{bounds[i]},{bounds[i + 1] - 1},tree,simple,0,2,16\n" for i in range(200)]
    (folder / "table").write_text("".join(rows))
    times = {}
    for mode in ("empty", "fixed", "live") * 5:
        env = os.environ | ({"NCCL_TUNER_CONFIG_FILE": str(folder / "table")} if mode == "fixed" else {})
        times.setdefault(mode, []).append(float(subprocess.check_output([program, library_path(), mode], env=env)))
    empty, fixed, live = map(statistics.median, times.values())
    print(
        f"lookup over an empty callback ({empty:.1f} ns): 200 rows +{fixed - empty:.1f} ns, live +{live - empty:.1f} ns"
    )


def rank_main(host_library, url):
    from nccl_tuner import Hook
    from tests.hook.job import true_times

    hook, host, rank = Hook("overhead", url=url), Host(host_library), int(os.environ["RANK"])
    comms = [
        host.create(1, 2, 4, rank),
        host.create(2 + rank // 2, 1, 2, rank % 2),
        host.create(4 + rank % 2, 2, 2, rank // 2),
    ]
    spent, sampled = [], 0
    for step in range(WARM_UP + STEPS):
        if step == WARM_UP:
            spent, sampled, before = [], 0, background_seconds()
        for comm in comms:
            for size in (4**power for power in range(5, 15)):
                comm.run("allreduce", size, true_times("allreduce", size))
        sampled += bool(host.mask & 64)
        time.sleep(STEP_SECONDS - time.time() % STEP_SECONDS)
        start = time.perf_counter()
        hook.step()
        spent.append(time.perf_counter() - start)
    result = {"seconds": {"step()": sum(spent)} | (background_seconds() - before), "sampled": sampled}
    assert hook.active
    hook.close()
    print(json.dumps({"rank": rank, "cold": statistics.median(spent), **result}), flush=True)


def background_seconds():
    """CPU time by name, of every thread but this one and the stand-in's proxies, which play NCCL's own."""
    seconds = Counter()
    for task in Path("/proc/self/task").iterdir():
        if int(task.name) != os.getpid() and (name := (task / "comm").read_text().strip()) != "proxy":
            seconds[name] += int((task / "schedstat").read_text().split()[0]) / 1e9
    return seconds


def tight_loop(host_library):
    from nccl_tuner import Hook

    hook, host = Hook("overhead", epoch_steps=10_000), Host(host_library)
    for id_ in range(8):
        host.create(id_)
    for _ in range(100):
        hook.step()
    start = time.perf_counter()
    for _ in range(4000):
        hook.step()
    print((time.perf_counter() - start) / 4000 * 1e6)


def launch(ranks, *arguments):
    command, env = torchrun(ranks, "-m", "benchmarks.overhead", *arguments)
    return subprocess.run(command, env=env, cwd=ROOT, check=True, capture_output=True, text=True).stdout


def main():
    with tempfile.TemporaryDirectory() as name, serving(f"{name}/db") as (_, url):
        lookups(Path(name))
        host = compile_c(Path(name) / "host.so", "-shared", HERE / "host.c")
        print(f"step() in a tight loop, with 8 communicators: {float(launch(1, 'tight_loop', host)):.2f} µs")
        for result in sorted(map(json.loads, launch(4, "rank_main", host, url).splitlines()), key=lambda r: r["rank"]):
            shares = ", ".join(f"{s / STEPS / STEP_SECONDS:.3%} in {where}" for where, s in result["seconds"].items())
            cold, sampled = result["cold"] * 1e6, result["sampled"] / STEPS
            print(f"rank {result['rank']}: {shares}; median step() {cold:.1f} µs; {sampled:.0%} of steps profiled")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] else main()

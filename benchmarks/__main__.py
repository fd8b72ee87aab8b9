"""Runs every benchmark, or those that are named, each in a process of its own."""

import subprocess
import sys

NAMES = (
    "throughput",
    "shortcut",
    "scale",
    "commands",
    "policy_cost",
    "overhead",
    "offline",
    "plans",
    "job",
    "regret",
    "warm_start",
    "soak",
)

for name in sys.argv[1:] or NAMES:
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)

"""Wall time of whole commands, the interpreter's start included: the median of several runs."""

import subprocess
import sys
import tempfile
import time
from statistics import median

from tests.support import COMMAND, serving


def timed(name, command, runs):
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times.append(time.perf_counter() - started)
    print(f"| {name} | {1e3 * median(times):,.0f} |", flush=True)


def main():
    print("| command | ms |\n|---|---|")
    for code in ("pass", "import nccl_tuner; nccl_tuner.Client()"):
        timed(f'python -c "{code}"', [sys.executable, "-c", code], runs=11)
    with tempfile.TemporaryDirectory() as folder, serving(f"{folder}/db", stderr=subprocess.DEVNULL) as (_, url):
        for arguments, runs in (
            ("--help", 11),
            ("demo", 3),
            ("simulate", 3),
            (f"simulate --workload job --url {url}", 3),
            (f"status job --url {url}", 5),
            (f"export job --url {url}", 5),
            (f"control freeze job --url {url}", 5),
            (f"log job --url {url}", 3),
            (f"evaluate --workload job --policy default --url {url}", 3),
            ("replay --pattern fsdp", 3),
        ):
            name = arguments.replace(f" {url}", " URL")
            timed(f"nccl-tuner {name}", [COMMAND, *arguments.split()], runs)


if __name__ == "__main__":
    main()

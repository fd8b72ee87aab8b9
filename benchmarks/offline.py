"""Reading logs and replaying traces through the command line, at two sizes each, with the peak memory."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from tests.offline.perf_logs import DEBUG, log
from tests.offline.test_replay import debug_line, inspector_line
from tests.support import COMMAND

STEP = [("AllGather", 2**21 + 4096 * layer) for layer in range(48)] + [("AllReduce", 2**24), ("AllReduce", 4)]


def timed(name, path, *arguments):
    start = time.perf_counter()
    with subprocess.Popen([COMMAND, *arguments, path], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    seconds = time.perf_counter() - start
    file_mb = path.stat().st_size / 1e6
    peak_mb = usage.ru_maxrss / 1e3
    print(f"{name:44} {file_mb:5.0f} MB {seconds:6.2f} s {file_mb / seconds:4.0f} MB/s {peak_mb:4.0f} MB peak")


def write(path, start, repeated, count, end=""):
    with path.open("w") as file:
        file.write(start)
        file.writelines(repeated for _ in range(count))
        file.write(end)


def main():
    chatter = f"{DEBUG}Channel 01/0 : 5[1] -> 7[3] via P2P/CUMEM\n"
    chatter += f"{DEBUG}AllReduce: 1024 Bytes -> Algo RING proto LL channel{{Lo..Hi}}={{0..0}}\n"
    head, _, tail = log(between="@").partition("@")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "input"
        reading = ("import", "--dry-run", "--action", "default")
        for count in (300_000, 3_000_000):
            write(path, head, chatter, count, tail.replace("@", ""))
            timed(f"import, {2 * count:,} debug lines", path, *reading)
        for count in (3_000, 30_000):
            write(path, "", log(), count)
            timed(f"import, {count:,} short runs and no debug text", path, *reading)
        for name, line in (("debug log", debug_line), ("Inspector", inspector_line)):
            for steps in (2_000, 20_000):
                write(path, "", "".join(line(*call) for call in STEP), steps)
                timed(f"replay, {steps * len(STEP):,} collectives, {name}", path, "replay", "--steps", str(steps))


if __name__ == "__main__":
    main()

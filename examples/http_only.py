"""Tunes between launches, with nothing but HTTP: no plugin, no PyTorch and no nccl-tuner package.

    python examples/http_only.py --ranks 8 -- all_reduce_perf -b 64M -e 64M -g 8

Each round asks for an action, launches an nccl-tests program with NCCL_ALGO and NCCL_PROTO, and reports its bus
bandwidth. One process asks on behalf of all ranks, so they agree. With mpirun, pass both variables on with -x.
"""

import argparse
import json
import os
import re
import subprocess
from urllib.request import Request, urlopen

parser = argparse.ArgumentParser()
parser.add_argument("--url", default=os.environ.get("TUNER_URL", "http://127.0.0.1:8000"))
parser.add_argument("--name", default="http-example")
parser.add_argument("--nodes", type=int, default=1)
parser.add_argument("--ranks", type=int, required=True)
parser.add_argument("--size-bytes", type=int, default=2**26, help="the one size that the command runs")
parser.add_argument("--rounds", type=int, default=20)
parser.add_argument("command", nargs="+")
options = parser.parse_args()


def post(path, body):
    request = Request(options.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request, timeout=10) as reply:
        return json.load(reply)


def launch(action):
    env = dict(os.environ)
    if action != "default":
        algorithm, protocol = action.split("/")
        env.update(NCCL_ALGO=algorithm, NCCL_PROTO=protocol)
    return subprocess.run(options.command, env=env, stdout=subprocess.PIPE, text=True)


def reward_for(run):
    gave_wrong_data = re.search(r"Out of bounds values *: *[1-9]", run.stdout)
    if gave_wrong_data:
        return {"outcome": "failed"}
    summary = re.search(r"Avg bus bandwidth *: *(?P<busbw>\S+)", run.stdout)
    if run.returncode != 0 or not summary:
        return {"outcome": "not_applied"}
    return {"busbw": float(summary["busbw"])}


workload = {"name": options.name, "nodes": options.nodes, "ranks": options.ranks}
# Without `allowed`, the service keeps to the actions that are safe everywhere.
requests = [{"collective": "allreduce", "size_bytes": options.size_bytes}]
for _ in range(options.rounds):
    [decision] = post("/v1/decisions", {"workload": workload, "requests": requests})["decisions"]
    reward = reward_for(launch(decision["action"]))
    post("/v1/rewards", {"rewards": [{"id": decision["id"], **reward}]})
    print(decision["action"], reward)

"""Runs the simulations that the command line asks for, and prints them."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from service.cli.display import percent, print_json, print_table, progress, size
from simulators.intervals import mean_and_margin
from simulators.job import Job, Run, run
from simulators.latency import CLUSTERS, SIZES
from simulators.tables import read_table
from simulators.timings import Timings
from simulators.tuners import LocalTuner, RemoteTuner
from tuner import Client, Collective, InvalidInputError, Workload, policies
from tuner.client import Json
from tuner.policies import PolicySettings


def modelled(name: str, collective: Collective, sizes: Sequence[int] | None) -> tuple[str, Timings]:
    if (cluster := CLUSTERS.get(name)) is None:
        raise InvalidInputError(f"unknown cluster {name!r}: expected {', '.join(CLUSTERS)}")
    return f"a model of {cluster.description}", cluster.timings(collective, sorted(set(sizes or SIZES)))


def measured(path: Path, **wanted: object) -> tuple[str, Timings]:
    table = read_table(path, **wanted)
    for reason, count in table.left_out.items():
        print(f"note: left out {count} rows: {reason}", file=sys.stderr)
    return "a table of measured times", table.timings


@dataclass(frozen=True)
class Simulation:
    source: str
    job: Job
    url: str | None
    workload: str | None

    def show(self, specs: Sequence[str], first_seed: int, seeds: int | None, as_json: bool) -> None:
        names = [name for spec in specs for name in (policies.POLICIES if spec == "all" else [spec])]
        chosen: dict[str, PolicySettings | None] = {name: _settings(name) for name in names}
        chosen = chosen or {"default": None}  # With no --policy, a workload keeps the one it has.
        seeds = seeds or (8 if len(chosen) > 1 else 1)
        runs = len(chosen) * seeds
        if self.workload and runs > 1:
            raise InvalidInputError("--workload takes one policy and one seed: a comparison needs fresh workloads")
        with progress("Simulating", runs * self.job.rounds) as advance:
            played = {
                name: [self._play(settings, first_seed + i, advance) for i in range(seeds)]
                for name, settings in chosen.items()
            }
        cluster = self.job.cluster
        result: Json = {"simulated": True, "source": self.source, "collective": cluster.collective}
        result |= {"nodes": cluster.nodes, "ranks": cluster.ranks, "rounds": self.job.rounds, "seeds": seeds}
        result |= _comparison(played) if runs > 1 else _single(*played.popitem()[1])
        if as_json:
            print_json(result)
        else:
            route = "over HTTP" if self.url else "in process"
            print(f"Simulated: {self.job.rounds} rounds of {cluster.collective}, {route}, on {self.source}.")
            (_print_comparison if runs > 1 else _print_single)(result)

    def _play(self, settings: PolicySettings | None, seed: int, advance: Callable[[], None]) -> Run:
        if not self.url:
            return run(
                self.job, LocalTuner(policies.create(settings or policies.DefaultSettings()), seed), seed, advance
            )
        # The fingerprint keeps simulated rewards away from any real job of the same name.
        name, cluster = self.workload or f"simulated-{os.urandom(4).hex()}", self.job.cluster
        workload = Workload(name, cluster.nodes, cluster.ranks, {"simulated": "yes"})
        with Client(self.url) as client:
            if settings:
                client.set_policy(workload, **settings.model_dump())
            return run(self.job, RemoteTuner(client, workload), seed, advance)


def _settings(spec: str) -> PolicySettings:
    name, _, listed = spec.partition(":")
    if name not in policies.POLICIES:
        raise InvalidInputError(f"unknown policy {name!r}: expected all, {', '.join(policies.POLICIES)}")
    pairs = [pair.partition("=") for pair in listed.split(",") if pair]
    try:
        return policies.SETTINGS.validate_python({k: None if v == "null" else v for k, _, v in pairs} | {"name": name})
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidInputError(f"--policy {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _single(played: Run) -> Json:
    final, learned_us = played.final, played.learned_times()
    default_runs = [final.actions[column] for column in final.default_runs()]
    columns = zip(final.sizes, final.times_us.tolist(), default_runs, played.learned, learned_us.tolist(), strict=True)
    return {
        "default_over_best": final.over_best(final.times_us[:, 0]),
        "learned_over_best": final.over_best(learned_us),
        "time_lost": float(played.losses.mean()),
        "default_time_lost": float(played.default_losses.mean()),
        "break_even_round": played.break_even(),
        "sizes": [
            {
                "size_bytes": size_bytes,
                "default_resembles": resembles,
                "default_us": times[0],
                "learned": action,
                "learned_us": time_us,
                "gain": times[0] / time_us - 1,
                "best_us": min(times),
            }
            for size_bytes, times, resembles, action, time_us in columns
        ],
    }


def _print_single(result: Json) -> None:
    print_table(
        [">size", "default", ">µs", "learned", ">µs", ">gain"],
        [
            (
                size(row["size_bytes"]),
                row["default_resembles"],
                f"{row['default_us']:.1f}",
                row["learned"],
                f"{row['learned_us']:.1f}",
                percent(row["gain"], signed=True),
            )
            for row in result["sizes"]
        ],
    )
    default, learned = percent(result["default_over_best"]), percent(result["learned_over_best"])
    print(f"Time over the best action (geometric mean over sizes): default {default}, learned {learned}.")
    lost, untuned = percent(result["time_lost"]), percent(result["default_time_lost"])
    print(f"Cost of learning: {lost} over the best action during the run, against {untuned} with no tuning.")
    round_ = result["break_even_round"]
    print(f"Tuning was ahead from round {round_}." if round_ else "Tuning had not paid for its exploring by the end.")


def _comparison(played: dict[str, list[Run]]) -> Json:
    rows = []
    for name, runs in played.items():
        lost, margin = mean_and_margin([float(one.losses.mean()) for one in runs])
        learned, _ = mean_and_margin([one.final.over_best(one.learned_times()) for one in runs])
        rows.append({"policy": name, "time_lost": lost, "margin": margin, "learned_over_best": learned})
    return {"policies": sorted(rows, key=lambda row: row["time_lost"])}


def _print_comparison(result: Json) -> None:
    print_table(
        ["policy", ">time lost", ">95% interval", ">learned table"],
        [
            (
                row["policy"],
                percent(row["time_lost"]),
                "" if row["margin"] is None else f"± {percent(row['margin'])}",
                percent(row["learned_over_best"]),
            )
            for row in result["policies"]
        ],
    )
    print(f"Both are time over the best action: during the run, and at its end. Seeds: {result['seeds']}.")

"""Runs the simulations that the command line asks for, and prints them."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nccl_tuner import Client, InvalidInputError, Workload
from nccl_tuner.client import Json
from nccl_tuner.learning import policies
from nccl_tuner.learning.policies import PolicySettings
from nccl_tuner_offline.clusters.calibration import Calibration
from nccl_tuner_offline.clusters.timings import Timings
from nccl_tuner_offline.intervals import mean_and_margin
from nccl_tuner_offline.measurements import Measurement, medians, only
from nccl_tuner_offline.reports import sections
from nccl_tuner_offline.reports.blocks import Block, Table, percent, size
from nccl_tuner_offline.simulation.job import Job, Run, break_even, run
from nccl_tuner_offline.simulation.tuners import LocalTuner, RemoteTuner
from nccl_tuner_service.cli import sources
from nccl_tuner_service.cli.display import note, print_json, progress, show, write_report


def measured(found: Sequence[Measurement], collective: str | None, nodes: int | None, ranks: int | None) -> Timings:
    found = only(found, collective, nodes, ranks)
    sources.note_unusable(found)
    fitted = Calibration(found[0].shape, medians(found))
    if not (sizes := fitted.spanned()):
        raise InvalidInputError(f"no size lies within the measurements of each of {', '.join(fitted.actions)}")
    if outside := sum(not sizes[0] <= m.size_bytes <= sizes[-1] for m in found if m.action):
        note(f"{outside} times are at sizes beyond some action's measurements, and are not played")
    return fitted.timings(sizes)


@dataclass(frozen=True)
class Simulation:
    source: str
    job: Job
    url: str | None
    workload: str | None

    def show(
        self, specs: Sequence[str], first_seed: int, seeds: int | None, as_json: bool, report: Path | None
    ) -> None:
        # With no --policy, a workload keeps the one it has.
        chosen: dict[str, PolicySettings | None] = {**sources.policy_settings(specs)} or {"default": None}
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
        result |= _comparison(played) if runs > 1 else _single(*next(iter(played.values())))
        route = "over HTTP" if self.url else "in process"
        blocks = [
            f"Simulated: {self.job.rounds} rounds of {cluster.collective}, {route}, on {self.source}.",
            *(_describe_comparison if runs > 1 else _describe_single)(result),
        ]
        if report:
            losses = {name: np.mean([one.losses for one in ran], axis=0) for name, ran in played.items()}
            curves = sections.learning_curves(losses) if len(chosen) > 1 else sections.race(self.job, known=losses)
            write_report(report, "Simulation", [*blocks, curves, *sections.modelled(cluster.at(self.job.sizes))])
        print_json(result) if as_json else show(blocks)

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


def _single(played: Run) -> Json:
    final, learned_us = played.final, played.learned_times()
    default_runs = [final.actions[column] for column in final.default_runs()]
    columns = zip(final.sizes, final.times_us.tolist(), default_runs, played.learned, learned_us.tolist(), strict=True)
    return {
        "default_over_best": final.over_best(final.times_us[:, 0]),
        "learned_over_best": final.over_best(learned_us),
        "time_lost": float(played.losses.mean()),
        "default_time_lost": float(played.default_losses.mean()),
        "break_even_round": break_even(played.default_losses - played.losses),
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


def _describe_single(result: Json) -> Iterator[Block]:
    yield Table(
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
    yield f"Time over the best action (geometric mean over sizes): default {default}, learned {learned}."
    lost, untuned = percent(result["time_lost"]), percent(result["default_time_lost"])
    yield f"Cost of learning: {lost} over the best action during the run, against {untuned} with no tuning."
    round_ = result["break_even_round"]
    yield f"Tuning was ahead from round {round_}." if round_ else "Tuning had not paid for its exploring by the end."


def _comparison(played: dict[str, list[Run]]) -> Json:
    rows = []
    for name, runs in played.items():
        lost, margin = mean_and_margin([float(one.losses.mean()) for one in runs])
        learned, _ = mean_and_margin([one.final.over_best(one.learned_times()) for one in runs])
        rows.append({"policy": name, "time_lost": lost, "margin": margin, "learned_over_best": learned})
    return {"policies": sorted(rows, key=lambda row: row["time_lost"])}


def _describe_comparison(result: Json) -> Iterator[Block]:
    yield Table(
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
    yield f"Both are time over the best action: during the run, and at its end. Seeds: {result['seeds']}."

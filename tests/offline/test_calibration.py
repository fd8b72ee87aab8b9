import re
import statistics

import numpy as np
import pytest

from nccl_tuner import Action, Collective
from nccl_tuner_offline.clusters.builtin import CLUSTERS
from nccl_tuner_offline.clusters.calibration import Calibration, held_out
from nccl_tuner_offline.clusters.cost_model import Topology
from nccl_tuner_offline.clusters.curves import Curve, fit
from nccl_tuner_offline.clusters.hardware import HOPPER, Graph
from nccl_tuner_offline.formats.measured import read_files
from nccl_tuner_offline.measurements import Shape, medians, only
from tests.support import measured_table, shared_file

SIZES = 2.0 ** np.arange(8, 32)


@pytest.mark.parametrize("true", [Curve(8, 3, 2.5), Curve(250, 400, 0.6), Curve(30, 45, 1)])
def test_a_curve_is_recovered_despite_noise_and_a_stall(true):
    times = true.times(SIZES) * np.random.default_rng(0).lognormal(0, 0.01, len(SIZES))
    times[5] *= 600
    assert fit(SIZES, times).times(SIZES) == pytest.approx(true.times(SIZES), rel=0.03)


def test_a_calibration_keeps_what_was_measured_and_follows_the_curve_beyond():
    true = Curve(20, 50)
    row = dict(zip(map(int, SIZES[4:20]), true.times(SIZES[4:20]), strict=True))
    cliff = row | {2**20: 3 * row[2**20]}
    timings = Calibration(Shape(Collective.ALLREDUCE, 1, 8), {"default": row, "ring/ll": cliff}).timings(
        [8, 2**20, 2**34]
    )
    assert timings.times_us[:, 1] == pytest.approx(true.times(np.array([8, 2**20, 2**34.0])) * [1, 3, 1], rel=0.03)


def test_fitted_on_every_other_size_it_predicts_the_rest_of_real_tables():
    hits = []
    for name in ("a6000-4gpu", "mi355x-2node"):
        found = read_files([measured_table(name)]).measurements
        score = held_out(found[0].shape, medians(found))
        assert statistics.median(score.errors) < 0.08
        hits += score.hits
    assert statistics.fmean(hits) >= 0.85


@pytest.mark.parametrize(
    ("name", "table"),
    [("pcie", "a6000-4gpu"), ("nvswitch", "h100-nvswitch"), ("infiniband", "mi355x-2node")],
)
def test_built_in_clusters_match_the_tables_that_they_were_fitted_to(name, table):
    cluster, errors = CLUSTERS[name], []
    found = only(read_files([measured_table(table)]).measurements, "allreduce", ranks=cluster.topology.ranks)
    for action, row in medians(found).items():
        timings = cluster.timings(Collective.ALLREDUCE, list(row))
        if action in timings.actions:
            errors += np.abs(timings.times_us[:, timings.actions.index(action)] / list(row.values()) - 1).tolist()
    assert len(errors) > 30
    assert statistics.median(errors) < 0.05


@pytest.mark.parametrize(("ranks", "nvls"), [(4, Graph(4, 60, 60)), (6, Graph(6, 50, 60))])
def test_the_cost_model_gives_the_table_that_nccl_printed_and_the_choice_that_it_made(ranks, nvls):
    text = shared_file(f"logs/h100-{ranks}gpu-default.log").read_text()
    topology, printed = Topology(1, ranks, HOPPER, Graph(12, 30, 30), nvls=nvls), {}
    for name, cells in re.findall(r"INFO +(\w+) +\|(.*)", text):
        if name == "Algorithm":
            pairs = [f"{a}/{p}" for a in re.findall(r"\w+", cells) for p in ("ll", "ll128", "simple")]
        for pair, figures in zip(pairs, re.findall(r"([\d.]+)/ *([\d.]+)", cells), strict=False):
            if float(figures[1]):
                printed[Collective(name), Action(pair)] = tuple(map(float, figures))
    assert printed.keys() == {(c, pair) for c in Collective for pair in topology.actions(c)[1:]}
    for (collective, pair), figures in printed.items():
        assert topology.expected(collective, pair) == pytest.approx(figures, abs=0.051)

    choices = {
        int(size): Action(f"{a}/{p}") for size, a, p in re.findall(r"(\d+) Bytes -> Algo (\w+) proto (\w+)", text)
    }
    pairs = topology.actions(Collective.ALLREDUCE)[1:]
    picked = topology.times(Collective.ALLREDUCE, pairs, list(choices)).argmin(axis=1)
    assert [pairs[i] for i in picked] == list(choices.values())

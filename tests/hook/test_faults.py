"""The `play` fixture checks, in every test, that the ranks made the same choice for every collective."""

import itertools
import os
import signal
import threading
import time
from contextlib import ExitStack, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from nccl_tuner import Client
from tests.hook.results import FAST_TREE, pairs
from tests.plugin.host import costs_of
from tests.support import MIB, serving

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch.distributed.algorithms.join import Join, Joinable, JoinHook  # noqa: E402

from nccl_tuner.torch import meetings, training  # noqa: E402


@pytest.fixture
def restless(client, workload):
    """A policy that takes the actions in turn, so that nearly every epoch is a switch that could go wrong."""
    shaped = type(workload)(workload.name, 2, 4, {**training.pytorch.hardware(), "layout": "stride 1"})
    client.set_policy(shaped, "sweep", repeats=1000)


EVEN = dict.fromkeys(("ring/simple", "ring/ll", "ring/ll128"), 100)


def switches(result, id_=1):
    return sum(a != b for a, b in itertools.pairwise(pairs(result, id_)))


def service_is_killed_and_restarted(job):
    with ExitStack() as stack:
        job.start()
        world = job.communicator()
        for step in job.steps(400):
            world("allreduce", MIB, FAST_TREE)
            if job.rank == 0 and step == 157:
                os.kill(job.settings.pid, signal.SIGKILL)
            if job.rank == 0 and step == 240:
                stack.enter_context(serving(job.settings.db, job.settings.url.rpartition(":")[2]))
            time.sleep(0.02 * (step > 240 and job.result.log[-1:] != ["the service is back"] and job.rank == 0))
        job.hook.close()


def test_the_job_keeps_its_speed_and_its_rewards_while_the_service_is_dead(play, tmp_path, workload):
    with serving(tmp_path / "db") as (process, url):
        first = play(service_is_killed_and_restarted, url=url, pid=process.pid, db=tmp_path / "db")[0]
    assert set(pairs(first)[184:240]) == {"tree/simple"}
    assert ["until the service is back" in line for line in first.log[:2]] == [True, False]
    assert first.log[1] == "the service is back"
    with serving(tmp_path / "db") as (_, url), Client(url) as client:
        [summary] = client.workloads(workload.name)
    assert summary["rewards"] >= summary["decisions"] - 2 > 15


def service_is_frozen(job):
    # Were anything to wait for this client, the scenario would never end.
    training.Client = lambda url: Client(url, timeout=3600)
    job.start()
    world = job.communicator()
    for step in job.steps(280):
        world("allreduce", MIB, FAST_TREE)
        if job.rank == 0 and step == 160:
            training.Adviser.waits = False
            os.kill(job.settings.pid, signal.SIGSTOP)


def test_training_never_waits_for_a_frozen_service(play, tmp_path):
    with serving(tmp_path / "db") as (process, url):
        first = play(service_is_frozen, url=url, pid=process.pid)[0]
    assert set(pairs(first)[184:]) == {"tree/simple"}
    assert first.notes["active"]


def ll128_on_one_rank(job):
    job.start()
    world = job.communicator()
    for _ in job.steps(160):
        time.sleep(0.003)
        world("allreduce", MIB, FAST_TREE | {"ring/ll128": 1} if job.rank == 1 else FAST_TREE)


def test_garbage_from_the_service_is_never_applied(play):
    decision = b'{"decisions": [{"id": "x", "action": "%s", "probability": 1}]}'
    replies = [b"<html>", decision % b"ring/ll128", b"[" * 100_000, decision % b"pat/ll", b'{"decisions": []}', b"null"]
    sent = []

    class Garbage(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            sent.append(reply := replies[len(sent) % len(replies)])
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + reply)

    with ThreadingHTTPServer(("127.0.0.1", 0), Garbage) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            first = play(ll128_on_one_rank, url=f"http://127.0.0.1:{server.server_port}")[0]
        finally:
            server.shutdown()
    assert set(sent) == set(replies)
    assert set(pairs(first)) == {"ring/simple"}
    assert first.notes["active"]


def slow_rank(job):
    meetings.ROLL_CALL_SECONDS = 0.02
    job.start()
    world = job.communicator()
    for step in range(160):
        world("allreduce", MIB, EVEN)
        job.clock += 0.1
        time.sleep(0.1 if job.rank == 3 and step % 13 == 0 else 0.003)  # With no barrier, the others run ahead.
        job.hook.step()


def test_a_slow_rank_switches_at_the_same_call_as_the_others(play, restless):
    results = play(slow_rank)
    assert switches(results[0]) > 3
    assert all(result.notes["active"] for result in results)


def one_stops_early(job):
    meetings.ROLL_CALL_SECONDS, training.PATIENCE_SECONDS = 0.05, 1 if job.settings.how == "silently" else 60
    job.start()
    world, rest = job.communicator(), dist.new_group([0, 1, 2])
    for _ in job.steps(job.settings.after):
        world("allreduce", MIB, EVEN)
    if job.rank != 3:
        for _ in job.steps(24, rest):
            pass
    elif job.settings.how == "closing":
        job.hook.close()
    dist.barrier()
    for _ in range(60):
        world("allreduce", MIB, EVEN)


@pytest.mark.parametrize(("how", "after"), [("closing", 80), ("closing", 85), ("closing", 87), ("silently", 83)])
def test_when_a_rank_stops_early_the_rest_go_on_and_all_lapse_to_default_together(play, restless, how, after):
    results = play(one_stops_early, how=how, after=after)
    assert switches(results[0]) > 1
    assert set(pairs(results[0])[-20:]) == {"ring/simple"}
    assert not any(result.notes["active"] for result in results[:3])


class Model(Joinable):
    """Stands for DDP's NCCL calls, which a rank that has joined goes on making."""

    def __init__(self, step):
        super().__init__()
        self.step = step

    def join_hook(self, **_):
        hook = JoinHook()
        hook.main_hook = self.step
        return hook

    join_device, join_process_group = torch.device("cpu"), property(lambda _: dist.group.WORLD)


def uneven_inputs(job):
    torch.backends.cudnn.deterministic = job.settings.case == "stood down"
    hook, ddp = job.start(), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    world = job.communicator()

    def collectives():
        world("allreduce", MIB, EVEN)
        job.clock += 0.1

    model = Model(collectives)
    for _ in range(2):
        with Join([hook, ddp, model] if job.settings.case != "unlisted" else [ddp, model]):
            for _ in range(20 + 9 * job.rank):
                if job.settings.case == "accumulating":
                    with ddp.no_sync():
                        ddp(torch.ones(2)).sum().backward()
                    model.step()
                ddp(torch.ones(2)).sum().backward()
                model.step()
                hook.step()


@pytest.mark.parametrize("case", ["listed", "unlisted", "accumulating", "stood down"])
def test_ranks_that_have_joined_keep_switching_with_the_others(play, restless, case):
    results = play(uneven_inputs, case=case)
    assert {switches(results[0]) > 3, *(result.notes["active"] for result in results)} == {case != "stood down"}


def side_thread(job):
    job.start()
    world, early, drifts = (job.communicator(id_) for id_ in (1, 2, 3))
    ahead = {early: 0, drifts: 0}
    for step in job.steps(240):
        world("allreduce", MIB, EVEN)
        for run, start in ((early, 0), (drifts, 118)):
            # From `start` on, rank 1 is three calls ahead whenever step() is called.
            lead = 3 if job.rank == 1 and start <= step < 239 else 0
            for _ in range(4 + lead - ahead[run]):
                run("allreduce", MIB, EVEN)
            ahead[run] = lead


def test_a_communicator_whose_calls_straddle_step_is_never_switched_again(play, restless):
    first = play(side_thread)[0]
    assert set(pairs(first, 2)) == {"ring/simple"}
    assert switches(first, 3) > 2
    assert len(set(pairs(first, 3)[4 * 130 :])) == 1
    assert len(set(pairs(first)[160:])) > 1
    assert sum("different numbers of calls" in line for line in first.log) == 2


def extra_lookup(job):
    dist._time_estimator = nullcontext  # The real one needs NCCL.
    job.start()
    world = job.communicator()
    for step in job.steps(160):
        if job.rank == 0 and step == job.settings.at:
            with dist._time_estimator() if job.settings.announced else nullcontext():
                world.comm.choose("allreduce", MIB, costs_of(EVEN))
        world("allreduce", MIB, EVEN)


@pytest.mark.parametrize(("announced", "at"), [(True, 55), (False, 50), (False, 58)])
def test_a_lookup_that_only_one_rank_makes_does_not_split_them(play, restless, announced, at):
    first = play(extra_lookup, announced=announced, at=at)[0]
    assert (len(set(pairs(first)[80:])) > 1) == announced


def one_closes_before_an_evaluation(job):
    meetings.ROLL_CALL_SECONDS = 0.05
    job.start()
    world = job.communicator()
    for step in job.steps(70):
        if step == 46:
            job.hook._pending[1].result()
            if job.rank == 1:
                job.hook.close()
        for _ in range(10 if step == 46 else 1):
            world("allreduce", MIB, EVEN)


def test_a_plan_that_no_rank_has_installed_is_dropped_when_one_closes(play, restless):
    assert switches(play(one_closes_before_an_evaluation)[0]) > 1


def rank_zero_dies(job):
    if job.rank == 0 and job.settings.when == "in a meeting":
        training.Leader.plan = lambda *_: os._exit(1)
    job.start(shadow=job.settings.shadow)
    dist.barrier()
    if job.rank == 0 and job.settings.when == "between meetings":
        os._exit(1)
    for _ in range(16):
        job.clock += 0.1
        job.hook.step()


@pytest.mark.parametrize(
    ("when", "shadow", "raises"),
    [("in a meeting", False, True), ("in a meeting", True, False), ("between meetings", False, False)],
)
def test_a_lost_rank_raises_only_if_a_switch_may_have_been_agreed(play, when, shadow, raises):
    dead, *others = play(rank_zero_dies, may_raise=raises, when=when, shadow=shadow)
    assert dead is None
    assert all("LostRankError" in result.error if raises else not result.notes["active"] for result in others)

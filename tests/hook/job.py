"""One rank of a real torchrun job, in which the stand-in NCCL and the simulator play the GPUs.

Importing PyTorch takes seconds, so each rank does it once, and forks for each scenario that a test asks for.
"""

import importlib
import itertools
import logging
import os
import pickle
import sys
import threading
import time
import traceback
from collections import defaultdict
from datetime import timedelta
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist

from nccl_tuner import Hook
from nccl_tuner.torch import training
from nccl_tuner.torch.adviser import Adviser
from nccl_tuner.vocabulary import Collective
from nccl_tuner_offline.clusters.builtin import CLUSTERS
from tests.plugin.host import Host

CLUSTER = CLUSTERS["pcie"]


@cache
def true_times(collective, size):
    """By pair, with NCCL's own choice first."""
    timings = CLUSTER.timings(Collective(collective), [size])
    times = dict(zip(map(str, timings.actions), timings.times_us[0].tolist(), strict=True))
    default = times.pop("default")
    return dict(sorted(times.items(), key=lambda item: item[1] != default))


class PromptAdviser(Adviser):
    """Lets the service answer before the next meeting, as it would between real epochs, which last seconds."""

    answered, waits = None, True

    def submit(self, rewards, questions):
        self.answered = threading.Event()
        super().submit(rewards, questions)

    def _ask(self, questions):
        answered = self.answered
        super()._ask(questions)
        answered.set()

    def collect(self):
        while self.answered and not self._failing and not self.answered.wait(0.01) and PromptAdviser.waits:
            pass
        return super().collect()


class Job:
    """What a scenario drives. Its clock is simulated, so that the load on the machine cannot change a result."""

    def __init__(self, number, host_library, **settings):
        self.rank, self.number, self.settings = int(os.environ["RANK"]), number, SimpleNamespace(**settings)
        self.host, self.clock = Host(host_library), 0.0
        self.result = SimpleNamespace(ran=defaultdict(list), log=[], notes={}, error=None)
        training.time = SimpleNamespace(perf_counter=lambda: self.clock)
        training.Adviser = PromptAdviser
        handler = logging.Handler()
        handler.emit = lambda record: self.result.log.append(record.getMessage())
        logging.getLogger("nccl-tuner").addHandler(handler)

    def start(self, **options):
        self.hook = Hook(self.settings.name, url=self.settings.url, **{"epoch_steps": 8} | options)
        self.result.notes["plugin"] = os.environ.get("NCCL_TUNER_PLUGIN")
        self.init_process_group()
        return self.hook

    def init_process_group(self):
        store, rank, world_size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(f"scenario-{self.number}", store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=90))

    def communicator(self, id_=1, members=(0, 1, 2, 3), position=None, **versions):
        """A function that runs a collective, or None if this rank is not a member."""
        if self.rank not in members:
            return None
        position = members.index(self.rank) if position is None else position
        comm, rng = self.host.create(id_, 2, len(members), position, **versions), np.random.default_rng(id_)

        def run(collective, size, times=None, **how):
            # All ranks draw the same numbers: the noise, and which of them arrives last and so waits for nobody.
            noise, last = rng.lognormal(0, 0.02), rng.integers(len(members))
            times = times or true_times(collective, size)
            waited = 0 if position == last else 5000 * (1 + position)
            pair = comm.run(collective, size, {pair: t * noise + waited for pair, t in times.items()}, **how)
            self.result.ran[id_, position].append((collective, size, pair))
            self.clock += times[pair] / 1e6
            return pair

        run.comm = comm
        return run

    def steps(self, count, group=None):
        """The loop's body runs the collectives. The barrier keeps ranks together, as those would."""
        for step in range(count):
            yield step
            self.clock += 0.1
            dist.barrier(group)
            self.hook.step()


def play(folder, number):
    module, function, settings = pickle.loads((folder / f"{number}.scenario").read_bytes())
    job = Job(number, **settings)
    try:
        getattr(importlib.import_module(module), function)(job)
        job.result.notes["active"] = job.hook.active
        job.hook.close()
    except BaseException:
        job.result.error = traceback.format_exc()
    return job.result


def main(folder):
    torch.set_num_threads(1)
    for number in itertools.count():
        while not (folder / f"{number}.scenario").exists():
            time.sleep(0.01)
        draft = folder / f"{number}.{os.environ['RANK']}.draft"
        draft.write_bytes(pickle.dumps(None))
        if not (child := os.fork()):
            draft.write_bytes(pickle.dumps(play(folder, number)))
            os._exit(0)
        os.waitpid(child, 0)
        draft.rename(draft.with_suffix(".result"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Other tuners, as their own documentation sets them up. `make bench` installs them."""

import multiprocessing
import time
import warnings
from contextlib import contextmanager

import numpy as np

from nccl_tuner.context import locate
from tests.support import free_port

ACTIONS = ["default", "ring/ll", "ring/simple", "tree/ll", "tree/simple"]


def _optuna():
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    return optuna


def _serve_optuna(db, port):
    storages = _optuna().storages
    storages.run_grpc_proxy_server(storages.RDBStorage(f"sqlite:///{db}"), host="127.0.0.1", port=port)


@contextmanager
def optuna_storages(folder):
    storages, port = _optuna().storages, free_port()
    server = multiprocessing.get_context("spawn").Process(target=_serve_optuna, args=(folder / "grpc.db", port))
    server.start()
    try:
        proxy = storages.GrpcStorageProxy(host="127.0.0.1", port=port)
        proxy.wait_server_ready(60)
        yield {
            "gRPC service": proxy,
            "SQLite, in process": storages.RDBStorage(f"sqlite:///{folder}/optuna.db"),
            "journal file, in process": storages.JournalStorage(storages.journal.JournalFileBackend(f"{folder}/log")),
        }
    finally:
        server.kill()


def optuna_rate(storage, seconds):
    """Asks and tells a second, on a new study with the cheapest sampler."""
    optuna = _optuna()
    study = optuna.create_study(storage=storage, sampler=optuna.samplers.RandomSampler(0))
    choices = {"action": optuna.distributions.CategoricalDistribution(ACTIONS)}
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        study.tell(study.ask(choices), 100.0)
        count += 1
    return count / elapsed


class _Peer:
    """A tuner for a simulated job. Its reward is the log bandwidth, less that of the size's first run."""

    def __init__(self):
        self.firsts = {}

    def decide(self, contexts):
        drawn = [self.draw(locate(context.size_bytes)[0], context.mask) for context in contexts]

        def report(times_us):
            for context, (action, receipt), time_us in zip(contexts, drawn, times_us, strict=True):
                index = locate(context.size_bytes)[0]
                speed = np.log(context.size_bytes / time_us)
                self.learn(index, context.mask, action, receipt, speed - self.firsts.setdefault(index, speed))

        return [action for action, _ in drawn], report

    def leaders(self, contexts):
        return [context.mask[0] for context in contexts]


class Mabwiser(_Peer):
    """UCB1 for each octave of sizes. It would never pull an arm that has no data, so each is tried once first."""

    def __init__(self, alpha, seed):
        super().__init__()
        self.alpha, self.seed, self.bandits, self.untried = alpha, seed, {}, {}

    def draw(self, index, mask):
        from mabwiser.mab import MAB, LearningPolicy

        if index not in self.bandits:
            self.bandits[index] = MAB(list(range(len(mask))), LearningPolicy.UCB1(self.alpha), seed=self.seed)
            self.bandits[index].fit([], [])
            self.untried[index] = list(mask)
        return self.untried[index].pop(0) if self.untried[index] else mask[self.bandits[index].predict()], None

    def learn(self, index, mask, action, _, reward):
        self.bandits[index].partial_fit([mask.index(action)], [reward])


class VowpalWabbit(_Peer):
    """One contextual bandit over all sizes, whose features let algorithms, protocols and near sizes share evidence."""

    def __init__(self, options, seed):
        from vowpalwabbit import Workspace

        super().__init__()
        self.model = Workspace(f"--cb_explore_adf -q sa --quiet --random_seed {seed} {options}")
        self.rng = np.random.default_rng(seed)

    def draw(self, index, mask):
        chances = np.array(self.model.predict(self._example(index, mask, {})))
        drawn = self.rng.choice(len(mask), p=chances / chances.sum())
        return mask[drawn], chances[drawn]

    def learn(self, index, mask, action, chance, reward):
        self.model.learn(self._example(index, mask, {action: f"0:{-reward}:{chance} "}))

    def _example(self, index, mask, labels):
        shared = f"shared |s octave{index} near{index // 3} far{index // 8}"
        return [shared, *(f"{labels.get(a, '')}|a {a} {a.replace('/', ' ')}" for a in mask)]

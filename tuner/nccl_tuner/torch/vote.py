"""Unanimous decisions through the rendezvous store, before any process group exists."""

import json
import os
import time
from datetime import timedelta

import torch.distributed as dist

TIMEOUT = timedelta(minutes=10)  # As long as PyTorch waits for a rank in an NCCL collective.


class Electorate:
    """All of a job's ranks. Rank 0 may host the store, so it must keep this object."""

    def __init__(self, init_method: str, rank: int, world_size: int) -> None:
        store, self.rank, self.world_size = next(dist.rendezvous(init_method, rank, world_size, timeout=TIMEOUT))
        self.store = dist.PrefixStore(self._fresh_prefix(dist.PrefixStore("nccl-tuner", store)), store)

    def _fresh_prefix(self, store: dist.Store) -> str:
        """A launcher may keep its store when it restarts the ranks, so only a reply to a new token can be trusted."""
        token = f"nccl-tuner-{os.urandom(8).hex()}"
        if self.rank:
            store.set(f"hello/{self.rank}", token)
            prefix: str = store.get(f"reply/{token}").decode()
            store.add(f"present/{prefix}", 1)
            return prefix
        deadline = time.monotonic() + TIMEOUT.total_seconds()
        while store.add(f"present/{token}", 0) < self.world_size - 1:
            if time.monotonic() > deadline:
                raise RuntimeError("some rank did not create the hook")
            tokens = store.multi_get([f"hello/{rank}" for rank in range(1, self.world_size)])
            store.multi_set([f"reply/{theirs.decode()}" for theirs in tokens], [token] * len(tokens))
            time.sleep(0.02)
        return token

    def veto(self, topic: str, objection: str | None, terms: str = "") -> str | None:
        """The first objection of any rank, the same on all of them. Ranks must also give the same `terms`."""
        self.store.set(f"{topic}/{self.rank}", json.dumps([objection, terms]))
        if self.rank == 0:
            ballots = self.store.multi_get([f"{topic}/{rank}" for rank in range(self.world_size)])
            reasons = (
                f"on rank {rank}, {theirs or f'the hook has {their_terms}, but on rank 0 it has {terms}'}"
                for rank, (theirs, their_terms) in enumerate(map(json.loads, ballots))
                if theirs or their_terms != terms
            )
            self.store.set(f"{topic}/verdict", json.dumps(next(reasons, None)))
        verdict: str | None = json.loads(self.store.get(f"{topic}/verdict"))
        return verdict

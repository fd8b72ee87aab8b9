"""Unanimous decisions through the rendezvous store, before any process group exists."""

import json
from datetime import timedelta

import torch.distributed as dist

TIMEOUT = timedelta(minutes=10)  # As long as PyTorch waits for a rank in an NCCL collective.


class Electorate:
    """All of a job's ranks. Rank 0 may host the store, so it must keep this object."""

    def __init__(self, init_method: str, rank: int, world_size: int) -> None:
        store, self.rank, self.world_size = next(dist.rendezvous(init_method, rank, world_size, timeout=TIMEOUT))
        # A launcher may keep its store when it restarts the ranks.
        attempt = (store.add("nccl-tuner/arrivals", 1) - 1) // self.world_size
        self.store = dist.PrefixStore(f"nccl-tuner/{attempt}", store)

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

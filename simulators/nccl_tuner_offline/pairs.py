"""Which pairs of an algorithm and a protocol NCCL has for each collective."""

from nccl_tuner.vocabulary import ACTIONS, Action, Algorithm, Collective, Protocol

SHARDED = (Collective.ALLGATHER, Collective.REDUCESCATTER)
"""Each rank holds one shard of these collectives' size."""


def pairs_for(collective: Collective) -> list[Action]:
    """Those that NCCL has on some machine, in the order of `ACTIONS`."""
    return [action for action in ACTIONS if action is not Action.DEFAULT and _exists(action, collective)]


def _exists(pair: Action, collective: Collective) -> bool:
    if pair.algorithm is Algorithm.RING:
        return True
    if pair.algorithm is not Algorithm.TREE and pair.protocol is not Protocol.SIMPLE:
        return False
    if collective is Collective.ALLREDUCE:
        return pair.algorithm is not Algorithm.PAT
    return collective in SHARDED and pair.algorithm in (Algorithm.COLLNET_DIRECT, Algorithm.NVLS, Algorithm.PAT)

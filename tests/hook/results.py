"""Reads what a rank ran."""

from collections import Counter

# Times by pair. NCCL would choose the first.
FAST_TREE = {"ring/simple": 900, "ring/ll": 1500, "tree/simple": 300}


def pairs(result, id_=1):
    return next([pair for *_, pair in ran] for (found, _), ran in result.ran.items() if found == id_)


def favourite(result, id_=1, steps=48):
    return Counter(pairs(result, id_)[-steps:]).most_common(1)[0][0]

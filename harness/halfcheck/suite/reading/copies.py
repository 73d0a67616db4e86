"""Lets the copies of a weight within one replica part by rounding, where nothing can keep them bit for bit the same.

Each copy's gradient is summed over the replicas in a group of its own, at its own place in a buffer. From three terms
on, the result depends on their order.
"""

from halfcheck.suite.recording.records import RankState

NOT_TESTED = "whether copies of a weight within one replica stay equal, which shows on one or two replicas"


def set_aside(ranks: list[RankState]) -> bool:
    """Give such copies rank 0's checksums, and tell whether any had others. Ranks in rank 0's place keep their own."""
    replicas = [rank.observed.replica for rank in ranks]
    if None in replicas or len(set(replicas)) < 3:
        return False
    first, has_parted = ranks[0], False
    for index, rank in enumerate(ranks):
        if replicas.index(replicas[index]) == index:
            continue
        parted = {key[1] for key, digest in rank.digests.items() if first.digests.get(key, digest) != digest}
        rank.digests |= {key: digest for key, digest in first.digests.items() if key[1] in parted}
        rank.observed.weights = {name: each for name, each in rank.observed.weights.items() if name not in parted}
        has_parted |= bool(parted)
    return has_parted

"""Estimates the memory that a user's model needs, and refuses one that will not fit."""

import psutil

from halfcheck.errors import BadInput

# Bytes for each parameter under Adam; ci/benchmarks/memory.py measures them.
JUDGE_BYTES, RANK_BYTES, PROCESS_BYTES = 52, 40, 2**29


def memory_needed(parameters: int, ranks: int) -> int:
    return parameters * (JUDGE_BYTES + RANK_BYTES * ranks) + PROCESS_BYTES * (ranks + 3)


def require_memory(parameters: int, ranks: int) -> None:
    """Refuse a model that will not fit. `ranks` counts those that keep their state in this machine's memory."""
    needed, free = memory_needed(parameters, ranks), _free_memory()
    if needed > free:
        raise BadInput(
            f"this model's {parameters / 1e6:,.0f} million parameters need about {needed / 2**30:,.1f} GiB "
            f"({JUDGE_BYTES} bytes each for the judge, {RANK_BYTES} on each of {ranks} ranks), and "
            f"{free / 2**30:.1f} GiB are free. Use fewer layers or fewer ranks"
        )


def _free_memory() -> int:
    free = psutil.virtual_memory().available
    try:
        with open("/sys/fs/cgroup/memory.max") as limit:
            return min(free, int(limit.read()))
    except (OSError, ValueError):  # no container, or one without a limit
        return free

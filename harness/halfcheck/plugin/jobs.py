"""Runs cases side by side, with `--jobs N` as another name for pytest-xdist's `-n N`."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest
import torch

from halfcheck.processes import torchrun
from halfcheck.suite.trial import Fitted

FITTED = "halfcheck_fitted"  # a key of what the controller sends to each worker


def ask_for_workers(config: pytest.Config) -> None:
    """Turn --jobs into -n, or refuse it where cases have to run one at a time."""
    count = config.option.jobs
    if count == 1 or is_worker(config):  # a worker is given the controller's command line
        return
    if conflict := _conflict(config):
        raise pytest.UsageError(f"--jobs {count} cannot be used with {conflict}; leave one of them out")
    if not hasattr(config.option, "numprocesses"):
        raise pytest.UsageError(f"--jobs {count} needs pytest-xdist, which this pytest has not loaded; pass -p xdist")
    config.option.numprocesses = count


def _conflict(config: pytest.Config) -> str | None:
    if torchrun.position():
        return "torchrun"
    if getattr(config.option, "numprocesses", None):
        return "-n"
    if config.option.isolation == "none":
        return "--isolation none"
    return None


def is_controller(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin("dsession")


def is_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def _worker_input(config: pytest.Config) -> dict[str, Any]:
    return getattr(config, "workerinput", {})


def worker_number(config: pytest.Config) -> int:
    """Return the number that picks this process's share of the GPUs."""
    return int(_worker_input(config).get("workerid", "gw0").removeprefix("gw"))


def share_threads(config: pytest.Config) -> None:
    """Leave a worker only its share of the threads that the judge would compute with."""
    if is_worker(config):
        torch.set_num_threads(max(1, torch.get_num_threads() // _worker_input(config)["workercount"]))


def send_fitted(node: Any, fitted: Fitted | None) -> None:
    """Give a worker the result of trying the user's workload, which is too costly to repeat in each."""
    node.workerinput[FITTED] = pickle.dumps(fitted)


def received_fitted(config: pytest.Config) -> Fitted | None:
    pickled = _worker_input(config).get(FITTED)
    return pickle.loads(pickled) if pickled else None


@contextmanager
def maxfail_as_failure(session: pytest.Session) -> Iterator[None]:
    """Make -x and --maxfail end a run with exit code 1, as in one process. pytest-xdist reports an interruption."""
    try:
        yield
    except KeyboardInterrupt as stop:
        maxfail = session.config.option.maxfail
        if is_controller(session.config) and maxfail and session.testsfailed >= maxfail:
            raise session.Failed(str(stop)) from None
        raise

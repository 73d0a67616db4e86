"""Runs pytest under torchrun: rank 0 runs the session, and the other ranks serve it in silence."""

import os
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any

import pytest

from halfcheck.errors import BadInput
from halfcheck.processes import torchrun
from halfcheck.processes.launcher import Launcher
from halfcheck.processes.messages import RankPosition
from halfcheck.suite.session import Session


class TorchrunPlugin:
    ours: Session

    def __init__(self, config: pytest.Config, position: RankPosition) -> None:
        self._rank = position.rank
        self._links: dict[int, Connection] = {}
        self._session: pytest.Session | None = None
        self._code: int | None = None
        if self.follows:
            config.option.xmlpath = None
            sys.stdout = open(os.devnull, "w")  # noqa: SIM115  # the terminal reporter takes it next

    @property
    def follows(self) -> bool:
        return self._rank != 0

    def join(self) -> dict[int, Connection]:
        """Return the leader's links to its followers."""
        self._links = torchrun.join(self._rank, int(os.environ["WORLD_SIZE"]))
        return {} if self.follows else self._links

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        self._session = session
        ours = self.ours
        facts = {
            "tests": [item.name for item in session.items],
            "device": ours.device,
            "whether ranks share GPUs": ours.sharing_gpus,
            "seed": ours.options.seed,
        }
        facts |= ours.versions
        try:
            torchrun.agree(self._rank, self._links, facts, lambda rank, theirs: _complaint(facts, rank, theirs))
        except BadInput as error:
            self._code = pytest.ExitCode.USAGE_ERROR
            raise pytest.UsageError(str(error)) from None
        if not self.follows:
            return None
        for name in ("lfplugin", "nfplugin"):  # the cache is the leader's to write
            session.config.pluginmanager.set_blocked(name)
        assert isinstance(ours.launcher, Launcher)
        code = torchrun.follow(self._links[0], ours.launcher.local)
        self._code = pytest.ExitCode.INTERRUPTED if code is None else code
        return True

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._code is not None:
            session.exitstatus = self._code

    def pytest_unconfigure(self) -> None:
        # torchrun ends all ranks once one has failed, which would replace their exit code with its signal.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if self._session and not self.follows:
            torchrun.dismiss(self._links, int(self._session.exitstatus))
        for link in self._links.values():
            link.close()


def _complaint(ours: dict[str, Any], rank: int, theirs: dict[str, Any]) -> str | None:
    settings = {key: value for key, value in ours.items() if key != "tests"}
    if complaint := torchrun.difference(settings, rank, theirs):
        return complaint
    if ours["tests"] != theirs["tests"]:
        odd = sorted(set(ours["tests"]) ^ set(theirs["tests"]))
        how = f"only one has {odd[0]}" if odd else "in another order"
        return (
            f"the ranks collected different tests: {len(ours['tests'])} on rank 0, {len(theirs['tests'])} on "
            f"rank {rank} ({how}). Give every node the same options and packages"
        )
    return None

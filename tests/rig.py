"""Runs single cases without a pytest around them. The tests and the scripts in ci/ share it."""

from dataclasses import replace
from pathlib import Path

import torch

from halfcheck import registry
from halfcheck.isolation.host import LocalHost
from halfcheck.isolation.launcher import Launcher
from halfcheck.isolation.messages import Seat
from halfcheck.runner import Runner
from halfcheck.scenarios import SCENARIOS
from halfcheck.survey import Request, survey

TESTS = Path(__file__).parent
BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}
TIMEOUT = 600


class Rig:
    def __init__(self, ranks=2, spawn=False):
        torch.set_num_threads(1)
        self.ranks = ranks
        seats = [Seat(rank, rank, ranks) for rank in range(ranks)]
        self.launcher = Launcher(LocalHost(seats, "cpu", [], spawn, lambda _: None), ranks, [], [])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.launcher.close()

    def declare(self, strategy, scenarios, precisions=()):
        """`strategy` is what --strategy takes."""
        request = Request(tuple(scenarios), tuple(precisions), "cpu", self.ranks, 0)
        return survey(self.launcher, registry.select([strategy])[0], request)[0]

    def run(self, declaration, case, seed=0):
        return Runner(self.launcher, "cpu").run(declaration.source, replace(case, seed=seed), TIMEOUT)

    def judge(self, strategy, scenario, precision="fp16"):
        declaration = self.declare(strategy, [BY_NAME.get(scenario, scenario)], [precision])
        (case,) = declaration.cases
        return self.run(declaration, case)


def use_onednn(enabled):
    torch.backends.mkldnn.enabled = enabled

"""A session for tests that judge single cases."""

from halfcheck.suite.catalog.scenarios import SCENARIOS
from halfcheck.suite.options import Options
from halfcheck.suite.session import Session

BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}


class Rig(Session):
    def __init__(self, ranks=2, **options):
        super().__init__(Options(device="cpu", world_size=ranks, case_timeout=600, **options))

    def verdict(self, strategy, scenario, precision="fp16"):
        (case,) = self.cases(strategy, [scenario], [precision])
        return self.judge(case)

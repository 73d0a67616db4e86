import os

import pytest
from hypothesis import settings

from tests.support.rig import Rig

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def rig():
    with Rig() as shared:
        yield shared


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: the README's test command leaves it out, and .ci/run runs it afterwards")
    # Each worker then begins with one unbroken run of tests, so a module's costly fixtures are seldom built twice,
    # and a worker that is through takes over the end of another's run.
    if config.getoption("dist", None) == "load":
        config.option.dist = "worksteal"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With FAIL_ON_SKIP set, as under .ci/run, a test that this machine cannot run fails."""
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("FAIL_ON_SKIP"):
        _file, _line, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"{reason}. FAIL_ON_SKIP makes that a failure"
    return report

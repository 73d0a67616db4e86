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

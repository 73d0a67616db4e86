"""The names that test ids and other packages are built from stay as they were released."""

import json
import tomllib

from tests.support.paths import DATA, ROOT
from tests.support.rig import BY_NAME

RELEASED = json.loads((DATA / "released.json").read_text())


def test_every_released_scenario_is_still_there():
    assert set(RELEASED["scenarios"]) <= BY_NAME.keys()


def test_every_released_entry_point_has_its_old_target():
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    for group, points in RELEASED["entry_points"].items():
        assert points.items() <= groups[group].items()

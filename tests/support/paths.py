"""Where the repository and the tests' fixtures are."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
DATA = FIXTURES / "data"
LIBRARIES = ROOT / "tests" / "fixtures" / "libraries"
SCRIPTS = FIXTURES / "scripts"
STRATEGIES = FIXTURES / "strategies"
WORKLOADS = FIXTURES / "workloads"
UPSTREAM = ROOT / "evidence" / "regressions" / "scripts"

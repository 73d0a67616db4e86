"""The `halfcheck` command: pytest on the installed suite, and five commands of its own."""

import argparse
import importlib.metadata
import importlib.util
import os
import signal
import sys
import zlib
from pathlib import Path

import pytest

from halfcheck.cache import cache_folder
from halfcheck.diff import command as diff_command
from halfcheck.errors import BadInput
from halfcheck.report import compare
from halfcheck.script import command
from halfcheck.suite.adapter import registry
from halfcheck.suite.catalog.factors import FACTORS
from halfcheck.suite.catalog.scenarios import SCENARIOS

PACKAGE = Path(__file__).parent
USAGE = """\
halfcheck [options]        run the suite; it takes pytest's options and those under "halfcheck" below
halfcheck run SCRIPT       judge a training script as it is
halfcheck profile SCRIPT   tell what half precision costs it, line by line
halfcheck diff ONE TWO     find where two runs of a script part ways
halfcheck list             show the strategies, scenarios and factors
halfcheck compare OLD NEW  tell which verdicts changed between two reports
"""


def main(arguments: list[str] | None = None) -> int:
    try:
        code = _run_command(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()  # at exit, a closed pipe could no longer be caught
    except BrokenPipeError:  # as in `halfcheck list | head`
        sys.stdout = None
        return 128 + signal.SIGPIPE
    except BadInput as error:
        print(f"ERROR: {error}", file=sys.stderr)
        return pytest.ExitCode.USAGE_ERROR
    return code


def _run_command(arguments: list[str]) -> int:
    match arguments:
        case ["run" | "profile" as name, *rest]:
            return command.main(rest, [], profile=name == "profile")
        # DeepSpeed's launcher puts this option in front of the arguments, and means it for the script.
        case [option, "run" | "profile" as name, *rest] if option.startswith("--local_rank="):
            return command.main(rest, [option], profile=name == "profile")
        case ["diff", *rest]:
            return diff_command.main(rest)
        case ["list", *rest]:
            argparse.ArgumentParser("halfcheck list", description="Show strategies and scenarios.").parse_args(rest)
            print(listing())
            return 0
        case ["compare", *rest]:
            return compare.main(rest)
        case ["--version"]:
            print(f"halfcheck {importlib.metadata.version('halfcheck')}")
            return 0
    if {"-h", "--help"} & set(arguments):
        print(USAGE)
    return run_suite(arguments)


def run_suite(arguments: list[str]) -> int:
    """Run pytest on the suite, with none of the user's conftest files, settings, plugins or pytest cache."""
    for variable in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(variable, None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    cache = cache_folder() / "pytest" / f"{zlib.crc32(bytes(Path.cwd())):x}"
    own = ["-c", str(PACKAGE / "pytest.ini"), "--noconftest", "-o", f"cache_dir={cache}"]
    own += ["-p", "halfcheck.plugin"]
    if importlib.util.find_spec("xdist"):  # ci/gpu-check runs in environments that may lack it
        own += ["-p", "xdist.plugin"]
    return pytest.main([*own, str(PACKAGE / "test_suite.py"), *arguments])


def listing() -> str:
    lines = ["Strategies (* run by default)"]
    for name, source in registry.registered().items():
        state = f"not installed: pip install {' '.join(source.missing)}" if source.missing else "installed"
        label = f"{name}*" if name in registry.DEFAULTS else name
        lines.append(f"  {label:38} {state}")
    for title, wide in (("Scenarios", False), ("Scenarios of the wide grid (--wide)", True)):
        lines += ["", title, *(f"  {each.name:38} {each.about}" for each in SCENARIOS if each.wide == wide)]
    lines += ["", "Factors and their values (--pairs, --combine); most strategies add their framework's own"]
    lines += [f"  {factor:12} {', '.join(values)}" for factor, values in FACTORS.items()]
    return "\n".join(lines)

"""Makes the reports of two runs with warm templates, and compares them."""

import runpy

import halfcheck
from halfcheck.script import command
from tests.support.loops import write_loop
from tests.support.paths import ROOT
from tests.support.scripts import check_warm

PAIRS = runpy.run_path(str(ROOT / "evidence" / "two_runs" / "pairs.py"))["PAIRS"]


def report_of(folder, arguments):
    """Do what `halfcheck run ARGUMENTS` does in this folder."""
    given = command.parser().parse_args(arguments)
    options = {key: getattr(given, key) for key in ("world_size", "steps", "skip", "provoke", "seed", "dropout")}
    result, output = check_warm(folder, *given.command, report=folder / given.report, **options)
    assert result.exit_code == 0, output + result.text
    return folder / given.report


def diff_of_pair(folder, name, **options):
    return halfcheck.diff_runs(*(report_of(folder, each) for each in PAIRS[name].commands().values()), **options)


def diff_of_loops(folder, one, two, **options):
    """Compare two scripts of `write_loop`, each given as its body, or as its body and what comes before."""
    for name, loop in {"one": one, "two": two}.items():
        (folder / name).mkdir()
        script = write_loop(folder / name, *(loop if isinstance(loop, tuple) else [loop]))
        check_warm(folder / name, script.name, report=folder / name, **{"provoke": False} | options)
    return halfcheck.diff_runs(folder / "one", folder / "two")

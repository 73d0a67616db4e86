"""The suite. The plugin supplies its cases; docs/judge.md has the rule behind each check."""

import pytest

from halfcheck.plugin.hooks import OUTCOME, SESSION
from halfcheck.report import terminal
from halfcheck.report.outcome import blank
from halfcheck.spec.case import Case


def test_case(case: Case, request: pytest.FixtureRequest) -> None:
    session = request.config.stash[SESSION]
    outcome = request.node.stash[OUTCOME] = blank(session.traits(case), "failed")  # in case the harness raises
    outcome["command"] = session.command(case)
    outcome |= session.run(case)
    if outcome["status"] == "skipped":
        pytest.skip(str(outcome["reason"]))
    if outcome["status"] == "known":
        pytest.xfail(f"known issue: {', '.join(outcome['known'])}")  # does nothing under --runxfail
        outcome["status"] = "failed"
    if outcome["status"] == "failed":
        pytest.fail(terminal.failure(outcome), pytrace=False)

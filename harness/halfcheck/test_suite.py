"""The suite. The plugin supplies its cases; docs/judge.md has the rule behind each check."""

import pytest

from halfcheck import outcome as outcomes
from halfcheck.case import Case
from halfcheck.errors import Unavailable
from halfcheck.plugin import OUTCOME, SETUP, wording


def test_case(case: Case, request: pytest.FixtureRequest) -> None:
    setup = request.config.stash[SETUP]
    outcome = request.node.stash[OUTCOME] = outcomes.blank(case, "failed")
    outcome["command"] = setup.command(case)
    try:
        outcome |= setup.run(case) | {"command": outcome["command"]}
    except Unavailable as error:
        outcome["reason"] = str(error)
        if not request.config.option.forbid_skips:
            outcome["status"] = "skipped"
            pytest.skip(str(error))
        outcome["reason"] += "; --forbid-skips makes that a failure"
    if outcome["status"] == "known":
        pytest.xfail(f"known issue: {', '.join(outcome['known'])}")  # does nothing under --runxfail
        outcome["status"] = "failed"
    if outcome["status"] == "failed":
        pytest.fail(wording.failure(outcome), pytrace=False)

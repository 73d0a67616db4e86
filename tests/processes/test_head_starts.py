"""Ranks that start before their case's turn, and a template that starts before the options are known."""

import os
from functools import partial

import psutil
import pytest

from halfcheck.processes import templates
from tests.support.paths import STRATEGIES
from tests.support.processes import has_ended
from tests.support.rig import Rig


def descendants():
    return {each for each in psutil.Process().children(recursive=True) if not has_ended(each)}


def test_cases_that_ran_ahead_get_the_same_verdicts(rig):
    cases = rig.cases("native_amp", ["growth", "resume_adam", "accumulate_4"], ["fp16"])
    one_by_one = [rig.judge(case) for case in cases]
    rig.expect(cases)
    assert all(rig.launcher.is_ahead(case.id) for case in cases)
    assert [rig.judge(case) for case in cases] == one_by_one


def test_cases_that_never_get_their_turn_leave_no_process():
    before = descendants()
    with Rig() as own:
        cases = own.cases("native_amp", ["drift", "sgd"], ["fp16"])
        own.expect(cases)
        started = descendants() - before
    assert len(started) > 1
    assert not [each for each in started if not has_ended(each)]


def test_an_adapter_of_a_user_never_runs_ahead(rig):
    cases = rig.cases(f"{STRATEGIES / 'faulty.py'}:Healthy", ["sgd", "adam"], ["fp16"])
    rig.expect(cases)
    assert not any(rig.launcher.is_ahead(case.id) for case in cases)


@pytest.mark.parametrize(("gpus", "is_used"), [("", True), ("0", False)])
def test_a_spare_template_serves_only_the_cpu_and_takes_on_its_variables(gpus, is_used):
    before = descendants()
    templates.start_spare()
    (spare,) = descendants() - before
    kept = templates.Templates(False, {"CUDA_VISIBLE_DEVICES": gpus, "SET_LATER": "yes"}, print)
    try:
        assert (kept.call("key", os.getpid, "asking") == spare.pid) == is_used
        assert kept.call("key", partial(os.getenv, "SET_LATER"), "asking") == "yes"
    finally:
        kept.close()
    assert spare not in descendants()

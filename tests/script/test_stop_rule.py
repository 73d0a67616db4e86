"""When a script is stopped, and what is provoked before that."""

from dataclasses import replace

from halfcheck import ScalerState
from halfcheck.record.loop import Loop, WeightUsage
from halfcheck.record.step import LossScale, Schedule, Update
from halfcheck.script.stop_rule import StopRule
from tests.support.records import backward, record


def paced(skips=(), interval=None, waiting=(), idle=0):
    """Return what is provoked on each step that a script gets to take."""
    pace, provoked, steps = StopRule(2, provoking=True), None, []
    while True:
        steps.append(provoked)
        overflows = provoked == "overflow"
        step = record(
            update=Update(skipped=len(steps) in skips or overflows),
            schedule=Schedule(rates=[0.1 if len(steps) > idle else 0]),
            passes=[replace(backward(), has_injected_inf=overflows)],
            scale=LossScale(state=ScalerState(name="", scale=1, interval=interval)),
            loop=Loop(place="", usage=WeightUsage(waiting=waiting)),
        )
        if not (order := pace.after([step])):
            return steps
        provoked = order.provoke


def test_only_steps_that_change_something_count():
    assert (len(paced()), len(paced(skips=(1, 2))), len(paced(idle=1))) == (2, 4, 3)


def test_a_growth_is_provoked_until_its_step_is_taken():
    assert paced(interval=2000) == [None, None, "growth", "overflow", None]
    assert paced(interval=2000, skips=(3,)) == [None, None, "growth", "growth", "overflow", None]


def test_nothing_is_waited_for_without_end():
    assert (len(paced(waiting=["there"])), len(paced(skips=range(1000))), len(paced(idle=1000))) == (9, 64, 6)

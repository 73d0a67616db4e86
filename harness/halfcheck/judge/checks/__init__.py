"""Every check, in the order in which they run. A check takes a step's `Facts` and yields findings.

Adding one takes a function in a file of this folder, a line here, and its signatures in `verdict.SIGNATURES`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from halfcheck.judge.checks import (
    agreement,
    buffers,
    checkpoints,
    drift,
    dtypes,
    gradient,
    run,
    scaler,
    schedule,
    skips,
    twin,
    update,
)
from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding


@dataclass(frozen=True)
class Check:
    name: str
    """The column of the closing table that it belongs to."""
    run: Callable[[Facts], Iterable[Finding]]
    applies: Callable[[Facts], object] = lambda _: True
    fatal: bool = False
    """A finding leaves nothing sound to go on from, so the case ends unless the finding is a known one."""
    shown: Callable[[Facts], object] = lambda _: True
    """Where this is false, passing shows too little for the table to say that the check ran."""


def has_scaler(facts: Facts) -> bool:
    return facts.case.policy.scaler is not None


def is_finite(facts: Facts) -> bool:
    return not facts.spoiled


def was_applied(facts: Facts) -> bool:
    return not facts.spoiled and not facts.skipped


def has_gradient(facts: Facts) -> bool:
    # On stale weights the gradient is wrong for that reason alone, unless the judge knows which weights they are.
    fresh = all(each.as_if for each in facts.findings if each.check == "cast")
    return was_applied(facts) and fresh and not facts.hides_gradient


def has_scheduler(facts: Facts) -> bool:
    return bool(facts.case.scenario.schedule)


EVERY_RECORD = (
    Check("run", run.record_is_complete, fatal=True),
    Check("precision", dtypes.state_has_declared_dtypes),
    Check("ranks", agreement.ranks_agree, lambda facts: facts.case.ranks > 1, fatal=True),
)
START = (
    *EVERY_RECORD,
    Check("update", update.nothing_has_moved),
    Check("update", twin.follow_a_dummy_step, lambda facts: facts.has_twin),
    Check("update", buffers.start_unchanged),
    Check("schedule", schedule.rates_follow_the_schedule, shown=has_scheduler),
    Check("scaler", scaler.starts_as_set, has_scaler),
)
STEP = (
    *EVERY_RECORD,
    Check("precision", dtypes.layers_have_declared_dtypes),
    Check("precision", buffers.rounded_only_as_declared),
    Check("cast", dtypes.weights_are_current),
    Check("scaler", scaler.stops_at_the_floor, has_scaler),
    Check("run", run.has_not_diverged, fatal=True),
    Check("skip", skips.skips_are_right),
    Check("update", update.state_is_finite),
    Check("update", update.follows_the_optimizer, was_applied),
    Check("update", twin.moves_as_the_twin, lambda facts: facts.has_twin and was_applied(facts)),
    Check("update", update.rounding_is_unbiased, was_applied),
    Check("gradient", gradient.gradient_is_true, has_gradient),
    Check("gradient", gradient.reported_norm_is_true, has_gradient),
    Check("update", buffers.change_as_in_fp32, has_gradient),
    Check("scaler", scaler.follows_the_policy, lambda facts: has_scaler(facts) and is_finite(facts)),
    Check("schedule", schedule.rates_follow_the_schedule, is_finite, shown=has_scheduler),
)
RESUMED = (
    Check("resume", agreement.resumed_run_agrees, lambda facts: facts.case.scenario.load != "weights"),
    Check("resume", checkpoints.only_weights_are_loaded, lambda facts: facts.case.scenario.load == "weights"),
    Check("resume", checkpoints.export_is_the_masters, lambda facts: facts.number == facts.case.scenario.save_after),
)
END_OF_FREE_RUN = (Check("drift", drift.loss_stays_in_the_band),)

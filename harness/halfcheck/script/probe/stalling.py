"""Ends the run of a script whose backward passes lead to no step, and says why."""

from dataclasses import dataclass

from halfcheck.script.probe.gradients import GradientTracker
from halfcheck.script.probe.history import GradientHistory
from halfcheck.script.probe.link import Link
from halfcheck.script.probe.optimizers import OptimizerRegistry, TrackedOptimizer
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.stepping import StepWrappers
from halfcheck.script.probe.usage import UsageTracker

MOST_PASSES = 1024  # in one step, which is more than anyone accumulates
MOST_WASTED_PASSES = 32  # that nothing has read. An estimate of the Fisher information makes many, but reads them
MOST_OVERFLOWS = 3  # in a row, at one and the same scale


@dataclass(kw_only=True)
class StallDetector:
    """Counts the backward passes since the last step."""

    link: Link
    recorder: ScriptRecorder
    optimizers: OptimizerRegistry
    gradients: GradientTracker
    usage: UsageTracker
    steps: StepWrappers
    _passes: int = 0
    _steps_before: int = 0

    def before_pass(self, taped: TapedPass) -> None:
        self._passes = self._passes + 1 if self._steps_before == self.recorder.steps else 1
        self._steps_before = self.recorder.steps
        for view in self.optimizers.views():
            histories = list(filter(None, map(self.gradients.histories.get, view.params)))
            discarded = max((history.discarded for history in histories), key=len, default=[])
            since_step = [each for each in discarded if each.steps_before == self.recorder.steps]
            if taped.scaler and (_keeps_overflowing(since_step, taped) or _stays_infinite(histories, view.tracked)):
                self.steps.report_skips_by_script(view.optimizer, taped.scaler)
                return
            wasted = sum(map(self._is_wasted, since_step))
            if wasted >= MOST_WASTED_PASSES and not self.recorder.steps:
                self._give_up(f"the gradients of {wasted} backward passes at {taped.source_line} were cleared unused")
        if self._passes > MOST_PASSES and not self.recorder.steps:
            self._give_up(f"{MOST_PASSES} backward passes have gone by, the last at {taped.source_line}")

    def _is_wasted(self, taped: TapedPass) -> bool:
        return not (taped.was_read or taped.overflowed) and taped.reached <= self.usage.reached.keys()

    def _give_up(self, what: str) -> None:
        places = [view.tracked.created_at for view in self.optimizers.views() if not self.optimizers.by_hand]
        why = f"the optimizer from {places[0]} has not stepped" if places else "no weight has changed"
        self.link.cannot_follow(f"no step can be found: {what}, and {why}. If training begins later, pass --skip 1")


def _keeps_overflowing(discarded: list[TapedPass], coming: TapedPass) -> bool:
    scales = [taped.loss.scale for taped in discarded if taped.overflowed and taped.scaler]
    return scales[-MOST_OVERFLOWS:] == [coming.loss.scale] * MOST_OVERFLOWS


def _stays_infinite(histories: list[GradientHistory], tracked: TrackedOptimizer) -> bool:
    """Tell whether a gradient that is not finite has gone on collecting the passes of several steps."""
    limit = MOST_OVERFLOWS * tracked.most_passes
    return any(0 < limit < len(each.passes) and not each.used_by and not each.is_finite for each in histories)

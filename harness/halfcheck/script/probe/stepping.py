"""The life cycle of an optimizer step: it begins, the optimizer updates, the judge hears of it, the script goes on."""

import functools
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from halfcheck import torch_internals
from halfcheck.record.loop import Setup
from halfcheck.record.step import StepRecord
from halfcheck.script.framework import LossScaler
from halfcheck.script.messages import Crashed
from halfcheck.script.probe import callers
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.gradient_trace import GradientTrace
from halfcheck.script.probe.gradients import GradientTracker
from halfcheck.script.probe.link import Link
from halfcheck.script.probe.loop_record import LoopObserver
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.optimizers import OptimizerRegistry, learning_rate, tensors_of, unwrapped
from halfcheck.script.probe.parallel.replays import JointReplays
from halfcheck.script.probe.patcher import Call, Patcher
from halfcheck.script.probe.placed_replays import PlacedReplays
from halfcheck.script.probe.promises import Promises
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.replays import Replays, origins_of, require_room
from halfcheck.script.probe.scalers import GradScalerReader, ScalerRegistry
from halfcheck.script.probe.step import HandUpdate, OptimizerStep, UpdateInputs
from halfcheck.script.probe.step_record import RecordBuilder
from halfcheck.script.probe.unwatched import UnwatchedSteps
from halfcheck.script.probe.usage import UsageTracker
from halfcheck.tensors import room

# Loading a checkpoint may step an optimizer on zeros, but not this often.
MOST_EMPTY_STEPS = 32


@dataclass(kw_only=True)
class StepWrappers:
    """The wrapper of every optimizer's `step`, and the context in which scalers and frameworks take a step."""

    link: Link
    setup: Setup
    patcher: Patcher
    recorder: ScriptRecorder
    frameworks: Frameworks
    promises: Promises
    optimizers: OptimizerRegistry
    gradients: GradientTracker
    scalers: ScalerRegistry
    usage: UsageTracker
    names: WeightNames
    unwatched: UnwatchedSteps
    observer: LoopObserver
    trace: GradientTrace
    current: OptimizerStep | None = None
    _optimizers_numbered: int = 0
    _empty_steps: int = 0
    _is_unwatched: bool = False

    @contextmanager
    def stepping(self, optimizer: Any, skipped: Callable[[], bool] | None = None) -> Iterator[None]:
        """Treat this context as one step, and report it at the end. A context within another adds nothing."""
        optimizer = unwrapped(optimizer)
        if self.current or self._is_unwatched or (self.optimizers.by_hand and not isinstance(optimizer, Optimizer)):
            yield
            return
        if not self.recorder.is_started and self.unwatched.to_skip:
            with self._skipping(optimizer):
                yield
            return
        if self.recorder.scope.running_pass:
            self.optimizers.set_aside(optimizer)
            with self._unwatched():
                yield
            return
        self.optimizers.register(optimizer)
        with ExitStack() as stack:
            with self.patcher.unobserved():
                step = self._begin(optimizer)
                if step.tracked.provoke:
                    self.link.note_provoked()
                if step.tracked.scaler and step.tracked.provoke == "growth":
                    # `hastened` makes the scale grow in this step. It also turns an engine's clipping off, which
                    # would hide a wrong factor, so the engine's limit has to be read again.
                    stack.enter_context(step.tracked.scaler.hastened())
                    step.engine = self.frameworks.engine(optimizer)
            self.current = step
            try:
                yield
            except Exception:
                settings = self.frameworks.settings(optimizer, optimizer.param_groups[0])
                self.link.send(Crashed(traceback.format_exc(), self.setup, settings))
                raise
            finally:
                self.current = None
        with self.patcher.unobserved():
            self._end(step, skipped)

    def report_hand_update(self, optimizer: Optimizer, update: HandUpdate) -> None:
        self._end(self._begin(optimizer, update))

    def report_skips_by_script(self, optimizer: Optimizer, scaler: GradScaler) -> None:
        """Report a skipped step, in place of those that the script keeps leaving out."""
        step = self._begin(optimizer)
        step.is_stuck = True
        self._set_scaler(step, scaler)
        self._end(step)

    def note_scaler(self, scaler: GradScaler) -> None:
        """Note the scaler through which the present step is taken, unless the loss has shown it already."""
        if self.current and not self.current.tracked.scaler:
            with self.patcher.unobserved():
                self._set_scaler(self.current, scaler)

    def wrap_step(self, step_function: Call) -> Call:
        """Return the `step` method of an optimizer class, wrapped."""

        @functools.wraps(step_function)
        def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                torch_internals.break_graph()
            if self.patcher.is_unobserved:
                return step_function(optimizer, *args, **kwargs)
            with self.stepping(optimizer):
                if self._is_unwatched:
                    return step_function(optimizer, *args, **kwargs)
                return self._update(optimizer, step_function, args, kwargs)

        self.patcher.add_entry_point(step)
        return step

    @contextmanager
    def _skipping(self, optimizer: Any) -> Iterator[None]:
        """Let a step of `--skip` go by, and begin to tape after the last one."""
        if isinstance(optimizer, Optimizer):
            self.optimizers.register(optimizer).was_skipped = True
        with self._unwatched():
            yield
        self.unwatched.let_go()
        if not self.unwatched.to_skip:
            self.unwatched.taping_began_late()
            self.recorder.start()

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        self._is_unwatched = True
        try:
            yield
        finally:
            self._is_unwatched = False

    def _end(self, step: OptimizerStep, skipped: Callable[[], bool] | None = None) -> None:
        if not self._is_worth_reporting(step):
            return
        if self.unwatched.let_go():
            step.tracked.was_skipped = True
        else:
            self._require_promise(step)
            self._report(step, skipped)
        self._prepare_next(step)

    def _begin(self, optimizer: Optimizer, by_hand: HandUpdate | None = None) -> OptimizerStep:
        self._pair_masters(optimizer)
        step = OptimizerStep(
            optimizer,
            optimizers=self.optimizers,
            gradients=self.gradients,
            frameworks=self.frameworks,
            names=self.names,
            slices=self.recorder.leaves.slices,
            by_hand=by_hand,
        )
        scalers = (taped.scaler for taped in reversed(step.window.passes) if taped.scaler)
        # An earlier stage of a pipeline has no loss from which its scaler would show.
        is_stage = any(taped.log and taped.log.has_sent for taped in step.window.passes)
        known = step.tracked.scaler if is_stage else None
        self._set_scaler(step, step.engine.scaler if step.engine else next(scalers, known))
        return step

    def _pair_masters(self, optimizer: Optimizer) -> None:
        """Pair masters that the script keeps by hand with the half weights whose gradients it copies to them."""
        unowned = self.usage.reached.keys() - self.optimizers.owned_weights()
        if unowned and not self.frameworks.engine(optimizer):
            masters = [x for x in tensors_of(optimizer) if x.grad is not None and x not in self.usage.reached]
            self.gradients.pair_masters(masters, [weight for weight in unowned if torch.is_tensor(weight)])

    def _set_scaler(self, step: OptimizerStep, scaler: GradScaler | LossScaler | None) -> None:
        reader = self.scalers.reader(scaler) if scaler else None
        step.tracked.scaler = reader
        step.scaler_state = reader.read() if reader else None

    def _update(self, optimizer: Optimizer, step_function: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call an optimizer's own `step`, with a copy of its inputs beforehand and a check of its update afterwards."""
        step = self.current
        assert step
        inputs: UpdateInputs = []

        def copy_inputs() -> None:
            nonlocal inputs
            with self.patcher.unobserved():
                self.recorder.leaves.before_update(step.shapes)
                inputs = step.before_update(optimizer, kwargs)
                step.begin_trial(optimizer, step_function, inputs)

        def run_closure(closure: Call) -> Any:
            loss = closure()
            copy_inputs()  # the closure has made the gradients that the update will use
            return loss

        copy_inputs()
        if args and callable(args[0]):
            args = (functools.partial(run_closure, args[0]), *args[1:])
        elif callable(kwargs.get("closure")):
            kwargs["closure"] = functools.partial(run_closure, kwargs["closure"])
        result = step_function(optimizer, *args, **kwargs)
        with self.patcher.unobserved():
            step.after_update(optimizer, step_function, inputs)
        return result

    def _is_worth_reporting(self, step: OptimizerStep) -> bool:
        if not step.window.is_empty:
            return True
        self._empty_steps += 1
        if self.usage.last_pass:
            # Every step is empty if the optimizer's weights have been replaced, or are cut off from the loss.
            return self.usage.reached.keys().isdisjoint(step.shapes)
        if self._empty_steps > MOST_EMPTY_STEPS:
            self.link.cannot_follow(f"the optimizer steps at {callers.source_line()}, without any backward pass")
        return False

    def _require_promise(self, step: OptimizerStep) -> None:
        """End the run if a framework's promise is missing, since any weighting of the losses would then pass."""
        if step.window.passes and (framework := self.promises.missing_for(step.optimizer)):
            self.link.cannot_follow(
                f"{framework} took a step at {step.source_line} without calling the method that halfcheck wraps to "
                "learn how it weighs each loss, so a wrong weight would go unnoticed. Either the script replaces that "
                "method, or this release of the framework needs a later halfcheck"
            )

    def _report(self, step: OptimizerStep, skipped: Callable[[], bool] | None) -> None:
        """Send the step to the judge, wait while it is judged, and keep the judge's order for the next step."""
        if step.tracked.number is None:
            step.tracked.number = self._optimizers_numbered
            self._optimizers_numbered += 1
        step.tracked.steps += 1
        room.return_freed_memory()
        require_room(step.window.passes)
        self.recorder.leaves.before_replay()
        with self.recorder.leaves.slices.serving():  # some of the loop's measurements are replays
            loop = self.observer.loop_of(step)
        owned = self.optimizers.owned_weights()
        builder = RecordBuilder(
            step=step, setup=self.setup, names=self.names, frameworks=self.frameworks, loop=loop, owned=owned
        )
        record = builder.build(reported_skipped=bool(skipped()) if skipped else None)
        order = self.link.report(record, self._replays(step, record).answer, step.source_line)
        room.return_freed_memory()
        if not order.keeps_sites:
            self.recorder.rounding.lineages = None
        if order.trace:
            self.trace.start()
        step.tracked.provoke = order.provoke
        step.tracked.target = next((each for each in step.shapes if self.names[each] == order.target), None)
        if isinstance(step.tracked.scaler, GradScalerReader):
            step.tracked.scaler.want_no_scale(step.tracked, order.provoke == "repeat_unscaled")

    def _replays(self, step: OptimizerStep, record: StepRecord) -> Replays:
        recorder, passes = self.recorder, step.window.passes
        lineages = recorder.rounding.lineages
        placed = PlacedReplays(passes, self.names, lineages) if lineages else None
        recorder.exchanges.log.collect(recorder.operators, recorder.provenance)
        log = next((taped.log for taped in reversed(passes) if taped.log), recorder.exchanges.log)
        described = dict(zip(origins_of(passes), record.passes, strict=True))
        counted = {taped: described[taped.origin] for taped in passes}
        discarded = {taped for history in self.gradients.histories.values() for taped in history.discarded}
        joint = JointReplays(log, counted, discarded, step.shapes, self.names)
        return Replays(passes, self.names, self.trace, recorder.leaves.slices, placed, joint)

    def _prepare_next(self, step: OptimizerStep) -> None:
        for taped in step.window.passes:
            if taped.first_used_in is None:
                taped.first_used_in = self.recorder.steps
        tracked = step.tracked
        tracked.has_injected_inf = False
        tracked.is_remade = False
        tracked.step_began = time.monotonic()
        tracked.engine_passes = []
        tracked.last_call_stacks = {taped.call_stack for taped in step.window.passes}
        tracked.most_passes = max(tracked.most_passes, len(step.window.passes))
        tracked.last_step = self.recorder.steps
        tracked.last_rates = [learning_rate(group) for group in step.groups]
        if not step.engine:
            self.gradients.after_step(id(tracked), step.params, has_just_ended=not step.by_hand)
        pending = self.optimizers.pending_passes()
        pending |= {other for taped in pending if taped.log and taped.log.has_received for other in taped.log.passes}
        self.recorder.end_step(leaf for taped in pending for leaf in (taped.leaves | taped.constant_leaves).values())

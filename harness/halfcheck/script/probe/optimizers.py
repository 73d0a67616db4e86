"""Keeps a list of the script's optimizers, with the tensors that each updates and what is known of its last step."""

import time
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from halfcheck.record.loop import OVERFLOWS, Provocation
from halfcheck.script.framework import Engine, LossScaler
from halfcheck.script.probe import callers
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.gradients import GradientTracker
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.patcher import Patcher
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.repetition import RepeatedGradient
from halfcheck.script.probe.shards import OwnedParams, Weight, weight_shapes
from halfcheck.script.probe.unwatched import UnwatchedSteps


@dataclass(eq=False)
class TrackedOptimizer:
    """What the probe remembers about one optimizer from step to step."""

    created_at: str
    first_rates: list[float | None]
    """The learning rate with which each group was created."""
    number: int | None = None
    """Optimizers are numbered in the order of their first steps. None before this one's first."""
    steps: int = 0
    """The number of this optimizer's steps that have been reported."""
    last_step: int = -1
    """The index of this optimizer's latest step. All optimizers' steps are counted together, from 0."""
    step_began: float = field(default_factory=time.monotonic)
    """The time at which the optimizer was made, or its last step was judged."""
    last_rates: list[float | None] = field(default_factory=list)
    last_call_stacks: set[int] = field(default_factory=set)
    """The call stacks of the backward passes that counted in the last step."""
    most_passes: int = 0
    """The most backward passes that have counted in one step."""
    engine_passes: list[TapedPass] = field(default_factory=list)
    """The backward passes since the last step, if the optimizer is behind an engine."""
    scaler: LossScaler | None = None
    provoke: Provocation | None = None
    """What the judge has ordered for the next step."""
    target: Weight | None = None
    """The weight that it has chosen for an overflow, if any."""
    has_injected_inf: bool = False
    repeated: RepeatedGradient | None = None
    """The gradient that a provoked step would repeat."""
    sizes: list[int] = field(default_factory=list)
    """The number of elements in each tensor, by which a new optimizer is recognised as this one's successor."""
    is_remade: bool = False
    """A successor has taken this optimizer's place since the last step."""
    was_skipped: bool = False
    """The optimizer has stepped in the part of the run that `--skip` leaves out."""
    has_faithful_clone: bool | None = None
    """For an optimizer without a rule, whether a clone has repeated its step. None until that has been tried."""
    has_tried_resuming: bool = False

    def first_lr(self, index: int) -> float | None:
        return self.first_rates[index] if index < len(self.first_rates) else None

    def peak_lr(self, index: int, group: dict[str, Any]) -> float | None:
        """Return the highest learning rate that the group at this index is known to reach."""
        rates = [learning_rate(group, key) for key in ("lr", "initial_lr", "max_lr")]
        present = learning_rate(group) or 0
        last = self.last_rates[index] if index < len(self.last_rates) else None
        has_stopped_rising = 0 < present <= (last or 0)
        if not has_stopped_rising:  # a warm-up by hand rises to the rate that the optimizer was created with
            rates.append(self.first_lr(index))
        return max((rate for rate in rates if rate is not None), default=None)


class HandOptimizer(Optimizer):
    """Lists the weights of a script that updates them by hand, or with an optimizer that is not torch's."""

    def __init__(self) -> None:
        self.param_groups = [{"params": []}]
        self.state = defaultdict(dict)

    def step(self, closure: Any = None) -> Any:
        raise NotImplementedError("only the script knows how its weights are updated")


@dataclass(frozen=True)
class OptimizerView:
    """An optimizer as it is at one moment. A framework may replace its tensors, or wrap it, at any time."""

    optimizer: Optimizer
    tracked: TrackedOptimizer
    engine: Engine | None
    params: OwnedParams


class OptimizerRegistry:
    """All optimizers that the script has created and still holds."""

    def __init__(
        self,
        *,
        patcher: Patcher,
        recorder: ScriptRecorder,
        frameworks: Frameworks,
        gradients: GradientTracker,
        unwatched: UnwatchedSteps,
    ) -> None:
        self.by_hand: HandOptimizer | None = None
        """Stands for whatever updates the weights, as long as the script has made no optimizer of torch's."""
        self.has_seen_optimizer = False
        self.stepped_in_backward: set[torch.Tensor] = set()
        self._unwatched = unwatched
        self._latest: dict[str, TrackedOptimizer] = {}  # by the line that created it
        self._patcher = patcher
        self._recorder = recorder
        self._frameworks = frameworks
        self._gradients = gradients
        self._tracked: weakref.WeakKeyDictionary[Optimizer, TrackedOptimizer] = weakref.WeakKeyDictionary()

    def register(self, optimizer: Optimizer) -> TrackedOptimizer:
        """Note an optimizer. Taping begins with the first, so that data and models load at full speed."""
        if not self._unwatched.to_skip:
            self._recorder.start()
        if optimizer not in self._tracked:
            self.has_seen_optimizer = True
            self.by_hand = None
            with self._patcher.unobserved():
                self._track(optimizer)
        return self._tracked[optimizer]

    def set_aside(self, optimizer: Optimizer) -> None:
        """Follow an optimizer that steps inside the backward pass as if its weights were updated by hand."""
        self._tracked.pop(optimizer, None)
        self.stepped_in_backward.update(tensors_of(optimizer))

    def hold_by_hand(self, tensors: Iterable[torch.Tensor]) -> None:
        """Follow the gradients of tensors that the script may update without an optimizer."""
        self.by_hand = self.by_hand or HandOptimizer()
        group = self.by_hand.param_groups[0]
        group["params"] = list(dict.fromkeys([*group["params"], *tensors]))
        if self.by_hand not in self._tracked:
            self._track(self.by_hand)

    def _track(self, optimizer: Optimizer) -> None:
        """An optimizer that a line makes anew, for weights of the same sizes, goes on where the last one stopped."""
        line = callers.source_line(outside=optimizer)
        sizes = [tensor.numel() for tensor in tensors_of(optimizer)]
        tracked = self._latest.get(line)
        if tracked and tracked.steps and tracked.sizes == sizes:
            tracked.is_remade = True
        else:
            tracked = TrackedOptimizer(line, [learning_rate(group) for group in optimizer.param_groups], sizes=sizes)
        self._tracked[optimizer] = self._latest[line] = tracked

    def view(self, optimizer: Optimizer) -> OptimizerView:
        engine = self._frameworks.engine(optimizer)
        params = dict(engine.masters) if engine else {x: self._gradients.shards(x) for x in tensors_of(optimizer)}
        return OptimizerView(optimizer, self._tracked[optimizer], engine, params)

    def views(self) -> list[OptimizerView]:
        return [self.view(optimizer) for optimizer in list(self._tracked) if self._is_in_use(optimizer)]

    def _is_in_use(self, optimizer: Optimizer) -> bool:
        return optimizer is self.by_hand or not isinstance(optimizer, HandOptimizer)

    def owned_weights(self) -> set[Weight]:
        """Return the weights that any optimizer updates."""
        return {weight for view in self.views() for weight in weight_shapes(view.params)}

    def record_script_changes(self) -> None:
        """Have the gradient tracker record what the script has done to all gradients since it last compared them."""
        for view in self.views():
            if not view.engine:
                self._gradients.record_script_changes(view.params)

    def pending_passes(self) -> set[TapedPass]:
        """Return the passes that a step of some optimizer may yet apply."""
        pending: set[TapedPass] = set()
        for view in self.views():
            pending.update(view.tracked.engine_passes, self._gradients.pending_passes(id(view.tracked), view.params))
        return pending

    def overflow_is_due(self) -> bool:
        return any(tracked.provoke in OVERFLOWS for tracked in self._tracked.values())

    def yet_to_step(self, names: WeightNames, reached: Collection[Weight]) -> list[str]:
        """Return the lines that created the optimizers which hold a model's weight that no step has covered yet."""
        owned = {view.tracked: weight_shapes(view.params) for view in self.views()}
        stepped = {weight for tracked, weights in owned.items() if tracked.number is not None for weight in weights}
        names.learn(weight for weights in owned.values() for weight in weights if weight not in stepped)
        lines = []
        for tracked, weights in owned.items():
            is_due = any(weight in names.owners or weight in reached for weight in weights.keys() - stepped)
            if is_due and not tracked.was_skipped and tracked.number is None:
                lines.append(tracked.created_at)
        return lines


def tensors_of(optimizer: Optimizer) -> list[Any]:
    """Return an optimizer's tensors, without those of lazy layers that have not run yet."""
    return [tensor for group in optimizer.param_groups for tensor in group["params"] if not is_lazy(tensor)]


def learning_rate(group: dict[str, Any], key: str = "lr") -> float | None:
    return None if group.get(key) is None else float(group[key])


def unwrapped(optimizer: Any) -> Any:
    """Return the optimizer behind the proxies that frameworks hand out."""
    attributes = getattr(optimizer, "__dict__", {})
    inner = attributes.get("optimizer") or attributes.get("_optimizer")
    if isinstance(inner, Optimizer) and inner is not optimizer:
        return unwrapped(inner)
    return optimizer

"""The stages of a step, in their order. Each is a function of a `StepPair` that returns None while the runs agree."""

from collections.abc import Callable

from halfcheck.diff.pair import StepPair
from halfcheck.diff.stages import clipping, data, draws, gradient, optimizer_state, rate, start, update
from halfcheck.diff.stages.parting import Obstacle, Parting

StageCheck = Callable[[StepPair], Parting | Obstacle | None]

TABLE: tuple[StageCheck, ...] = (
    start.same_weights_train,
    start.same_start,
    start.same_frozen_weights,
    update.nothing_between_steps,
    data.same_rows,
    data.same_targets,
    draws.same_draws,
    gradient.same_outcome,
    gradient.same_weighting,
    gradient.same_gradient,
    clipping.same_received_gradient,
    rate.same_rates,
    optimizer_state.same_loss_scale,
    optimizer_state.state_is_kept,
    optimizer_state.same_settings,
    optimizer_state.same_state,
    update.same_update,
)
# No earlier difference in the same step brings these about, so they are reported beside it.
INDEPENDENT: tuple[StageCheck, ...] = (
    rate.same_rates,
    optimizer_state.same_loss_scale,
    optimizer_state.state_is_kept,
    optimizer_state.same_settings,
)

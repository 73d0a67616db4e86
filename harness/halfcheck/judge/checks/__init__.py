"""The table of all checks, in the order in which they run. It serves the suite and scripts alike.

To add a check, write a function in a file of this folder that takes a step's `Facts` and yields findings, and give it
a row here. `check.Check` explains the columns of a row.
"""

from functools import partial

from halfcheck.judge.checks import (
    any_optimizer,
    buffers,
    drift,
    gradient,
    kernels,
    loop,
    optimizer_state,
    parallel,
    precision,
    ranks,
    resume,
    rounding,
    run,
    scale_law,
    scaler,
    schedule,
    skips,
    update,
    warnings,
    weights,
    whole_run,
)
from halfcheck.judge.checks.check import Check, has_loop, has_ranks, never, was_applied
from halfcheck.judge.verdict import CHECKS

AtStart = partial(Check, at=("start",))
Always = partial(Check, at=("start", "step"))
OnResume = partial(Check, at=("resume",))
# These measure one part of a script's loop, so passing one says little about its gradient.
OfLoop = partial(Check, when=has_loop, shown=never)
# A script may do these things for a while on purpose, so no single step proves them.
OfWholeRun = partial(Check, at=("end",), when=has_loop, shown=never)
Warns = partial(OfWholeRun, warns=True)

# fmt: off
TABLE = (
    Always("update", weights.tied_weights_stay_tied, ["untied"], needs=("first.weights.untied",), fatal=True),
    Always("precision", precision.masters_have_the_declared_dtype, ["master_dtype", "created_dtype"],
           needs=("expected.dtypes",)),
    Check("gradient", ranks.no_rank_waits_for_a_gradient, ["no_gradient"], when=ranks.have_just_parted, shown=never),
    Always("ranks", ranks.ranks_agree, ranks.DIFFERENCES, when=has_ranks, fatal=True),
    Always("ranks", ranks.ranks_hold_the_same_optimizer_state, ranks.STATE_DIFFERENCES,
           when=ranks.must_share_their_state, needs=("first.optimizer_state",), fatal=True),
    Always("update", update.nothing_has_moved_at_the_start, ["moved_at_start", "counted_at_start"],
           when=update.is_the_start, shown=lambda facts: facts.number == 0),
    AtStart("update", buffers.buffers_start_unchanged, ["buffer"], needs=("first.buffers",)),
    AtStart("scaler", scaler.scale_starts_as_set, ["wrong_start"], when=scaler.is_declared),

    OfLoop("gradient", loop.gradients_were_cleared, ["left_over"]),
    OfLoop("gradient", scale_law.passes_are_unscaled_by_their_scale, scale_law.MISMATCHES),
    OfLoop("gradient", scale_law.hooks_and_losses_ignore_the_scale, scale_law.SIGNATURES),
    OfLoop("gradient", scale_law.clipping_comes_after_unscaling, ["clipped_while_scaled"]),
    OfLoop("gradient", scale_law.clipping_comes_after_own_unscaling, ["clipped_while_scaled"]),
    OfLoop("gradient", scale_law.own_scale_comes_out_again, ["growth", "backoff"]),
    OfLoop("gradient", scale_law.repeated_gradient_ignores_the_scale, scale_law.SIGNATURES),
    Check("gradient", kernels.custom_backward_passes_use_their_gradient, ["wrong_backward"], shown=never),
    Check("gradient", kernels.workloads_backward_passes_are_derivatives, ["backward_differs"], shown=never),
    OfLoop("gradient", loop.mean_is_taken_once, ["accumulation_twice"]),
    OfLoop("gradient", loop.ranks_count_alike_in_all_weights, ["uneven_ranks"]),
    OfLoop("gradient", loop.clipping_takes_the_whole_norm, ["wrong_norm"]),

    Check("precision", precision.layers_have_the_declared_dtypes, ["compute_dtype", "weight_dtype"],
          when=precision.is_declared),
    Check("precision", precision.the_declared_layers_cast_to_fp8, ["compute_dtype"], when=precision.declares_fp8),
    Check("precision", kernels.declared_fp8_scales_fit, ["fp8_scale"], when=precision.declares_fp8),
    Check("precision", buffers.buffers_keep_their_bits, ["buffer_rounded"]),
    Check("cast", weights.weights_are_current, ["stale_at_start", "stale_weights"]),
    Check("resume", resume.checkpoint_was_loaded, ["not_loaded", "moments_differ"], at=("step", "resume"),
          when=resume.has_just_loaded),
    Check("scaler", scaler.scale_stops_at_the_floor, ["floor_passed"], when=scaler.is_declared),
    Check("run", run.training_has_not_diverged, ["diverged"], fatal=True),
    Check("skip", skips.overflows_are_skipped, ["not_skipped"]),
    Check("skip", skips.skips_leave_the_state_alone, ["state_moved", "state_created"]),
    Check("skip", skips.skips_have_a_reason_and_are_reported, ["healthy_skipped", "not_taken", "unreported"]),
    Check("update", update.state_is_finite, ["not_finite"], shown=never),
    Check("update", update.update_follows_the_optimizer, update.SIGNATURES, when=was_applied,
          shown=lambda facts: facts.first.update.measured),
    OfLoop("update", any_optimizer.weights_follow_their_gradient, ["never_moves"]),
    OfLoop("update", any_optimizer.updates_descend, ["climbs"]),
    OfLoop("update", any_optimizer.weight_decay_has_an_effect, ["decay_ignored"]),
    OfLoop("update", any_optimizer.schedule_has_an_effect, ["rate_ignored"]),
    Check("update", update.orthogonalized_updates_have_their_size, ["not_orthogonal"], when=update.is_orthogonalized),
    Check("update", update.stochastic_rounding_is_unbiased, ["biased_rounding"], when=was_applied, shown=never),
    Check("update", weights.frozen_weights_stay_frozen, ["frozen_moved"], when=was_applied,
          needs=("first.weights.frozen_moved",)),
    Check("gradient", gradient.the_gradient_is_true, gradient.SIGNATURES, when=was_applied,
          needs=("first.gradients",), shown=lambda facts: facts.has_gradient),
    OfLoop("gradient", parallel.copies_get_the_same_gradient, ["not_summed"], when=parallel.has_mesh),
    OfLoop("gradient", parallel.clipping_counts_each_weight_once, ["wrong_norm"], when=parallel.has_mesh),
    Check("update", buffers.buffers_change_as_in_fp32, ["buffer"], when=lambda facts: facts.has_gradient,
          needs=("first.buffers",)),
    Check("scaler", scaler.scale_follows_the_rule, scaler.SIGNATURES, when=scaler.can_be_followed),
    OfLoop("scaler", scaler.scaler_hears_of_each_overflow, ["not_lowered"]),
    Always("schedule", schedule.rates_follow_the_schedule, ["wrong_lr", "advanced_on_skip", "not_advanced"],
           when=lambda facts: not facts.first_non_finite, needs=("expected.schedule",), shown=schedule.has_scheduler),
    OfLoop("schedule", schedule.scheduler_holds_on_a_skip, ["advanced_on_skip"]),
    Check("schedule", schedule.rates_keep_their_proportion, ["wrong_lr"],
          when=lambda facts: facts.first.schedule.peak_rates),
    OfLoop("skip", skips.some_step_is_taken, ["always_skipped"], fatal=True),

    OnResume("resume", resume.resumed_run_agrees, ranks.DIFFERENCES + ranks.STATE_DIFFERENCES, when=resume.goes_on),
    OnResume("resume", resume.export_is_the_masters, ["wrong_export"], when=resume.has_just_loaded),

    OfWholeRun("ranks", ranks.ranks_come_together_again, ["masters_differ"]),
    OfWholeRun("update", whole_run.optimizer_holds_the_model, ["replaced_weights"]),
    OfWholeRun("gradient", whole_run.gradients_reach_the_weights, ["no_gradient"]),
    OfWholeRun("gradient", whole_run.gradients_are_used, ["accumulation_lost", "cleared"]),
    OfWholeRun("gradient", scale_law.untested_limits_allow_for_the_scale, ["clipped_while_scaled"]),
    OfWholeRun("gradient", parallel.clipping_by_hand_counts_each_weight_once, ["wrong_norm"], when=parallel.has_mesh),
    OfWholeRun("update", whole_run.updates_survive_rounding, ["swallowed"]),
    OfWholeRun("precision", kernels.fp8_scales_fit, ["fp8_scale"]),
    OfWholeRun("precision", precision.half_precision_is_used, ["compute_dtype"]),
    OfWholeRun("gradient", whole_run.some_weight_has_a_gradient, ["no_gradient"]),
    Check("drift", drift.loss_stays_in_the_band, ["drifted"], at=("end",), when=drift.can_be_measured),

    Warns("gradient", warnings.gradients_do_not_underflow, ["underflow"], at=("step",)),
    Warns("gradient", kernels.custom_backward_passes_are_derivatives, ["backward_differs"], at=("step",)),
    Warns("gradient", warnings.targets_are_the_next_tokens, ["shifted_targets"], at=("step",)),
    Warns("gradient", warnings.predictions_meet_their_own_targets, ["broadcast_loss"], at=("step",)),
    Warns("gradient", warnings.clipping_touches_a_gradient, ["idle_clipping"]),
    Warns("gradient", warnings.clipping_cuts_the_whole_sum, ["partial_clipping"]),
    Warns("gradient", warnings.clipping_counts_only_used_gradients, ["clipping_counts_unused"]),
    Warns("gradient", warnings.every_pass_is_used, ["unused_pass"]),
    Warns("gradient", warnings.every_term_has_a_gradient, ["dead_term"]),
    Warns("gradient", warnings.cached_gradients_meet_the_same_results, ["stale_cache"]),
    Warns("gradient", warnings.gathered_results_get_their_gradient, ["gathered_without_gradient"]),
    Warns("gradient", warnings.mean_is_a_mean, ["odd_weight"]),
    Warns("gradient", warnings.model_is_in_training_mode, ["evaluation_mode"]),
    Warns("ranks", warnings.ranks_get_different_data, ["same_data"]),
    Warns("ranks", optimizer_state.replicas_keep_the_same_state, ["state_differs"]),
    Warns("update", optimizer_state.state_dict_holds_all_state, ["lost_on_resume"]),
    Warns("update", warnings.optimizer_keeps_its_state, ["new_optimizer"]),
    Warns("update", rounding.each_weight_keeps_its_update, ["lost_updates"]),
    Warns("update", rounding.averages_keep_their_update, ["lost_updates"]),
    Warns("precision", rounding.no_place_costs_far_more_than_the_others, ["costly_rounding"], at=("step",)),
    Warns("precision", warnings.amp_is_not_switched_off, ["needs_gpu"]),
)
# fmt: on

# These failures leave no step to check, so whoever runs the stack reports them.
FAILED_RUNS = [
    "raised",
    "died",
    "hung",
    "mismatch",
    "miscounted",
    "incomplete_record",
    "nothing_judged",
    "no_reference",
]


def _signatures_of(column: str) -> list[str]:
    found = {name for check in TABLE if check.column == column for name in check.signatures}
    return sorted(found.union(FAILED_RUNS) if column == "run" else found)


SIGNATURES = {column: _signatures_of(column) for column in CHECKS}

"""Each check as a function of plain data: it finds its fault, and nothing in the same steps without that fault."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from halfcheck import Promise, ScalerPolicy, ScalerState, Scaling
from halfcheck.judge import checks
from halfcheck.judge.checks.check import Check
from halfcheck.judge.evidence import Evidence
from halfcheck.judge.judge import Judge
from halfcheck.judge.verdict import Verdict
from halfcheck.optimizers.deviations import Deviation
from halfcheck.optimizers.half_state import LostUpdate
from halfcheck.optimizers.rounding import Bias
from halfcheck.record.kernels import BackwardTrial, Fp8Cast, Fp8Use, LayerPass
from halfcheck.record.loop import Clip, Edit, Loop, Setup, WeightUsage
from halfcheck.record.passes import Unscaling
from halfcheck.record.scaling import DroppedOverflow, Repetition, ScaleEffect
from halfcheck.record.step import (
    Buffers,
    Checkpoint,
    EarlyChange,
    LossScale,
    OptimizerState,
    Precision,
    Schedule,
    StaleWeight,
    StateChange,
    Update,
    UpdateTrial,
    Weights,
)
from halfcheck.spec.expectations import DeclaredDtypes, DeclaredResume, DeclaredSchedule
from halfcheck.spec.scaler import ScalerModel
from tests.support.launch import signatures
from tests.support.loops import write
from tests.support.records import TRUE, WHOLE, FixedReference, applied, backward, judged, record, step, weights
from tests.support.scripts import judge_script

DTYPES = DeclaredDtypes(masters="fp32", created="fp32", working={"w": ["fp16"]}, stored={"w": "fp32"})
SCALER = ScalerModel.start(Scaling(initial=8.0, interval=2), ScalerPolicy())
MOVED, INFINITE = StateChange("master", "w"), FixedReference(TRUE * math.inf)
NEAR_OVERFLOW = FixedReference(TRUE, peak=1e9)
SCALED = [backward(factor=1024.0, scale=1024.0)]
SCALE = LossScale(before=1024.0, after=1024.0)
CASES = {}


def case(signature):
    """Register a function that is named after a check, and returns steps with the fault or without it."""

    def register(steps):
        CASES[steps.__name__] = steps, signature
        return steps

    return register


def loop(**changes):
    return Loop(place="train.py:9", **changes)


def update(**changes):
    return Update(**{"visible": {"w"}} | changes)


def in_half(**changes):
    return Precision(**{"computed_in": {"fp16"}} | changes)


def start(scale=None, rates=None, **expected):
    return step(record(number=0, scale=LossScale(after=scale), schedule=Schedule(next_rates=rates)), **expected)


@case("untied")
def tied_weights_stay_tied(wrong):
    return [step(record(weights=weights(untied={"head": "w"} if wrong else {})))]


@case("master_dtype")
def masters_have_the_declared_dtype(wrong):
    return [step(record(precision=in_half(state={("master", "w"): "fp16" if wrong else "fp32"})), dtypes=DTYPES)]


@case("weight_dtype")
def layers_have_the_declared_dtypes(wrong):
    return [step(record(precision=in_half(working={"w": {"fp32" if wrong else "fp16"}})), dtypes=DTYPES)]


@case("compute_dtype")
def half_precision_is_used(wrong):
    asked = loop(setup=Setup(asked={"bf16" if wrong else "fp16": "Accelerate"}))
    return [step(record(precision=in_half(), loop=asked))]


@case("no_gradient")
def no_rank_waits_for_a_gradient(wrong):
    def rank(digest):
        own = weights(digests_before={WHOLE: 1}, digests={WHOLE: digest})
        gradients = applied(TRUE, observed=False, slack={"w": 1e-6})
        return record(weights=own, gradients=gradients, schedule=Schedule(rates=[0.1]), precision=in_half())

    return [step(rank(1 if wrong else 2), rank(2), ranks_never_part=True, dtypes=DTYPES)]


@case("lrs_differs")
def ranks_agree(wrong):
    return [step(record(schedule=Schedule(rates=[0.1])), record(schedule=Schedule(rates=[0.2 if wrong else 0.1])))]


@case("counts_differ")
def ranks_hold_the_same_optimizer_state(wrong):
    states = [OptimizerState(digests={}, counts={"w": count}) for count in (1, 2 if wrong else 1)]
    return [step(*(record(optimizer_state=state) for state in states))]


@case("masters_differ")
def ranks_come_together_again(wrong):
    def rank(before, after):
        return record(weights=weights(digests_before={WHOLE: before}, digests={WHOLE: after}), loop=loop())

    return [step(rank(0, 1), rank(0, 2)), step(rank(1, 3), rank(2 if wrong else 1, 4))]


@case("counted_at_start")
def nothing_has_moved_at_the_start(wrong):
    return [step(record(early_changes=[EarlyChange("step count", "w", 1, True)] if wrong else []))]


@case("buffer")
def buffers_start_unchanged(wrong):
    return [step(record(number=0, buffers=Buffers({"b": TRUE}, {"b": TRUE * 2 if wrong else TRUE}))), step()]


@case("buffer")
def buffers_change_as_in_fp32(wrong):
    buffers = Buffers({"b": TRUE}, {"b": TRUE if wrong else TRUE * 2})
    return [step(record(buffers=buffers), reference=FixedReference(TRUE, buffers={"b": TRUE * 2}))]


@case("buffer_rounded")
def buffers_keep_their_bits(wrong):
    return [step(record(precision=Precision(rounded_buffers=["b"])), may_round_buffers=not wrong)]


@case("wrong_start")
def scale_starts_as_set(wrong):
    return [start(4.0 if wrong else 8.0, scaler=SCALER), step()]


@case("not_grown")
def scale_follows_the_rule(wrong):
    scales = [LossScale(before=8.0, after=8.0), LossScale(before=8.0, after=8.0 if wrong else 16.0)]
    return [start(8.0, scaler=SCALER), *(step(record(scale=scale), scaler=SCALER) for scale in scales)]


@case("floor_passed")
def scale_stops_at_the_floor(wrong):
    scaler = ScalerModel.start(Scaling(initial=1.0, floor=1.0), ScalerPolicy(floor_error="too low" if wrong else None))
    scale = LossScale(before=1.0, after=1.0)
    overflow = step(record(scale=scale, update=update(skipped=True)), reference=INFINITE, scaler=scaler)
    return [start(1.0, scaler=scaler), overflow, step(record(scale=scale), scaler=scaler)]


@case("left_over")
def gradients_were_cleared(wrong):
    return [step(record(loop=loop(left_over={"w": "train.py:7"} if wrong else {})))]


@case("not_unscaled")
def passes_are_unscaled_by_their_scale(wrong):
    scaled = replace(SCALED[0], unscalings=[Unscaling("train.py:7", 1024.0, 1.0 if wrong else 1024.0)])
    return [step(record(passes=[scaled], loop=loop(unscaled=not wrong)))]


@case("scale_dependent")
def hooks_and_losses_ignore_the_scale(wrong):
    return [step(record(loop=loop(scale_effects=[ScaleEffect("loss", "train.py:7", 1024.0, 30.0)] if wrong else [])))]


@case("scale_dependent")
def repeated_gradient_ignores_the_scale(wrong):
    runs = np.array([[1.0, 0.0], [1.0, wrong], [1.0, wrong], [1.0, 0.0]])
    repetition = Repetition([1024.0, 1.0, 1.0, 1024.0], (runs @ runs.T).tolist())
    return [step(record(loop=loop())), step(record(loop=loop(provoked="repeat_scaled", repetition=repetition)))]


@case("uneven_ranks")
def ranks_count_alike_in_all_weights(wrong):
    shapes = dict.fromkeys("uvw", TRUE.shape)
    return [step(record(weights=Weights(shapes=shapes), loop=loop(rank_divisors={"u": 2.0 if wrong else 1.0})))]


@case("wrong_backward")
def custom_backward_passes_use_their_gradient(wrong):
    trial = BackwardTrial("Head", "head.py:9", "assumes_ones" if wrong else "right", 1, 3.0)
    return [step(record(loop=loop(backward_trials=[trial])))]


@case("backward_differs")
def workloads_backward_passes_are_derivatives(wrong):
    trial = BackwardTrial("Head", "head.py:9", "differs" if wrong else "straight_through", 1, 0.5)
    return [step(record(backward_trials=[trial]))]


def in_fp8(backward_dtypes=("float8_e5m2",), casts=()):
    dtypes = {LayerPass("head", False): {"float8_e4m3fn"}, LayerPass("head", True): set(backward_dtypes)}
    precision = in_half(fp8=Fp8Use(dtypes, list(casts)))
    return [step(record(precision=precision), dtypes=replace(DTYPES, fp8_layers=frozenset({"head"})))]


@case("compute_dtype")
def the_declared_layers_cast_to_fp8(wrong):
    return in_fp8(backward_dtypes=[] if wrong else ["float8_e5m2"])


@case("fp8_scale")
def declared_fp8_scales_fit(wrong):
    error = 0.5 if wrong else 0.03
    return in_fp8(casts=[Fp8Cast(place="head", in_backward=False, dtype="e4m3", error=error, allowed=0.06, reach=2.0)])


@case("fp8_scale")
def fp8_scales_fit(wrong):
    def losing(error):
        cast = Fp8Cast(place="train.py:4", in_backward=False, dtype="e4m3", error=error, allowed=0.06, reach=2.0)
        return step(record(loop=loop(fp8_casts=[cast])))

    return [losing(0.5), losing(0.5 if wrong else 0.03), losing(0.5)]


@case("never_moves")
def weights_follow_their_gradient(wrong):
    return [step(record(update=update(trial=UpdateTrial(unmoved=["w"] if wrong else [])), loop=loop()))]


@case("rate_ignored")
def schedule_has_an_effect(wrong):
    scheduled = loop(scheduler_position=0 if wrong else None)
    return [step(record(update=update(trial=UpdateTrial(ignores_rate=True)), loop=scheduled))]


@case("climbs")
def updates_descend(wrong):
    return [step(record(update=update(trial=UpdateTrial(climbs=wrong)), loop=loop()))]


@case("decay_ignored")
def weight_decay_has_an_effect(wrong):
    return [step(record(update=update(trial=UpdateTrial(ignored_decay=0.1 if wrong else None)), loop=loop()))]


@case("not_lowered")
def scaler_hears_of_each_overflow(wrong):
    state = ScalerState(name="", scale=8.0 if wrong else 4.0, interval=100)
    after_overflow = loop(dropped_overflows=[DroppedOverflow("train.py:7", 8.0, True)])
    return [step(record(scale=LossScale(before=state.scale, state=state), loop=after_overflow))]


@case("growth")
def own_scale_comes_out_again(wrong):
    edits = [Edit(256.0, after, True, is_scalar=True) for after in (1.0, 0.5 if wrong else 1.0)]
    return [
        step(record(passes=[backward(own_weight=256.0)], precision=in_half(), loop=loop(edit=edit))) for edit in edits
    ]


@case("accumulation_twice")
def mean_is_taken_once(wrong):
    one = backward(Promise(by="Mine", weight=0.5), factor=0.5, own_divisors=[2] if wrong else [])
    return [step(record(passes=[one, one], loop=loop()))]


@case("clipped_while_scaled")
def clipping_comes_after_unscaling(wrong):
    clips = [Clip("train.py:8", 1.0, False, scale=1024.0 if wrong else 1.0)]
    return [step(record(passes=SCALED, loop=loop(unscaled=True, clips=clips)))]


@case("clipped_while_scaled")
def clipping_comes_after_own_unscaling(wrong):
    by_hand = loop(edit=Edit(1024.0, 1.0, True), clips=[Clip("train.py:8", 1.0, False, before_any_edit=wrong)])
    return [step(record(passes=[backward(own_weight=1024.0)], loop=by_hand))]


@case("clipped_while_scaled")
def untested_limits_allow_for_the_scale(wrong):
    clips = [Clip("train.py:8", 1.0 if wrong else 1024.0, False, scale=1024.0, may_allow_for_scale=True)]
    return [step(record(passes=SCALED, loop=loop(unscaled=True, clips=clips)))]


@case("wrong_norm")
def clipping_takes_the_whole_norm(wrong):
    def rank(key, norm):
        gradients = applied(TRUE[key[1] : key[1] + key[2]], key=key)
        clips = [Clip("train.py:8", 1.0, False, norm=norm)]
        return record(weights=weights(digests={key: 0}), gradients=gradients, loop=loop(clips=clips))

    return [step(rank(("w", 0, 2), 3.0), rank(("w", 2, 1), 4.0 if wrong else 3.0))]


@case("stale_weights")
def weights_are_current(wrong):
    return [step(), step(record(weights=weights(stale=[StaleWeight("w", "fp16")] if wrong else [])))]


@case("frozen_moved")
def frozen_weights_stay_frozen(wrong):
    return [step(record(weights=weights(frozen_moved=["base"] if wrong else [])))]


@case("not_loaded")
def checkpoint_was_loaded(wrong):
    return [step(record(checkpoint=Checkpoint(not_loaded=["w"] if wrong else [])))]


@case("diverged")
def training_has_not_diverged(wrong):
    return [step(), step(record(update=update(skipped=not wrong)), reference=INFINITE)]


@case("not_skipped")
def overflows_are_skipped(wrong):
    result = update(first_change=MOVED, first_non_finite=MOVED) if wrong else update(skipped=True)
    return [step(), step(record(update=result), reference=NEAR_OVERFLOW, skips_overflows=True)]


@case("state_moved")
def skips_leave_the_state_alone(wrong):
    skip = update(skipped=True, reported_skipped=True, first_change=MOVED if wrong else None)
    return [step(), step(record(update=skip), reference=NEAR_OVERFLOW)]


@case("healthy_skipped")
def skips_have_a_reason_and_are_reported(wrong):
    skip = update(skipped=True, reported_skipped=True)
    return [step(), step(record(update=skip), reference=None if wrong else NEAR_OVERFLOW)]


@case("always_skipped")
def some_step_is_taken(wrong):
    skip = record(update=update(skipped=True), scale=LossScale(before=0.5 if wrong else 2.0), loop=loop())
    return [step(skip, reference=NEAR_OVERFLOW), step(record(loop=loop()))]


@case("not_finite")
def state_is_finite(wrong):
    return [step(record(update=update(first_non_finite=MOVED if wrong else None)))]


@case("wrong_moment")
def update_follows_the_optimizer(wrong):
    deviations = [Deviation(weight="w", kind="exp_avg", method="rule", error=2, allowed=1)] if wrong else []
    return [step(record(update=update(deviations=deviations)))]


@case("not_orthogonal")
def orthogonalized_updates_have_their_size(wrong):
    move = TRUE / TRUE.norm() * (0.1 if wrong else 1)
    matrix = Weights(shapes={"w": torch.Size([1, 3])})
    return [step(record(weights=matrix, update=update(orthogonalized={WHOLE: move})))]


@case("biased_rounding")
def stochastic_rounding_is_unbiased(wrong):
    bias = Bias(due=1000, shortfall=900 if wrong else 9, variance=100)
    return [step(record(update=update(biases={"w": bias})))]


@case("sign")
def the_gradient_is_true(wrong):
    return [step(record(gradients=applied(-TRUE if wrong else TRUE)))]


@case("not_advanced")
def rates_follow_the_schedule(wrong):
    schedule = DeclaredSchedule(base_rates=[1.0], factors=(1.0, 0.5))
    after = record(schedule=Schedule(next_rates=[1.0 if wrong else 0.5]))
    return [start(rates=[1.0], schedule=schedule), step(after, schedule=schedule)]


@case("advanced_on_skip")
def scheduler_holds_on_a_skip(wrong):
    edited = loop(edit=Edit(1, math.inf, False))  # so that the skip itself is no finding
    skip = record(update=update(skipped=True, reported_skipped=False), schedule=Schedule(rates=[1.0]), loop=edited)
    return [step(skip), step(record(schedule=Schedule(rates=[0.5 if wrong else 1.0]), loop=loop()))]


@case("wrong_lr")
def rates_keep_their_proportion(wrong):
    return [step(record(schedule=Schedule(rates=[0.1, 0.1 if wrong else 0.2], peak_rates=[1.0, 2.0])))]


@case("replaced_weights")
def optimizer_holds_the_model(wrong):
    return [step(record(loop=loop(usage=WeightUsage(replaced={"w"} if wrong else set(), unheld={"v"}))))]


@case("no_gradient")
def gradients_reach_the_weights(wrong):
    usage = WeightUsage(detached={"w": "train.py:5"}, reached=set() if wrong else {"w"})
    return [step(record(loop=loop(usage=usage)))]


@case("no_gradient")
def some_weight_has_a_gradient(wrong):
    return [step(record(passes=[] if wrong else [backward()], loop=loop()))]


@case("accumulation_lost")
def gradients_are_used(wrong):
    return [step(record(loop=loop(discarded=places))) for places in (["train.py:7"], ["train.py:7"] if wrong else [])]


@case("swallowed")
def updates_survive_rounding(wrong):
    return [step(record(update=update(lost_to_rounding={"w": LostUpdate(1.0, 0.9 if wrong else 0.1)}), loop=loop()))]


@case("drifted")
def loss_stays_in_the_band(wrong):
    def curves(run):
        return np.array([1.0, 1.0 if run is None else 1.01])

    last = step(record(loss=2.0 if wrong else 1.02), loss_curves=curves)
    return [step(record(loss=1.0)), replace(last, fp32=None)]


def found(judge):
    return {name for finding in judge.verdict.findings for name in finding.signature}


def without(name):
    return tuple(check for check in checks.TABLE if check.run.__name__ != name)


@pytest.mark.parametrize("name", CASES)
def test_the_check_finds_its_fault_and_no_other_check_does(name, monkeypatch):
    steps, signature = CASES[name]
    assert found(judged(*steps(wrong=False))) == set()
    assert signature in found(judged(*steps(wrong=True)))
    monkeypatch.setattr(checks, "TABLE", without(name))
    assert signature not in found(judged(*steps(wrong=True)))


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({}, set()),
        ({"scale": LossScale(after=4.0)}, {"scale_differs"}),
        ({"weights": weights(digests={WHOLE: 1})}, {"masters_differ"}),
        ({"checkpoint": Checkpoint(misexported=["w"])}, {"wrong_export"}),
    ],
)
def test_a_resumed_run_is_held_against_the_unbroken_one(changes, wanted):
    unbroken = record(optimizer_state=OptimizerState(digests={}, counts={}))
    expected = step(resume=DeclaredResume(saved_after=1)).expected
    findings = Judge(Verdict()).see_resumed(Evidence([replace(unbroken, **changes)], expected), [unbroken])
    assert {name for finding in findings for name in finding.signature} == wanted


def test_every_check_has_a_case():
    """tests/script has those of the warnings, and in test_parallel.py those of a model that ranks share."""
    on_resume = {"resumed_run_agrees", "export_is_the_masters"}
    shared = {"copies_get_the_same_gradient", "clipping_counts_each_weight_once"}
    shared |= {"clipping_by_hand_counts_each_weight_once"}
    assert {check.run.__name__ for check in checks.TABLE if not check.warns} == CASES.keys() | on_resume | shared


@pytest.mark.parametrize(
    ("clean", "scales", "wanted"),
    [
        (0, (8.0, 8.0), set()),
        (0, (8.0, 16.0), {"grew_early"}),
        (98, (8.0, 16.0), set()),
        (99, (8.0, 16.0), set()),
        (99, (8.0, 32.0), {"wrong_growth"}),
    ],
)
def test_an_engines_scaler_is_followed_from_its_own_counters(clean, scales, wanted):
    states = [ScalerState(name="", scale=scale, interval=100, clean=clean) for scale in scales]
    steps = [
        step(record(scale=LossScale(before=state.scale, state=state), loop=loop(has_engine=True))) for state in states
    ]
    assert found(judged(*steps)) == wanted


def test_a_check_whose_part_is_missing_goes_under_not_judged_by_itself():
    (gap,) = judged(step()).verdict.not_tested
    assert gap.startswith("whether ") and "frozen weights stay frozen" in gap
    (gap,) = judged(step(record(weights=weights(frozen_moved=[])))).verdict.not_tested
    assert "frozen" not in gap


def test_a_known_finding_does_not_end_the_judging():
    steps = [step(record(gradients=applied(TRUE * 1.3))), step(record(gradients=applied(-TRUE)))]
    assert found(judged(*steps)) == {"unexplained"}
    assert found(judged(*steps, is_known=lambda finding: finding.step == 1)) == {"unexplained", "sign"}


def test_a_new_check_is_one_function_and_one_line_and_serves_both_commands(monkeypatch, rig, tmp_path):
    def rates_are_tiny(facts):
        if facts.first.schedule.rates[0] > 1e-9:
            yield facts.finding("large_rate", f"the step{facts.at_place} has a large learning rate")

    monkeypatch.setattr(checks, "TABLE", (*checks.TABLE, Check("schedule", rates_are_tiny, ["large_rate"])))
    assert {each.signature for each in rig.verdict("native_amp", "sgd").findings} == {("large_rate",)}
    assert signatures(judge_script(tmp_path, write(tmp_path))) == {"large_rate"}

"""The stages of the loss and of the gradient, which is the sum of the backward passes before any clipping."""

import math

from halfcheck.diff import gaps, rows
from halfcheck.diff.pair import StepPair
from halfcheck.diff.runs import RunStep
from halfcheck.diff.stages import factors, optimizer_state
from halfcheck.diff.stages.data import dealing
from halfcheck.diff.stages.parting import DiffStage, Obstacle, Parting, describe, of_gaps
from halfcheck.report.faults import percent
from halfcheck.spec.objective import is_same_factor
from halfcheck.words import some


def same_outcome(pair: StepPair) -> Parting | Obstacle | None:
    outcomes = {side.step.outcome: side for side in pair.sides}
    if broken := outcomes.get("not finite"):
        if len(outcomes) == 1:
            return Obstacle("not_finite", "both runs take a step that is not finite")
        message = f"{broken.label} takes a step that is not finite, and {pair.other(broken).label} does not"
        return Parting("gradient", "not_finite", message)
    if len(outcomes) == 1:
        return None
    skipping = outcomes["skipped"]
    scale = f" under its loss scale of {skipping.step.loss_scale:g}" if skipping.step.loss_scale else ""
    return optimizer_state.same_loss_scale(pair) or Obstacle(
        "overflow",
        f"{skipping.label} skips the step for an overflow{scale}, and {pair.other(skipping).label} takes it. That is "
        "a scaler's job, but the runs then train on different batches; begin with a lower scale",
    )


def same_weighting(pair: StepPair) -> Parting | None:
    """The weights of the targets are facts, so they count however small their effect on this step is."""
    one, two = map(_unevenness, pair.sides)
    if one is None or two is None or is_same_factor(one, two) or pair.gradient_factor:
        return None
    if len({sum(each.targets for each in side.step.passes) for side in pair.sides}) > 1:
        return None
    side = pair.one if one > two else pair.two
    if not pair.both_taken or gaps.total_share(pair.gradient_gaps) <= gaps.unit("fp32"):
        return None
    counts = some((f"{each.targets:,}" for each in side.step.passes), 4)
    message = (
        f"{side.label} takes a mean of means: its passes ({dealing(side)}) have {counts} targets, so one target "
        f"counts up to {max(one, two):.3g} times as much as another. Divide each summed loss by the targets of the "
        f"whole step. {_losses(pair)}, and the gradients are {percent(gaps.total_share(pair.gradient_gaps))} apart"
    )
    weights = tuple(gap.name for gap in gaps.beyond(pair.gradient_gaps))
    return Parting("loss", "mean_of_means", message, weights, gaps.total_share(pair.gradient_gaps))


def same_gradient(pair: StepPair) -> Parting | Obstacle | None:
    if not pair.gradient_differs:
        return _loss_alone(pair)
    found = pair.gradient_gaps
    stage: DiffStage = "loss" if pair.loss_differs(is_strict=False) else "gradient"
    losses = _losses(pair) if stage == "loss" else f"{_losses(pair)}, which rounding can explain"
    if factor := pair.gradient_factor:
        cause, words = factors.explain(pair, factor, "the gradient")
        return of_gaps(stage, cause, f"{words}. {losses}", found)
    if obstacle := _near_ties(pair):
        return obstacle
    cause, hint = _hint(pair, stage)
    return of_gaps(stage, cause, f"the gradient differs {describe(found)}. {losses}{hint}", found)


def _unevenness(side: RunStep) -> float | None:
    """Return how many times as much the heaviest target of a step counts as the lightest, where that shows."""
    passes = [each for each in side.step.passes if each.targets]
    if len(passes) == 1:
        return 1.0
    shares = [each.weight / each.targets for each in passes if each.weight]
    return max(shares) / min(shares) if shares and len(shares) == len(passes) else None


def _loss_alone(pair: StepPair) -> Parting | None:
    """A loss may differ to no effect, as by a constant. It counts if the gradient could not have shown the effect."""
    if not (pair.losses and pair.can_tell and pair.loss_differs(is_strict=True)):
        return None
    one, two = pair.losses
    share = abs(one - two) / max(abs(one), abs(two))
    if share > 2 * pair.sensitivity or gaps.total_share(pair.gradient_gaps) < share / 2:
        return None
    allowed = pair.loss_allowance(is_strict=True) / max(abs(one), abs(two))
    message = f"the losses are {percent(share)} apart, where rounding explains {percent(allowed)}. {_losses(pair)}"
    return Parting("loss", "unexplained", message, size=share)


def _losses(pair: StepPair) -> str:
    one, two = pair.losses or (math.nan, math.nan)
    return f"The step's loss is {one:.6g} in {pair.one.label} and {two:.6g} in {pair.two.label}"


def _near_ties(pair: StepPair) -> Obstacle | None:
    one, two = (side.step.choices for side in pair.sides)
    is_exact = not pair.growth.has_drifted and all(side.step.computed_in == "fp32" for side in pair.sides)
    if one is None or two is None or one == two or is_exact:
        return None
    return Obstacle(
        "near_ties",
        f"the gradient differs {describe(pair.gradient_gaps)}, but the model has also made other discrete choices, as "
        "a router does, and rounding alone can tip those. Compare two runs in fp32",
    )


def _hint(pair: StepPair, stage: DiffStage) -> tuple[str, str]:
    wrong = gaps.beyond(pair.gradient_gaps)
    for side in pair.sides:
        if not any(gaps.norm_of(side.weights[gap.name].gradient) for gap in wrong):
            return "no_gradient", f". Those weights get no gradient at all in {side.label}"
    if not pair.is_dealt_alike and any(side.step.has_batch_norm for side in pair.sides):
        return "batch_norm", (
            ". Batch norm takes its statistics from each rank's micro-batch, and those differ between the runs. "
            "SyncBatchNorm joins the ranks, and GroupNorm needs no batch"
        )
    if rows.are_same(pair.one.step, pair.two.step) is None and not pair.growth.has_same_rows:
        return "unexplained", ". The rows of data could not be seen, so they may be what differs"
    if not pair.is_dealt_alike:
        return "dealing", (
            f". The rows are the same, but {pair.one.label} has {dealing(pair.one)} and {pair.two.label} "
            f"{dealing(pair.two)}. A loss depends on that if it is a mean of means over unequal counts, or lets rows "
            "meet, as a contrastive or a balancing loss does"
        )
    if stage == "loss":
        return "unexplained", ". Nothing before it differs, so the model, its mode or the loss function does"
    return "unexplained", ""

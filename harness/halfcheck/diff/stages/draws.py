"""The stage of the random numbers that the forward passes draw."""

from halfcheck.diff.pair import StepPair
from halfcheck.diff.runs import RunStep
from halfcheck.diff.stages.parting import Obstacle, Parting
from halfcheck.record.summaries import Draw


def same_draws(pair: StepPair) -> Parting | Obstacle | None:
    if pair.gradient_factor or not (pair.gradient_differs or not pair.can_tell):
        return None
    if parting := _other_dropout(pair):
        return parting
    draw = differing_noise(pair)
    if draw is None or not (pair.can_tell or pair.resumed):
        return None
    what = "dropout masks" if draw.use == "dropout" else "random numbers"
    if pair.resumed and pair.is_dealt_alike:
        message = f"the {what} that are drawn at {draw.place} differ. The checkpoint loses the random state"
        return Parting("random numbers", "lost_random_state", message)
    remedies = (
        ["Pass --no-dropout to both runs"] if draw.use == "dropout" else ["Draw each row's from a seed of its own"]
    )
    if any(side.run.fingerprint.seed is None for side in pair.sides):
        remedies.append("--seed N" if draw.use == "dropout" else "pass --seed N")
    reason = "" if pair.is_dealt_alike else ", as they must where the rows are dealt out differently"
    return Obstacle(
        "other_draws",
        f"the runs draw different {what} at {draw.place}{reason}, and runs with different random numbers cannot "
        f"agree. {', or '.join(remedies)}",
    )


def unseeded(pair: StepPair, what: str) -> Obstacle | None:
    """Return an obstacle if a run's lack of a seed can explain that the runs do `what`."""
    labels = [side.label for side in pair.sides if side.run.fingerprint.seed is None]
    if not labels:
        return None
    who = "neither sets a seed" if len(labels) > 1 else f"{labels[0]} sets no seed"
    return Obstacle(
        "no_seed",
        f"the runs {what}, and {who}. Runs with different random numbers cannot agree; pass the same --seed N to both",
    )


def differing_noise(pair: StepPair) -> Draw | None:
    """Return the first draw of a kind that differs between the runs, other than those that may make up the data."""
    return _differing(pair, "dropout") or _differing(pair, "noise")


def have_changed_the_rows(pair: StepPair) -> bool:
    """Tell whether different noise came before the first layer, as in diffusion, so that the rows have to differ."""
    counts = {side.step.rows and side.step.rows.count for side in pair.sides}
    draw = differing_noise(pair)
    return bool(draw and draw.before_rows and len(counts) == 1)


def place_of_made_up_rows(pair: StepPair) -> str | None:
    draw = _differing(pair, "data")
    return draw.place if draw else None


def _draws(side: RunStep, use: str) -> list[Draw]:
    return [draw for draw in side.step.draws if draw.use == use]


def _differing(pair: StepPair, use: str) -> Draw | None:
    ones, twos = (_draws(side, use) for side in pair.sides)
    is_same = (sum(draw.checksum for draw in ones) - sum(draw.checksum for draw in twos)) % 2**32 == 0
    return None if is_same else [*ones, *twos][0]


def _other_dropout(pair: StepPair) -> Parting | None:
    rates = [sorted({round(1 - (draw.keep or 0), 6) for draw in _draws(side, "dropout")}) for side in pair.sides]
    if rates[0] == rates[1]:
        return None
    words = [
        f"{side.label} has " + (f"a dropout of {' and '.join(f'{rate:g}' for rate in own)}" if own else "no dropout")
        for side, own in zip(pair.sides, rates, strict=True)
    ]
    message = ", and ".join(words)
    if not all(rates):
        message += ". A model in evaluation mode has none, and nor has a run with --no-dropout"
    return Parting("loss", "other_dropout", message)

"""Warnings about rounding that a script has asked for, and that does it harm."""

from collections import defaultdict
from collections.abc import Iterator

from halfcheck.judge import half_weights
from halfcheck.judge.checks.whole_run import MOSTLY
from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.record.rounding import name_of_place
from halfcheck.spec.precision import DTYPES, roundoff
from halfcheck.words import some

# An average that stalls only while it is nearer to its weight than this share of that weight's size still follows it.
NEAR = 0.1


def no_place_costs_far_more_than_the_others(facts: Facts) -> Iterator[Finding]:
    if any("underflow" in each.signature for each in facts.warnings):  # a loss scale mends that, and no one line
        return
    assessment, costs = facts.rounding, facts.evidence.costs
    if not (assessment and assessment.dear and assessment.rest and costs):
        return
    first, *others = assessment.dear
    details, name = costs.details(first), assessment.distance.worst_tensor
    where = f"at {name_of_place(first)} (`{details.source}`)" if first.file else f"in {first.part}"
    if not first.file:
        where += f" (at {facts.first.passes[-1].place})"
    if others:
        where += f", and less so at {some(map(name_of_place, others))},"
    message = (
        f"rounding to {' and '.join(sorted(details.dtypes))} {where} puts the gradient of {name} "
        f"{assessment.distance.worst:.1%} from that of fp32, while all other places together cost it "
        f"{assessment.rest.errors.get(name, assessment.rest.worst):.1%}. Compute {'the first' if others else 'that'} "
        "in fp32; `halfcheck profile` says more"
    )
    yield facts.finding("costly_rounding", message, name)


def each_weight_keeps_its_update(facts: Facts) -> Iterator[Finding]:
    if half_weights.rate_may_rise(facts.steps) or any("swallowed" in each.signature for each in facts.findings):
        return
    shares = {name: lost.lost / lost.due for name, lost in half_weights.lost_by_weight(facts.steps).items() if lost.due}
    names = sorted((name for name, share in shares.items() if share > MOSTLY), key=lambda name: -shares[name])
    if names:
        optimizer = facts.first.optimizer
        message = (
            f"rounding swallows {shares[names[0]]:.0%} of the update that the optimizer from {optimizer.created_at} "
            f"makes to {names[0]}, even at the learning rate's peak of {half_weights.peak_lr(facts.steps):g}"
        )
        if names[1:]:
            message += f", and over half of that to {some(names[1:])}"
        yield facts.finding("lost_updates", f"{message}. Keep those weights in fp32", names[0], step=None)


def averages_keep_their_update(facts: Facts) -> Iterator[Finding]:
    by_place = defaultdict(list)
    for average in half_weights.averages(facts.steps):
        stalls_far_off = roundoff(DTYPES[average.dtype]) / average.rate > NEAR
        if average.lost > MOSTLY * average.due and stalls_far_off:
            by_place[average.place].append(average)
    for place, averages in by_place.items():
        share = sum(each.lost for each in averages) / sum(each.due for each in averages)
        names = some(dict.fromkeys(filter(None, (each.name for each in averages))))
        message = (
            f"the moving average at {place} is kept in {averages[0].dtype}, and rounding swallows {share:.0%} of its "
            f"update{f' in {names}' if names else ''}: it moves by {averages[0].rate:.2g} of its distance from the "
            "weights in each step. Keep it in fp32"
        )
        yield facts.finding("lost_updates", message, averages[0].name or None, step=None)

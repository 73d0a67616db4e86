"""The checks on what a checkpoint gives back when it is loaded."""

from collections.abc import Iterator

from halfcheck.judge.checks import ranks, scaler
from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding

UNBROKEN = "the run that never stopped"


def has_just_loaded(facts: Facts) -> bool:
    """The suite has a record for the load itself. A script shows it on the first step that follows."""
    return facts.first.checkpoint is not None and (facts.evidence.fp32 is None or facts.number == 1)


def goes_on(facts: Facts) -> bool:
    return facts.expected.resume is not None and not facts.expected.resume.weights_only


def checkpoint_was_loaded(facts: Facts) -> Iterator[Finding]:
    for record in facts.records:
        if record.checkpoint is None:
            continue
        for name in record.checkpoint.not_loaded:
            message = "after a checkpoint was loaded for its weights, its master is not the saved one"
            yield facts.finding("not_loaded", message, name, rank=record.rank)
        for state in record.checkpoint.unwanted_state:
            message = f"only the weights were to be loaded, yet its {state.kind} is not zero"
            yield facts.finding("moments_differ", message, state.weight, rank=record.rank)


def export_is_the_masters(facts: Facts) -> Iterator[Finding]:
    assert facts.first.checkpoint
    export = "the fp32 model that the framework hands out"
    for name in facts.first.checkpoint.not_exported:
        yield facts.finding("wrong_export", f"{export} lacks it", name, rank=0, tags=("missing",))
    for name in facts.first.checkpoint.misexported:
        yield facts.finding("wrong_export", f"{export} has other values", name, rank=0)


def resumed_run_agrees(facts: Facts) -> Iterator[Finding]:
    resume = facts.expected.resume
    assert resume
    just_loaded = facts.number == resume.saved_after
    when = "straight after loading" if just_loaded else "after resuming"
    since = [past for past in facts.history if past.first.number > resume.saved_after]
    scale_of_new_scaler = scaler.scale_after(facts.expected, since)
    for record, unbroken in zip(facts.records, facts.unbroken, strict=False):
        found = [] if just_loaded else list(ranks.reported_skips_differ(record, unbroken, UNBROKEN))
        found += ranks.settings_differ(record, unbroken, UNBROKEN)
        if just_loaded or resume.bitwise:
            found += ranks.masters_differ(record, unbroken, UNBROKEN)
            found += ranks.optimizer_states_differ(record, unbroken, UNBROKEN)
        for each in found:
            restarted = each.signature == "scale_differs" and record.scale.after == scale_of_new_scaler
            as_if = "new_scaler" if restarted else None
            yield facts.finding(each.signature, f"{when}, {each.message}", each.weight, rank=record.rank, as_if=as_if)

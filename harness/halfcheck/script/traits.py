"""Describes a script's run in the terms that known issues match."""

from collections.abc import Sequence

from halfcheck.issues.traits import SCRIPT, RunTraits, contents_of_optimizer
from halfcheck.judge.facts import PastStep
from halfcheck.record.loop import Setup
from halfcheck.script.evidence import loop_of
from halfcheck.script.messages import Crashed
from halfcheck.spec.precision import coarsest

# The probe knows the settings of SGD and Adam alone. These optimizers are told by the name of their class.
KINDS_WITHOUT_SETTINGS = {"rmsprop", "adafactor", "muon"}


def of_script(target: str, ranks: int, history: Sequence[PastStep], crash: Crashed | None = None) -> RunTraits:
    """`ranks` is the number that were started. It counts only if no step tells the true one."""
    records = [past.first for past in history]
    setup = crash.setup if crash else Setup()
    contents = {SCRIPT}
    if records:
        setup, ranks = loop_of(records[-1]).setup, records[-1].ranks
    elif crash:
        contents |= contents_of_optimizer([crash.settings])
    for record in records:
        contents |= contents_of_optimizer(group.settings for group in record.optimizer.groups)
        contents |= {record.optimizer.kind.lower()} & KINDS_WITHOUT_SETTINGS
        contents.update("clip_value" if clip.by_value else "clip_norm" for clip in loop_of(record).clips)
        if len(record.passes) > 1:
            contents.add("accumulation")
    return RunTraits(
        scenario=SCRIPT,
        about=target,
        strategy="_".join(setup.frameworks) or "plain",
        # An issue of one framework also holds where another one drives it.
        other_strategies=tuple(setup.frameworks),
        precision=coarsest(name for record in records for name in record.precision.computed_in),
        ranks=ranks,
        contents=frozenset(contents),
        versions={name: str(version) for name, version in setup.versions.items()},
    )

"""The warnings about the state of a script's optimizer: between its ranks, and across a resume."""

from collections.abc import Iterator

from halfcheck.judge.checks.ranks import first_unequal_shard
from halfcheck.judge.facts import Facts
from halfcheck.judge.replicas import labels, replicas_in
from halfcheck.judge.verdict import Finding
from halfcheck.record.step import StepRecord
from halfcheck.words import some

# As a share of the weights' movement. Loading rounds some state, such as an fp64 number beside fp32 weights.
NEGLIGIBLE_GAP = 0.01


def replicas_keep_the_same_state(facts: Facts) -> Iterator[Finding]:
    """Ranks that get different gradients, or whose optimizer may talk to the others, keep their own state by design."""
    steps = [records for records in facts.steps if records[0].is_natural]
    if not steps or _has_no_faithful_clone(facts) or any(map(_have_parted, steps)):
        return
    if not all(pair.have_the_same_gradients for records in steps for pair in replicas_in(records)):
        return
    for pair in replicas_in(steps[-1]):
        # One rank alone may keep an entry for its log.
        unequal = [entry for entry in pair.unequal_after() if entry in pair.earlier.after and entry in pair.later.after]
        if unequal:
            optimizer = facts.first.optimizer
            message = (
                f"the {optimizer.kind} from {optimizer.created_at} has another {some(labels(unequal))} than on rank "
                f"{pair.earlier_rank}. The weights still agree, but they part once a step uses that, and a checkpoint "
                "from one rank lacks the other's. Make or load the state alike on all ranks"
            )
            yield facts.finding("state_differs", message, unequal[0].weight, rank=pair.rank, step=steps[-1][0].number)


def state_dict_holds_all_state(facts: Facts) -> Iterator[Finding]:
    trials = [records[0].update.resume for records in facts.steps]
    for trial in filter(None, trials):
        if trial.gap and trial.gap > NEGLIGIBLE_GAP and not _has_no_faithful_clone(facts):
            optimizer = facts.first.optimizer
            message = (
                f"the {optimizer.kind} from {optimizer.created_at} does not get {some(trial.lost) or 'all its state'} "
                f"back from its state_dict: a clone that is resumed from that is off by {trial.gap:.0%} of the next "
                f"{trial.steps} steps. Keep all state in self.state or in the groups, and mind that load_state_dict "
                "casts it to the weight's dtype"
            )
            yield facts.finding("lost_on_resume", message, step=None)


def _has_no_faithful_clone(facts: Facts) -> bool:
    """Tell whether no clone could repeat the optimizer, as when it exchanges tensors with other ranks."""
    kind = facts.first.optimizer.kind
    return any(kind in record.update.not_repeatable for records in facts.steps for record in records)


def _have_parted(records: list[StepRecord]) -> bool:
    return first_unequal_shard([record.weights.digests for record in records]) is not None

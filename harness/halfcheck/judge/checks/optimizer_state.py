"""The warnings about the state of a script's optimizer: between its ranks, and across a resume."""

from collections.abc import Iterator

from halfcheck.judge.checks.ranks import first_unequal_shard
from halfcheck.judge.facts import Facts
from halfcheck.judge.replicas import labels, replicas_in
from halfcheck.judge.verdict import Finding
from halfcheck.optimizers.resuming import ResumeTrial
from halfcheck.record.step import StepRecord
from halfcheck.words import some

# As a share of the weights' movement. Rounding a momentum once to bf16 does no harm, but it turns some signs of
# Lion's update, which leaves a gap of about 1%.
NEGLIGIBLE_GAP = 0.1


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
    if _has_no_faithful_clone(facts):
        return
    for trial in filter(None, (records[0].update.resume for records in facts.steps)):
        if loss := _loss_in(trial):
            optimizer = facts.first.optimizer
            message = (
                f"the {optimizer.kind} from {optimizer.created_at} {loss}. Keep all state in self.state or in the "
                "groups, and mind that load_state_dict casts it to the weight's dtype"
            )
            yield facts.finding("lost_on_resume", message, step=None)


def _loss_in(trial: ResumeTrial) -> str | None:
    """Say what a resume has cost, if it is worth a warning."""
    opening = f"does not get {some(trial.lost) or 'all its state'} back from its state_dict: a clone that is resumed"
    if trial.error:
        return f"{opening} from that raises in a step ({trial.error})"
    if trial.gap and trial.gap > NEGLIGIBLE_GAP:
        return f"{opening} from that is off by {trial.gap:.0%} of the next {trial.steps} steps"
    if trial.narrowed:
        return f"gets {some(trial.narrowed)} back from its state_dict in half precision, and keeps it so from then on"
    return None


def _has_no_faithful_clone(facts: Facts) -> bool:
    """Tell whether no clone could repeat the optimizer, as when it exchanges tensors with other ranks."""
    kind = facts.first.optimizer.kind
    return any(kind in record.update.not_repeatable for records in facts.steps for record in records)


def _have_parted(records: list[StepRecord]) -> bool:
    return first_unequal_shard([record.weights.digests for record in records]) is not None

"""The checks that the ranks agree, bit for bit."""

from collections.abc import Iterator
from typing import NamedTuple

from halfcheck.judge.facts import Facts
from halfcheck.judge.replicas import labels, replicas_in
from halfcheck.judge.verdict import Finding
from halfcheck.record.step import ShardKey, StepRecord
from halfcheck.spec.state_kinds import MASTER
from halfcheck.tensors.values import norm
from halfcheck.words import some

DIFFERENCES = ["skipped_differs", "scale_differs", "lrs_differs", "masters_differ"]
STATE_DIFFERENCES = ["moments_differ", "counts_differ", "shared_state_differs"]


class Difference(NamedTuple):
    """One thing in which two records of the same step differ."""

    signature: str
    message: str
    weight: str | None = None


def ranks_agree(facts: Facts) -> Iterator[Finding]:
    first = facts.first
    tags = (first.scale.state.name,) if first.scale.state else ()
    for record in facts.records[1:]:
        found = [*_skips_differ(facts, record), *settings_differ(record, first, "rank 0")]
        if facts.expected.ranks_never_part:
            found += masters_differ(record, first, "rank 0")
        for each in found:
            yield facts.finding(each.signature, each.message, each.weight, rank=record.rank, tags=tags)


def must_share_their_state(facts: Facts) -> bool:
    """The ranks of a script may each keep state of their own, so `optimizer_state.py` only warns of that."""
    return len(facts.records) > 1 and facts.first.loop is None


def ranks_hold_the_same_optimizer_state(facts: Facts) -> Iterator[Finding]:
    for record in facts.records[1:]:
        for each in optimizer_states_differ(record, facts.first, "rank 0"):
            yield facts.finding(each.signature, each.message, each.weight, rank=record.rank)


def have_just_parted(facts: Facts) -> bool:
    dtypes = facts.expected.dtypes
    parted = any(record.weights.digests != facts.first.weights.digests for record in facts.records)
    # Half weights without masters may stay as they are whatever their gradient.
    has_masters = dtypes is not None and dtypes.masters == "fp32"
    return facts.expected.ranks_never_part and parted and has_masters and facts.was_applied


def no_rank_waits_for_a_gradient(facts: Facts) -> Iterator[Finding]:
    """DDP reduces nothing while it waits for a gradient that never comes, so that may be why the ranks have parted."""
    first, true = facts.first, facts.fp32.result.gradients
    slack = first.gradients.slack if first.gradients else {}
    groups = zip(facts.expected.groups, first.schedule.rates, strict=True)
    moving = {name for names, rate in groups if rate for name in names}
    for key, digest in first.weights.digests.items():
        name = key[0]
        would_show = name in moving and name in true and name in slack and norm(true.kept[name]) > slack[name]
        if would_show and digest == first.weights.digests_before.get(key):
            yield facts.finding("no_gradient", "the loss depends on it, yet no gradient reached it", name, rank=0)


def ranks_come_together_again(facts: Facts) -> Iterator[Finding]:
    """Ranks that a script brings together again, as local SGD does, have not drifted."""
    steps = facts.steps
    ended_apart = [first_unequal_shard([record.weights.digests for record in records]) for records in steps]
    began_apart = [first_unequal_shard([record.weights.digests_before for record in records]) for records in steps]
    rejoined = any(ended and not began for ended, began in zip(ended_apart, began_apart[1:], strict=False))
    is_explained = facts.first.mesh and any(
        each.check == "gradient" or "skipped_differs" in each.signature for each in facts.earlier_findings
    )
    if rejoined or is_explained or not ended_apart[-1]:
        return
    number, (rank, name) = next((number, each) for number, each in enumerate(ended_apart, 1) if each)
    if began_apart[0]:
        why = "they start from different weights. Seed all ranks alike, or broadcast the weights from rank 0"
    elif cause := _cause_beside_the_gradient(facts, steps[number - 1], rank, name):
        why = cause
    else:
        passes = steps[number - 1][0].passes
        place = f", at {passes[-1].place}," if passes else ""
        why = (
            f"they step{facts.at_place} on different gradients. The last backward pass{place} has to be averaged over "
        )
        why += _over_which_ranks(steps[number - 1], name, rank)
    yield facts.finding("masters_differ", f"the ranks drift apart: {why}", name, step=number, rank=rank)


def _over_which_ranks(records: list[StepRecord], name: str, rank: int) -> str:
    """Name the ranks that hold the same part of a weight as this one."""
    own = {key for key in records[rank].weights.digests if key[0] == name}
    other = next(each.rank for each in records if not own.isdisjoint(each.weights.digests))
    if (mesh := records[0].mesh) and (axis := mesh.axis_of(other, rank)):
        return str(axis)
    loop = records[rank].loop
    for group, axis_name in loop.declared_axes.items() if loop else ():
        if other in group and axis_name:
            return f'the axis "{axis_name}" too'
    return "the ranks: wrap the model in DDP, and call the wrapper outside no_sync()"


def _cause_beside_the_gradient(facts: Facts, records: list[StepRecord], rank: int, name: str) -> str | None:
    """Say why a weight has parted on this rank, if its optimizer was given the same gradients as on another."""
    pairs = [pair for pair in replicas_in(records) if pair.rank == rank and name in pair.weights]
    if not pairs or not pairs[0].have_the_same_gradients:
        return None
    pair, optimizer = pairs[0], facts.first.optimizer
    opening = f"they step{facts.at_place} on the same gradients, but the {optimizer.kind} from {optimizer.created_at}"
    if unequal := [entry for entry in pair.unequal_before() if entry.weight in (name, None)]:
        return (
            f"{opening} begins with another {some(labels(unequal))} than on rank {pair.earlier_rank}. "
            "Make or load its state alike on all ranks"
        )
    if unequal := [entry for entry in pair.unequal_after() if entry.weight in (name, None)]:
        return (
            f"{opening} makes another {some(labels(unequal))} of them than on rank {pair.earlier_rank}. "
            "If it draws random numbers, give it the same on all ranks"
        )
    return (
        f"they step{facts.at_place} on the same gradients and the same state, so look for another learning rate, "
        "random numbers in the optimizer, or a change by hand on one rank"
    )


def reported_skips_differ(record: StepRecord, other: StepRecord, whose: str) -> Iterator[Difference]:
    own, theirs = record.update.reported_skipped, other.update.reported_skipped
    if own != theirs:
        yield Difference("skipped_differs", f"skipped is {own}, and {theirs} on {whose}")


def settings_differ(record: StepRecord, other: StepRecord, whose: str) -> Iterator[Difference]:
    if record.scale.after != other.scale.after:
        yield Difference("scale_differs", f"scale is {record.scale.after}, and {other.scale.after} on {whose}")
    own, theirs = (each.schedule.next_rates or each.schedule.rates for each in (record, other))
    if record.mesh and record.mesh.has("pipeline"):  # its stages have other weights, and so may have other groups
        own, theirs = ([max(filter(None, each), default=0.0)] for each in (own, theirs))
    if own != theirs:
        yield Difference("lrs_differs", f"lrs is {own}, and {theirs} on {whose}")


def masters_differ(record: StepRecord, other: StepRecord, whose: str) -> Iterator[Difference]:
    own, theirs = record.weights.digests, other.weights.digests
    for key in own | theirs:
        if own.get(key) != theirs.get(key):
            yield Difference("masters_differ", f"its {MASTER} differs from {whose}", key[0])


def optimizer_states_differ(record: StepRecord, other: StepRecord, whose: str) -> Iterator[Difference]:
    own, theirs = record.optimizer_state, other.optimizer_state
    assert own and theirs
    for kind, name in own.digests | theirs.digests:
        if own.digests.get((kind, name)) != theirs.digests.get((kind, name)):
            yield Difference("moments_differ", f"its {kind} differs from {whose}", name)
    for name in own.counts | theirs.counts:
        count, their_count = own.counts.get(name, 0), theirs.counts.get(name, 0)
        if count != their_count:
            yield Difference("counts_differ", f"its step count is {count}, and {their_count} on {whose}", name)
    for label in own.shared | theirs.shared:
        if own.shared.get(label) != theirs.shared.get(label):
            yield Difference("shared_state_differs", f"the optimizer's {label} differs from {whose}")


def _skips_differ(facts: Facts, record: StepRecord) -> Iterator[Difference]:
    if record.update.skipped == facts.first.update.skipped:
        yield from reported_skips_differ(record, facts.first, "rank 0")
        return
    scaler = facts.first.scale.state
    by = f" by {scaler.name}" if scaler else ""
    rank = record.rank if record.update.skipped else 0
    message = f"the step{facts.at_place} is skipped{by} on rank {rank}, and taken on another rank"
    if axis := facts.first.mesh and facts.first.mesh.axis_of(0, record.rank):
        message += f". Each rank sees only its own gradients: all-reduce the flag for an overflow over {axis}"
    yield Difference("skipped_differs", message)


def first_unequal_shard(ranks: list[dict[ShardKey, int]]) -> tuple[int, str] | None:
    """Return the first rank and weight of which an earlier rank holds the same shard with other values."""
    seen: dict[ShardKey, int] = {}
    for rank, digests in enumerate(ranks):
        for key, digest in digests.items():
            if seen.setdefault(key, digest) != digest:
                return rank, key[0]
    return None

"""Reads each state of a case against the one before it, into step records."""

from dataclasses import dataclass, field, replace
from typing import NoReturn, cast

from halfcheck.errors import NoReference
from halfcheck.judge import objective
from halfcheck.judge.evidence import Evidence, Fp32Step
from halfcheck.optimizers import RULES
from halfcheck.record.passes import BackwardPass, Loss
from halfcheck.record.step import (
    Buffers,
    LossScale,
    OptimizerInfo,
    OptimizerState,
    ParamGroup,
    Precision,
    Schedule,
    ShardKey,
    StepRecord,
    Update,
    Weights,
)
from halfcheck.replay.interface import Reference
from halfcheck.replay.step import TapedStep
from halfcheck.spec.case import Case
from halfcheck.spec.expectations import Expectations
from halfcheck.spec.precision import HALF, name_of
from halfcheck.spec.scenario import Optim
from halfcheck.spec.state_kinds import MASTER
from halfcheck.suite.reading import checkpoint, expectations, start, validation, working
from halfcheck.suite.reading.model import Inputs, ModelInfo
from halfcheck.suite.reading.update import Transition
from halfcheck.suite.recording.records import BUFFER, RECEIVED, RankState, StepState
from halfcheck.suite.references import TapedReferences
from halfcheck.tensors import store
from halfcheck.tensors.store import TensorStore


@dataclass(frozen=True)
class ReadStep:
    """The evidence for one step, with what the suite's own notes need beside it."""

    evidence: Evidence
    inputs: Inputs
    tapes: TapedStep
    transition: Transition


@dataclass(frozen=True)
class _NoReplay:
    """Stands for the reference of a step that could not be taped."""

    error: NoReference

    def __getattr__(self, _: str) -> NoReturn:
        raise self.error


@dataclass(frozen=True)
class StateReader:
    """The last state of a case, and the model as that state has it. Any method may raise `Incomplete`."""

    case: Case
    references: TapedReferences
    model: ModelInfo
    before: StepState | None = None
    at_start: checkpoint.Digests = field(default_factory=dict)

    @property
    def groups(self) -> list[tuple[Optim, list[str]]]:
        return self.case.scenario.optimizer.split(self.model.trainable)

    def read_start(self, state: StepState) -> Evidence:
        """Read the state before the first step."""
        validation.require_complete(self.case, self.model, state)
        records = self._records_with_dtypes(state)
        records[0].early_changes = list(start.early_changes(self.case, self.model, state))
        if self.case.scenario.optimizer.kind not in RULES and (received := state.tensors[RECEIVED]):
            # A step before training has a finding of its own. The twin takes it too, so that it shows only once.
            masters = {name: self.model.weights[name].to(x.dtype) for name, x in state.tensors[MASTER].kept.items()}
            self.references.update(TensorStore(masters), received, state.first.lrs)
        return Evidence(records, self._expected(state))

    def read_untied(self, state: StepState) -> Evidence | None:
        """Return evidence of nothing else if the stack has untied some weights, since no reference has that model."""
        if not (untied := validation.untied(self.model, state)):
            return None
        return Evidence([StepRecord(number=0, weights=Weights(untied=untied))], self._expected(state))

    def read_step(self, state: StepState, applied_before: int) -> ReadStep:
        """Read the state after a step, of which `applied_before` earlier ones were not skipped."""
        assert self.before
        case, model = self.case, self.model
        validation.require_complete(case, model, state)
        records = self._records_with_working_weights(state)
        inputs = working.inputs(case, model, state.number, state)
        tapes, promise = self.references.at(inputs), expectations.promise_of(case)
        for record, targets in zip(records, tapes.targets(), strict=True):
            record.passes = [
                BackwardPass("", Loss(float("nan"), reductions=["mean"], targets=count), replace(promise, rows=rows))
                for count, rows in targets
            ]
        expected = replace(self._expected(state), loss_weights=objective.promised(records))
        fp32 = Fp32Step(
            tapes.reweighted(expected.loss_weights),
            scale=records[0].loss_scale,
            narrowest=case.dtype,
            takes_norm=expected.clip_norm is not None,
        )
        transition = Transition(case, self.groups, self.before, state, fp32, self.references, applied_before)
        records[0].gradients = transition.gradients()
        records[0].update = transition.update()
        records[0].weights.frozen_moved = self._frozen_moved(state)
        for record in records[1:]:  # only rank 0 sends its tensors, and the others are held to its digests
            record.update.skipped = transition.was_skipped
        return ReadStep(Evidence(records, expected, fp32), inputs, tapes, transition)

    def read_without_reference(self, state: StepState, error: NoReference) -> Evidence:
        """Read what a step shows without a replay. The first check that asks for one gets this error."""
        fp32 = Fp32Step(cast(Reference, _NoReplay(error)), scale=1.0, narrowest=self.case.dtype)
        return Evidence(self._records_with_working_weights(state), self._expected(state), fp32)

    def read_free_step(self, state: StepState) -> Evidence:
        """Read a step of which only the loss was recorded."""
        records = [
            StepRecord(number=state.number, rank=index, ranks=self.case.ranks, loss=self._loss(rank))
            for index, rank in enumerate(state.records)
        ]
        is_last = state.number == self.case.scenario.steps
        curves = self.references.curve if is_last else None
        return Evidence(records, Expectations(dtype=self.case.dtype, loss_curves=curves))

    def read_resumed(self, state: StepState) -> Evidence:
        """Read a state of a resumed run, for comparing it with this reader's own last one."""
        records = self.records(state.records)
        if state.number == self.case.scenario.save_after:
            records[0].checkpoint = checkpoint.read(self.case, self.model.weights, state, self.at_start)
        return Evidence(records, self._expected(state))

    def records(self, ranks: list[RankState]) -> list[StepRecord]:
        """Return records with all that the ranks report themselves, and nothing that needs a tensor."""
        before = self.before.records if self.before else ranks
        return [self._record(index, rank, before[min(index, len(before) - 1)]) for index, rank in enumerate(ranks)]

    def going_on_from(self, state: StepState) -> "StateReader":
        weights = self.model.weights | state.tensors[MASTER]
        buffers = {**self.model.buffers, **state.tensors[BUFFER]}
        model = replace(self.model, weights=weights, buffers=buffers)
        return replace(self, before=state, model=model, at_start=self.at_start if self.before else state.first.digests)

    def after_a_dummy_step(self) -> "StateReader":
        """Return a reader that knows the weights from before that step, on which the layers may go on running."""
        return replace(self, model=replace(self.model, unmoved=self.model.weights))

    def after_judging(self, step: ReadStep, overflowed: bool) -> "StateReader":
        """Return a reader that has forgotten what this step has made untrue of the model."""
        handed, half_buffers = step.inputs.buffers, step.transition.fp32.result.half_buffers
        narrowed = {name for name in half_buffers if name in handed and handed[name].dtype not in HALF}
        own_buffers = {name: value for name, value in self.model.own_buffers.items() if name not in narrowed}
        unmoved = self.model.unmoved if overflowed else TensorStore()
        return replace(self, model=replace(self.model, own_buffers=own_buffers, unmoved=unmoved))

    def _expected(self, state: StepState) -> Expectations:
        return expectations.of_step(self.case, self.model, state.number)

    def _record(self, index: int, rank: RankState, before: RankState) -> StepRecord:
        shapes = {name: self.model.weights.kept[name].shape for _, names in self.groups for name in names}
        groups = [
            ParamGroup(names, settings, orthogonalizes=settings.kind == "muon") for settings, names in self.groups
        ]
        entries = {key: digest for key, digest in rank.digests.items() if key[0] != MASTER}
        return StepRecord(
            number=rank.step,
            rank=index,
            ranks=self.case.ranks,
            optimizer=OptimizerInfo(kind=self.case.scenario.optimizer.kind, groups=groups),
            loss=self._loss(rank),
            weights=Weights(
                shapes=shapes, digests_before=self._digests(before), digests=self._digests(rank), untied={}
            ),
            update=Update(reported_skipped=rank.skipped),
            scale=LossScale(before=before.scale, after=rank.scale),
            schedule=Schedule(rates=list(before.lrs), next_rates=rank.lrs),
            optimizer_state=OptimizerState(digests=entries, counts=rank.counts, shared=rank.shared or {}),
        )

    def _digests(self, rank: RankState) -> dict[ShardKey, int]:
        """A strategy reports whole weights, so each is one shard."""
        sizes = {name: value.numel() for name, value in self.model.weights.kept.items()}
        return {
            (name, 0, sizes.get(name, 0)): digest for (kind, name), digest in rank.digests.items() if kind == MASTER
        }

    def _records_with_dtypes(self, state: StepState) -> list[StepRecord]:
        records = self.records(state.records)
        for record, rank in zip(records, state.records, strict=True):
            observed = rank.observed
            record.precision = Precision(
                computed_in=set().union(*observed.outputs.values()),
                layers=observed.outputs,
                working={name: {dtype for dtype, _ in versions} for name, versions in observed.weights.items()},
                created=observed.created,
                fp8=observed.fp8,
            )
        records[0].precision.state = {(kind, name): name_of(value.dtype) for kind, name, value in state.state()}
        records[0].buffers = Buffers(self.model.buffers, state.tensors[BUFFER])
        return records

    def _records_with_working_weights(self, state: StepState) -> list[StepRecord]:
        records = self._records_with_dtypes(state)
        find_stale = working.StaleWeightFinder(self.case, self.model)
        for record, rank in zip(records, state.records, strict=True):
            record.precision.rounded_buffers = working.rounded_buffers(self.case, self.model, rank.observed)
            record.weights.stale = find_stale(rank.observed)
        return records

    def _loss(self, rank: RankState) -> float | None:
        """Return the mean of a rank's losses, or the sum of losses that were each divided by the count of targets."""
        if not rank.observed.losses:
            return None
        window = self.case.scenario.window(rank.step)
        terms = {"batches": 1, "rank_tokens": window, "tokens": window * self.case.ranks}
        losses = rank.observed.losses
        return sum(losses) / len(losses) * terms[self.case.policy.objective]

    def _frozen_moved(self, state: StepState) -> list[str]:
        frozen = {name: x for name, x in state.tensors[MASTER].kept.items() if name not in self.model.trainable}
        return [name for name, value in frozen.items() if not store.equal(value, self.model.weights.kept[name])]

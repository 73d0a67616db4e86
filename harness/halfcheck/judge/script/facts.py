"""Everything that is known about one step of a script. Each costly fact is computed once, on demand."""

import glob
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from halfcheck.judge.gradient.diagnosis import Diagnosis
from halfcheck.judge.script import objective
from halfcheck.judge.verdict import Finding
from halfcheck.optimizers.rule import Recovered
from halfcheck.record.step import ShardKey, StepRecord
from halfcheck.replay.interface import Peaks, Result
from halfcheck.replay.noise import Noise
from halfcheck.replay.totals import Totals
from halfcheck.script.messages import ReplayRequest
from halfcheck.spec.case import Case
from halfcheck.spec.policy import Policy
from halfcheck.spec.precision import DTYPES
from halfcheck.spec.scenario import Group, Optim, Scenario
from halfcheck.tensors import store
from halfcheck.tensors.store import LazyTensor, TensorStore

AskRanks = Callable[[list[ReplayRequest]], list[Any]]  # puts one question to each rank, and returns their answers
SCENARIO = "script"
FP32 = torch.finfo(torch.float32)


def precision_of(dtypes: Iterable[str]) -> str:
    """Return the coarsest of these dtypes."""
    return min({*dtypes, "fp32"} & DTYPES.keys(), key=lambda name: -torch.finfo(DTYPES[name]).eps)


@dataclass(frozen=True)
class RankReplays:
    """The gradient of a step in fp32, which each rank computes for its own passes."""

    ask: AskRanks
    weights: objective.Weights
    precision: torch.dtype

    def run(self, noise: Noise | None = None, scale: float = 1.0, kept: range | None = None) -> Result:
        questions = []
        for rank, own in enumerate(self.weights):
            weights = [weight * (kept is None or index in kept) for index, weight in enumerate(own)]
            questions.append(ReplayRequest("run", (weights, noise and noise.named(rank), scale, self.precision)))
        results: list[Result] = self.ask(questions)
        gradients = results[0].gradients
        if len(results) > 1 or scale != 1:
            totals = Totals(noise if len(results) > 1 else None, self.precision)
            for result in results:
                for name, gradient in result.gradients.items():
                    totals.add(name, gradient / len(results))
            gradients = totals.over(scale)
        loss, kinked = sum(each.loss for each in results) / len(results), any(each.kinked for each in results)
        return replace(results[0], gradients=gradients, loss=loss, kinked=kinked)


@dataclass
class Facts:
    records: list[StepRecord]
    history: list[list[StepRecord]]
    """The records of all earlier steps, of every optimizer. They have lost their tensors."""
    last_applied: TensorStore
    """The gradient of this optimizer's last step."""
    ask: AskRanks
    progress: Callable[[str], None]
    findings: list[Finding] = field(default_factory=list)
    """What earlier checks have found in this step."""

    @property
    def first(self) -> StepRecord:
        return self.records[0]

    @cached_property
    def earlier(self) -> list[StepRecord]:
        """Rank 0's records of this optimizer's earlier steps."""
        return [records[0] for records in self.history if records[0].optimizer == self.first.optimizer]

    @property
    def number(self) -> int:
        return len(self.earlier) + 1

    @property
    def scale(self) -> float:
        """The loss scale that the passes ran under or, if they ran under none, the one that they should have."""
        used = max((each.loss.scale for each in self.first.passes), default=1.0)
        return self.first.scaler.scale if used == 1 and self.first.scaler else used

    @property
    def has_injected_inf(self) -> bool:
        return any(each.has_injected_inf for record in self.records for each in record.passes)

    @property
    def spoiled(self) -> tuple[str, str] | None:
        return next((record.spoiled for record in self.records if record.spoiled), None)

    def finding(self, check: str, signature: str, message: str, parameter: str | None = None, **more: Any) -> Finding:
        return Finding(check, (signature,), self.number, message, parameter=parameter, **more)

    def found(self, *signatures: str) -> bool:
        return any(name in signatures for finding in self.findings for name in finding.signature)

    @cached_property
    def case(self) -> Case:
        """The step in the suite's terms, for its diagnosis and its known issues."""
        first, dtypes = self.first, (record.computed_in | record.setup.reduced_in for record in self.records)
        groups = tuple(Group(tuple(map(glob.escape, group.names)), ()) for group in first.groups[:-1])
        optimizer = replace(first.groups[0].settings or Optim(kind="sgd", lr=0), groups=groups)
        limit = first.clips[0].limit if first.managed and first.clips else None
        scenario = Scenario(SCENARIO, "", optimizer, accumulation=max(len(first.passes), 1), clip_norm=limit)
        return Case(scenario, "", precision_of(set().union(*dtypes)), Policy(), len(self.records), first.optimizer)

    @cached_property
    def reference(self) -> RankReplays:
        return RankReplays(self.ask, objective.promised(self.records), self.case.dtype)

    @cached_property
    def true(self) -> Result:
        return self.reference.run()

    @cached_property
    def norm_overflows(self) -> bool:
        """The squares of the gradient, finite as it may be, add up to more than fp32 holds."""
        return self.true.norm**2 > FP32.max

    @cached_property
    def may_skip(self) -> bool:
        """Some value could have overflowed."""
        if self.has_injected_inf or not self.true.finite or self.norm_overflows:
            return True
        peaks: list[Peaks] = self.ask([ReplayRequest("peaks")] * len(self.records))
        worst = Peaks(max(each.forward for each in peaks), sum(each.backward for each in peaks))
        narrowest = torch.float16 if any("fp16" in each.computed_in for each in self.records) else self.case.dtype
        return self.scale > worst.safe_scale(narrowest)

    @cached_property
    def applied(self) -> TensorStore:
        """Each weight's gradient, put together from the ranks' pieces. Pieces that several hold are averaged."""
        first = self.first
        by_hand = first.edit is not None and not (first.unscaled or first.managed)
        return self.joined([record.gradients for record in self.records], self.scale if by_hand else 1.0)

    @cached_property
    def unseen(self) -> set[str]:
        return set().union(*(record.unseen for record in self.records))

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return self.diagnose(self.reference, self.true)

    def diagnose(self, reference: RankReplays, true: Result) -> Diagnosis:
        applied = {}
        for name, shape in self.first.shapes.items():
            if name in self.applied or name in true.gradients:
                slack = math.inf if name in self.unseen else FP32.smallest_normal * math.sqrt(shape.numel() + 1)
                applied[name] = Recovered(
                    self.applied.kept[name] if name in self.applied else torch.zeros(shape), slack
                )
        scales = self.scale, self.first.next_scale or self.scale
        return Diagnosis(self.case, False, reference, self.number, true, applied, scales, self.progress)

    def joined(self, ranks: list[dict[ShardKey, Any]], divisor: float = 1.0) -> TensorStore:
        holders = Counter(span for pieces in ranks for span in pieces)
        by_name: dict[str, list[tuple[ShardKey, LazyTensor]]] = defaultdict(list)
        for span, piece in (each for pieces in ranks for each in pieces.items() if each[1] is not None):
            by_name[span[0]].append((span, piece))
        wholes = TensorStore()
        for name, own in by_name.items():
            whole = torch.zeros(self.first.shapes[name])
            for (_, start, length), piece in own:
                share = 1 / holders[name, start, length]
                whole.view(-1)[start : start + length].add_(store.load(piece).real, alpha=share)
            wholes[name] = whole.div_(divisor)
        return wholes

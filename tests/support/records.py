"""Builds step records and evidence by hand, for tests of the judge that start no process."""

from dataclasses import dataclass, replace

import torch

from halfcheck.judge import objective
from halfcheck.judge.evidence import Evidence, Fp32Step
from halfcheck.judge.judge import Judge
from halfcheck.judge.verdict import Verdict
from halfcheck.record.passes import BackwardPass, Loss
from halfcheck.record.step import Gradients, StepRecord, Update, Weights
from halfcheck.replay.interface import Peaks, Result
from halfcheck.replay.sketch import ShardSketch, of_shard
from halfcheck.spec.expectations import Expectations
from halfcheck.tensors.store import TensorStore
from halfcheck.tensors.values import norm

TRUE = torch.tensor([1.0, -2.0, 4.0])  # the gradient of the one weight, "w"
WHOLE = ("w", 0, 3)


@dataclass(frozen=True)
class FixedReference:
    """Gives the same result whatever the noise."""

    gradient: torch.Tensor
    peak: float = 1.0
    buffers: dict | None = None

    def run(self, noise=None, scale=1.0, kept=None):
        return Result(TensorStore({"w": self.gradient}), 1.0, self.buffers or {}, set(), set(), False, False)

    def peaks(self):
        return Peaks(self.peak, self.peak)

    def with_added_terms(self, factor):
        return None

    def unfaithful(self):
        return []


def backward(promise=None, **loss):
    return BackwardPass("train.py:7", Loss(1.0, **{"reductions": ["mean"]} | loss), promise)


def applied(gradient, observed=True, key=WHOLE, **more):
    """Return a shard of the gradient in both forms, so that it fits a record of the suite and one of a script."""
    sketch = None if gradient is None else ShardSketch(of_shard(gradient, key[1], TRUE.numel()), norm(gradient))
    return Gradients(observed=observed, shards={key: gradient}, sketches={key: sketch}, **more)


def weights(**changes):
    return Weights(shapes={"w": TRUE.shape}, **changes)


def record(**changes):
    """Return the record of a right step, with these changes."""
    right = StepRecord(
        number=1, passes=[backward()], weights=weights(), gradients=applied(TRUE), update=Update(visible={"w"})
    )
    return replace(right, **changes)


def step(*ranks, reference=None, **expected):
    """Return the evidence for one step. Without ranks, it has one that is right."""
    ranks = ranks or [record()]
    records = [replace(each, rank=rank, ranks=len(ranks)) for rank, each in enumerate(ranks)]
    defaults = {"dtype": torch.float16, "exact": True, "ranks": len(ranks), "groups": [["w"]]}
    expected = Expectations(loss_weights=objective.promised(records), **defaults | expected)
    fp32 = Fp32Step(reference or FixedReference(TRUE), records[0].loss_scale, torch.float16)
    return Evidence(records, expected, fp32)


def judged(*steps, is_known=lambda _: False):
    """Return the judge after it has seen these steps and concluded. Steps are numbered in order, but for step 0."""
    judge, number = Judge(Verdict(), is_known=is_known), 0
    for evidence in steps:
        number += evidence.records[0].number != 0
        if not judge.stopped:
            judge.see(replace(evidence, records=[replace(each, number=number) for each in evidence.records]))
    judge.conclude()
    return judge

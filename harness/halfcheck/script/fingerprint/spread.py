"""Measures how far the gradient of another right run could be from this step's.

The judge's budget is too narrow for that, since its replay has this run's half weights and meets each ReLU on the side
where this run did. So these replays start from shaken weights, and meet each kink anew.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from halfcheck.judge.evidence import Evidence
from halfcheck.replay import noise
from halfcheck.replay.interface import Result
from halfcheck.script.evidence import RankReplays
from halfcheck.script.fingerprint.tensors import summaries_of
from halfcheck.script.parallel.reference import JointReference
from halfcheck.script.probe.shaking import Shake
from halfcheck.tensors.values import norm

SMALL_MODEL = 2**22  # weights; up to here a replay costs next to nothing
# The number of samples of rounding and of drift. A large model's many elements make up for the few samples.
SMALL_SAMPLES, LARGE_SAMPLES = (6, 2), (1, 1)
# As in the judge, a kink that the real error flips must be likely to flip in a sample too, which a factor on a plain
# sample would not bring about. So those samples have the whole margin in their errors, and then get this much more.
KINKED_MARGIN = math.sqrt(noise.MARGIN)
UNBOUNDED = 1e30  # a report holds no infinity


@dataclass(frozen=True)
class Spread:
    """The largest distances of some samples from the true gradient of each weight, and from the true loss."""

    gradients: dict[str, float]
    loss: float
    samples: int


def of_rounding(evidence: Evidence, is_kinked: bool) -> Spread:
    """Return the distances, with their margin, that rounding in this run's precision can bring about."""
    assert evidence.fp32
    name, count = f"spread {evidence.records[0].number}", _sample_counts(evidence)[0]
    unit = noise.unit(evidence.expected.dtype)

    def sample(index: int, amplitude: float) -> Result:
        return _replay(evidence, Shake(index, share=amplitude * unit), noise.Noise(f"{name} {index}", amplitude))

    amplitude, margin = (noise.MARGIN, KINKED_MARGIN) if is_kinked else (1.0, noise.MARGIN)
    return _spread(evidence.fp32.result, [sample(index, amplitude) for index in range(count)], margin)


def of_drift(evidence: Evidence, shakes: Mapping[str, float]) -> Spread:
    """Return the distances when each weight is moved at random by a tensor of this norm."""
    assert evidence.fp32
    count = _sample_counts(evidence)[1] if shakes else 0
    samples = [_replay(evidence, Shake(index, norms=dict(shakes)), None) for index in range(count)]
    return _spread(evidence.fp32.result, samples, 1.0)


def _sample_counts(evidence: Evidence) -> tuple[int, int]:
    size = max((each.weights for record in evidence.records for each in summaries_of(record).passes), default=0)
    return SMALL_SAMPLES if size <= SMALL_MODEL else LARGE_SAMPLES


def _replay(evidence: Evidence, shake: Shake, errors: noise.Noise | None) -> Result:
    assert evidence.fp32 and isinstance(evidence.fp32.reference, RankReplays | JointReference)
    return replace(evidence.fp32.reference, shake=shake).run(errors, evidence.fp32.scale if errors else 1.0)


def _spread(true: Result, samples: list[Result], margin: float) -> Spread:
    """A sample that is not finite leaves a weight with no bound at all."""
    gradients = {}
    for name, gradient in true.gradients.items():
        distances = [norm(sample.gradients.get(name, 0) - gradient) for sample in samples]
        gradients[name] = margin * _largest(distances)
    loss = margin * _largest([abs(sample.loss - true.loss) for sample in samples])
    return Spread(gradients, loss, max(len(samples), 1))


def _largest(distances: list[float]) -> float:
    return max(distances, default=0.0) if all(map(math.isfinite, distances)) else UNBOUNDED

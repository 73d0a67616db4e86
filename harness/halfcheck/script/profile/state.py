"""Lists the state that a script keeps in half precision, with the share of its update that each tensor loses."""

import math
from collections.abc import Iterator

from halfcheck.judge import half_weights
from halfcheck.judge.half_weights import Steps
from halfcheck.optimizers.half_state import LostUpdate
from halfcheck.report.profile import HalfTensor
from halfcheck.script.evidence import loop_of
from halfcheck.spec.state_kinds import MASTER

LATE = 0.1  # for a schedule that ends at 0, the share of the peak rate that stands for its end


def describe(steps: Steps) -> Iterator[HalfTensor]:
    """Yield the weights and moments of one optimizer, and the averages that were updated before its steps."""
    last = steps[-1][0]
    end = _end_of_schedule(steps)
    for name, lost in half_weights.lost_by_weight(steps).items():
        peak = next((group.peak_lr for group in last.optimizer.groups if name in group.names), None) or 0.0
        yield HalfTensor(
            kind="weight",
            name=name,
            dtype=last.precision.state.get((MASTER, name), "half"),
            lost=lost.lost / lost.due if lost.due else 0.0,
            rate=peak,
            end_rate=None if end is None else end * peak,
            lost_at_end=None if end is None else _at_lower_rate(lost, end),
            depends_on_size=len(last.weights.shapes[name]) > 1,
        )
    moments = {key: each for records in steps for record in records for key, each in record.update.half_moments.items()}
    for (key, name), (dtype, share) in moments.items():
        yield HalfTensor(kind=key, name=name, dtype=dtype, lost=share)
    for average in half_weights.averages(steps):
        name = average.name or "a tensor"
        yield HalfTensor(
            kind=f"average at {average.place}", name=name, dtype=average.dtype, lost=average.lost / average.due
        )


def _end_of_schedule(steps: Steps) -> float | None:
    """Return the lowest rate after the peak, as a share of the peak. None if the rate is not known to fall."""
    course = loop_of(steps[0][0]).rate_course
    if not course or not course.end[1] < course.peak[1]:
        return None
    share = course.end[1] / course.peak[1]
    return share if share > LATE**3 else LATE


def _at_lower_rate(lost: LostUpdate, share: float) -> float:
    curve = [lost.lost / lost.due if lost.due else 0.0, *lost.at_lower_rates]
    halvings = min(-math.log2(share), len(curve) - 1)
    below, above = curve[math.floor(halvings)], curve[math.ceil(halvings)]
    return below + (above - below) * (halvings % 1)

"""Settings that many built-in scenarios share."""

from dataclasses import replace
from typing import Any

from halfcheck.spec.scenario import Event, Group, Optim, Scaling

SGD = Optim(kind="sgd", lr=2**-3)
MOMENTUM = replace(SGD, lr=2**-5, momentum=0.9)
ADAM = Optim(kind="adam", lr=2**-7)
ADAMW = replace(ADAM, kind="adamw", weight_decay=0.1)
OWN_ADAM = replace(ADAMW, kernel="own")
MUON = Optim(kind="muon", lr=2**-3, momentum=0.95, nesterov=True)
BIASES_APART = (Group(("*bias",), (("weight_decay", 0.0), ("lr", 2**-4))),)

GROWING = Scaling(interval=2)
DECAY = tuple(1 / (1 + position) for position in range(64))
SCALER: dict[str, Any] = {"requires": ("scaler",)}
ACCUMULATES: dict[str, Any] = {"subject": "accumulation"}
# The default workload's gradient has elements up to 1/16, and a norm between 0.15 and 0.35 times the odd part
# of the ranks.
TIGHT, LOOSE, TIGHT_VALUE = 2**-5, 2.0**4, 2**-5


def inf(*steps: int) -> tuple[Event, ...]:
    return tuple(Event(step, "inf") for step in steps)

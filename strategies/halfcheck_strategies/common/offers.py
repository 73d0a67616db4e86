"""What only the built-in adapters themselves offer.

A user's subclass may have replaced the very methods that carry out a practice or a setting, so it inherits neither,
unless it or its base sets `offers_all`. Adapters that had these from their first release do.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from halfcheck import Group, Optim, Policy, Scenario, Strategy

SGD = Optim(kind="sgd", lr=2**-3)
TWO_GROUPS = Optim(kind="sgd", lr=2**-5, momentum=0.9, groups=(Group(("*bias",), (("lr", 2**-7),)),))
MODELS = ("half_base", "compile", "evaluation", "any_optimizer")
"""The practices that every built-in adapter has."""
# Both warm up over two steps. The second then decays over four.
SCHEDULES = {"warmup": (0.0, 0.5, 1.0), "decay": (0.0, 0.5, 1.0, 0.75, 0.5, 0.25, 0.0)}
WARMUP_STEPS, TOTAL_STEPS = 2, 6


def offers_all(strategy: Strategy) -> bool:
    return getattr(strategy, "offers_all", False) or type(strategy).__module__.startswith("halfcheck_strategies.")


def practices(strategy: Strategy, policy: Policy, *names: str) -> Policy:
    """Return the policy with the practices of every built-in adapter, and these."""
    return replace(policy, features=policy.features | {*MODELS, *names}) if offers_all(strategy) else policy


def scenarios(strategy: Strategy, *offered: Scenario) -> tuple[Scenario, ...]:
    return offered if offers_all(strategy) else ()


def settings(rows: Mapping[str, Mapping[str, Any]], under: str = "settings") -> Iterable[Scenario]:
    """Yield a wide scenario for each row of settings, which `chosen` gives back."""
    for name, row in rows.items():
        about = ", ".join(f"{key} = {value}" for key, value in row.items())
        # The limit is never reached, so that the gradient shows as it is, and the framework still reports its norm.
        yield Scenario(f"setting_{name}", about, TWO_GROUPS, "wide", 3, 2, clip_norm=16.0, bucket=500, wide=True,
                       options=((under, tuple(row.items())),))  # fmt: skip


def chosen(scenario: Scenario, under: str = "settings") -> dict[str, Any]:
    return dict(scenario.option(under, ()))


def schedulers(lag: int = 0) -> Iterable[Scenario]:
    """Yield a scenario for each of a framework's own schedulers. They stay at their start for `lag` more steps."""
    for name, factors in SCHEDULES.items():
        yield Scenario(f"own_{name}_groups", f"the framework's own linear {name}, with two groups", TWO_GROUPS,
                       steps=TOTAL_STEPS, schedule=factors[:1] * lag + factors, wide=name != "warmup",
                       options=(("scheduler", name),))  # fmt: skip

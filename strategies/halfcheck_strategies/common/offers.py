"""Adds the optional features and the framework's own scenarios to what a built-in adapter declares.

A user's subclass may have replaced the very methods that carry those out. So a subclass inherits neither, unless it or
its base sets `offers_all`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from halfcheck import FactorValue, Group, Optim, Policy, Scenario, Strategy

SGD = Optim(kind="sgd", lr=2**-3)
TWO_GROUPS = Optim(kind="sgd", lr=2**-5, momentum=0.9, groups=(Group(("*bias",), (("lr", 2**-7),)),))
COMMON_PRACTICES = ("half_base", "compile", "evaluation", "any_optimizer")  # every built-in adapter has them
# Both warm up over two steps. The second then decays over four.
SCHEDULES = {"warmup": (0.0, 0.5, 1.0), "decay": (0.0, 0.5, 1.0, 0.75, 0.5, 0.25, 0.0)}
WARMUP_STEPS = 2
TOTAL_STEPS = 6


def offers_all(strategy: Strategy) -> bool:
    """Tell whether a strategy is a built-in one, or a subclass that has opted in."""
    return getattr(strategy, "offers_all", False) or type(strategy).__module__.startswith("halfcheck_strategies.")


def practices(strategy: Strategy, policy: Policy, *names: str) -> Policy:
    """Add the common practices and the named ones to a policy's features, if the strategy offers them."""
    if not offers_all(strategy):
        return policy
    return replace(policy, features=policy.features | {*COMMON_PRACTICES, *names})


def scenarios(strategy: Strategy, *offered: Scenario) -> tuple[Scenario, ...]:
    """Return the offered scenarios, or none for a user's subclass that has not opted in."""
    return offered if offers_all(strategy) else ()


def values(strategy: Strategy, *offered: FactorValue) -> tuple[FactorValue, ...]:
    """Return the offered values of factors, or none for a user's subclass that has not opted in."""
    return offered if offers_all(strategy) else ()


def settings(rows: Mapping[str, Mapping[str, Any]], under: str = "settings") -> Iterable[Scenario]:
    """Yield one scenario of the wide grid for each row of framework settings, stored in the option `under`."""
    for name, row in rows.items():
        about = ", ".join(f"{key} = {value}" for key, value in row.items())
        # The limit is never reached, so that the gradient shows as it is, and the framework still reports its norm.
        yield Scenario(
            f"setting_{name}",
            about,
            TWO_GROUPS,
            workload="wide",
            steps=3,
            accumulation=2,
            clip_norm=16.0,
            bucket=500,
            wide=True,
            options=((under, tuple(row.items())),),
        )


def setting_values(rows: Mapping[str, Mapping[str, Any]], under: str = "settings") -> list[FactorValue]:
    """Return a value for each row of framework settings. Rows that begin with the same key share a factor."""

    def change(row: Mapping[str, Any], scenario: Scenario) -> Scenario:
        return scenario.with_options(**{under: tuple((chosen(scenario, under) | dict(row)).items())})

    return [FactorValue(next(iter(row)).rpartition(".")[2], name, partial(change, row)) for name, row in rows.items()]


def unless(value: FactorValue, is_ruled_out: Callable[[Scenario], bool]) -> FactorValue:
    """Return a value that does not go with some scenarios."""
    return replace(value, change=lambda scenario: None if is_ruled_out(scenario) else value.change(scenario))


def calling(name: str) -> FactorValue:
    """Return the value for another way to call a framework, which its adapter finds in the option `calling`."""
    return FactorValue("calling", name, lambda scenario: scenario.with_options(calling=name))


def own_schedule(lag: int = 0) -> FactorValue:
    """Return the value for a framework's own linear decay, which stays at its start for `lag` more steps."""

    def change(scenario: Scenario) -> Scenario:
        factors = SCHEDULES["decay"]
        return replace(scenario, steps=TOTAL_STEPS, schedule=factors[:1] * lag + factors).with_options(
            scheduler="decay"
        )

    return FactorValue("schedule", "schedule.own", change)


def chosen(scenario: Scenario, under: str = "settings") -> dict[str, Any]:
    """Return the framework settings that `settings` stored in a scenario."""
    return dict(scenario.option(under, ()))


def schedulers(lag: int = 0) -> Iterable[Scenario]:
    """Yield a scenario for each of a framework's own schedulers. They stay at their start for `lag` more steps."""
    for name, factors in SCHEDULES.items():
        yield Scenario(
            f"own_{name}_groups",
            f"the framework's own linear {name}, with two groups",
            TWO_GROUPS,
            steps=TOTAL_STEPS,
            schedule=factors[:1] * lag + factors,
            wide=name != "warmup",
            options=(("scheduler", name),),
        )

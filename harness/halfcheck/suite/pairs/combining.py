"""Turns combinations into the cases of one strategy in one precision. It runs where the strategy is loaded."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import combinations

from halfcheck.errors import BadInput
from halfcheck.spec.case import Case
from halfcheck.spec.factors import Combination, FactorValue, spelled
from halfcheck.spec.scenario import Scenario
from halfcheck.suite.catalog import factors
from halfcheck.suite.pairs import covering
from halfcheck.words import did_you_mean


@dataclass(frozen=True)
class Rejection:
    """The reason why a scenario gives no case."""

    reason: str
    is_refusal: bool = False
    """The strategy has the features, and it or its framework rejects this use of them."""


@dataclass
class PairPlan:
    """The pairs that --pairs sets out to judge."""

    space: covering.Space
    refused: dict[str, int] = field(default_factory=dict)
    """How many further pairs the strategy refuses, by its reason."""


class Combiner:
    """Makes the case for any combination of the shared values and a strategy's own."""

    def __init__(self, own: list[FactorValue], make_case: Callable[[Scenario], Case | Rejection]) -> None:
        values = [*factors.VALUES, *own]
        if twice := [name for name, count in Counter(value.name for value in values).items() if count > 1]:
            raise BadInput(f"two values of factors are both named {twice[0]}; rename the strategy's own")
        order = list(dict.fromkeys(value.factor for value in values))
        self._values = {value.name: value for value in sorted(values, key=lambda value: order.index(value.factor))}
        self._make_case = make_case
        self.factor_of = {name: value.factor for name, value in self._values.items()}

    def case(self, combination: Combination) -> Case | Rejection:
        if unknown := combination - self._values.keys():
            guess = did_you_mean(min(unknown), self._values)
            return Rejection(f"it has no value {min(unknown)}{guess}; the values are {', '.join(self._values)}")
        values = [value for name, value in self._values.items() if name in combination]
        scenario, names = factors.PLAIN, tuple(value.name for value in values)
        for index, value in enumerate(values):
            if index and values[index - 1].factor == value.factor:
                return Rejection(f"{names[index - 1]} and {value.name} are both values of the factor {value.factor}")
            if (changed := value.change(scenario)) is None:
                return Rejection(f"{value.name} does not go with {spelled(names[:index])}")
            scenario = changed
        about = ", ".join(f"{value.factor}: {value.name}" for value in values) or scenario.about
        return self._make_case(replace(scenario, name=f"with+{spelled(names)}", about=about, factors=names))

    def is_allowed(self, combination: Combination) -> bool:
        return isinstance(self.case(combination), Case)

    def plan(self) -> PairPlan:
        space = covering.survey(self.factor_of, self.is_allowed)
        left_out = (pair for pair in combinations(sorted(self.factor_of), 2) if pair not in space.smallest)
        answers = (self.case(frozenset(pair)) for pair in left_out)
        refusals = (each.reason for each in answers if isinstance(each, Rejection) and each.is_refusal)
        return PairPlan(space, dict(Counter(refusals)))

"""Plans combinations in which every pair of values occurs. It knows nothing about training.

No library does this for us: only the strategy can say which values go together, and test ids must not change
with a library's release.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import combinations, product

from halfcheck.spec.factors import Combination

Pair = tuple[str, ...]  # two values, sorted; `plain(factor)` stands for a factor that is left as it is
# More values in one case would make its id long, and one fault would hide more of its pairs.
MOST_VALUES = 8
PLAIN = "plain "


def plain(factor: str) -> str:
    return PLAIN + factor


@dataclass(frozen=True)
class Space:
    """The values that one strategy can run in one precision, and the pairs of them that can go together."""

    factor_of: dict[str, str]
    """The factor of each value, in the order in which they are applied."""
    smallest: dict[Pair, Combination]
    """For each pair, the smallest allowed combination that has it."""

    def pairs_in(self, combination: Iterable[str]) -> set[Pair]:
        taken = {self.factor_of[name]: name for name in combination}
        values = (taken.get(factor, plain(factor)) for factor in set(self.factor_of.values()))
        return set(combinations(sorted(values), 2))


def survey(factor_of: dict[str, str], is_allowed: Callable[[Combination], bool]) -> Space:
    """Find the pairs that can go together: alone, or with a third value that one of them needs."""
    is_allowed = cache(is_allowed)
    needy = [name for name in factor_of if not is_allowed(frozenset([name]))]
    helped = [
        (name, other)
        for name, other in product(needy, factor_of)
        if factor_of[name] != factor_of[other] and is_allowed(frozenset([name, other]))
    ]
    helpers = list(dict.fromkeys(other for _, other in helped))
    unusable = set(needy) - {name for name, _ in helped}
    factor_of = {name: factor for name, factor in factor_of.items() if name not in unusable}
    with_plain = factor_of | {plain(factor): factor for factor in factor_of.values()}
    smallest: dict[Pair, Combination] = {}
    for pair in combinations(sorted(with_plain), 2):
        factors = {with_plain[name] for name in pair}
        if len(factors) == 2:
            own = frozenset(name for name in pair if name in factor_of)
            candidates = [own, *(own | {helper} for helper in helpers if factor_of[helper] not in factors)]
            if (found := next(filter(is_allowed, candidates), None)) is not None:
                smallest[pair] = found
    return Space(factor_of, smallest)


def covering_array(space: Space, is_allowed: Callable[[Combination], bool]) -> Iterator[Combination]:
    """Yield combinations until every pair has occurred. Each starts from a pair whose values have the most to do."""
    draws = random.Random("pairs")
    missing = dict.fromkeys(draws.sample(list(space.smallest), len(space.smallest)))
    rivals = Counter(space.factor_of.values())
    while missing:
        # A value of a large factor gets few turns, so its pairs with another large factor set the array's size.
        load = Counter(name for pair in missing for name in pair if name in space.factor_of)
        weight = {name: count * rivals[space.factor_of[name]] for name, count in load.items()}
        first = max(missing, key=lambda pair: sum(weight.get(name, 0) for name in pair))

        def gain(name: str, combination: Combination) -> int:
            return sum(tuple(sorted((name, other))) in missing for other in combination)

        stays_plain = {name.removeprefix(PLAIN) for name in first if name not in space.factor_of}
        combination = _grown(space, space.smallest[first], gain, is_allowed, draws, stays_plain)
        for pair in space.pairs_in(combination):
            missing.pop(pair, None)
        yield combination


def further_triples(
    space: Space, is_allowed: Callable[[Combination], bool], before: Iterable[Combination], seed: int
) -> Iterator[Combination]:
    """Yield random combinations, each with triples of values that no earlier one had, for as long as there are any."""
    draws = random.Random(f"triples {seed}")
    seen = {triple for combination in before for triple in combinations(sorted(combination), 3)}

    def gain(name: str, combination: Combination) -> int:
        return sum(tuple(sorted((name, *pair))) not in seen for pair in combinations(combination, 2))

    for start in draws.sample(list(space.smallest.values()), len(space.smallest)):
        combination = _grown(space, start, gain, is_allowed, draws, set())
        if new := set(combinations(sorted(combination), 3)) - seen:
            seen |= new
            yield combination


def _grown(
    space: Space,
    combination: Combination,
    gain: Callable[[str, Combination], int],
    is_allowed: Callable[[Combination], bool],
    draws: random.Random,
    stays_plain: set[str],
) -> Combination:
    """Add the allowed value that gains the most, for as long as any gains something."""
    while len(combination) < MOST_VALUES:
        taken = stays_plain | {space.factor_of[name] for name in combination}
        free = [name for name, factor in space.factor_of.items() if factor not in taken]
        gains = {name: gain(name, combination) for name in draws.sample(free, len(free))}
        best_first = sorted(filter(gains.get, gains), key=gains.__getitem__, reverse=True)
        larger = next(filter(is_allowed, (combination | {name} for name in best_first)), None)
        if larger is None:
            break
        combination = larger
    return combination

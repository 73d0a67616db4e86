"""The covering array has every pair that can go together, and no combination that cannot."""

from itertools import combinations, islice, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from halfcheck.spec.case import Case
from halfcheck.suite.adapter import registry
from halfcheck.suite.declaration import Request, combined_case
from halfcheck.suite.pairs import covering
from tests.support.rig import Rig

FACTORS = {"a": ["a1", "a2", "a3"], "b": ["b1", "b2"], "c": ["c1", "c2"], "d": ["d1"], "e": ["e1"]}
FACTOR_OF = {name: factor for factor, names in FACTORS.items() for name in names}
ALL_PAIRS = [frozenset(pair) for pair in combinations(FACTOR_OF, 2)]


def pairs_of(rows, factor_of):
    """Return the pairs in these rows by other means than the planner's. None stands for a plain factor."""
    found = set()
    for row in rows:
        values = dict.fromkeys(factor_of.values()) | {factor_of[name]: name for name in row}
        found.update(map(frozenset, combinations(values.items(), 2)))
    return found


def every_row():
    return [frozenset(filter(None, row)) for row in product(*([None, *names] for names in FACTORS.values()))]


@given(st.sets(st.sampled_from(ALL_PAIRS), max_size=8), st.booleans())
def test_the_array_has_the_pairs_of_all_allowed_rows(forbidden, d_needs_a):
    def is_allowed(row):
        lacks = d_needs_a and "d1" in row and not row & {"a2", "a3"}
        return not lacks and not any(pair <= row for pair in forbidden)

    space = covering.survey(FACTOR_OF, is_allowed)
    array = list(covering.covering_array(space, is_allowed))
    assert all(map(is_allowed, array))
    assert pairs_of(array, FACTOR_OF) == pairs_of(filter(is_allowed, every_row()), FACTOR_OF)
    assert len(array) <= 20  # of 144 rows; the two largest factors alone need 12


def test_triples_are_new_and_follow_their_seed():
    space = covering.survey(FACTOR_OF, lambda _: True)
    array = list(covering.covering_array(space, lambda _: True))

    def drawn(seed):
        return list(islice(covering.further_triples(space, lambda _: True, array, seed), 5))

    assert drawn(1) == drawn(1) != drawn(2)
    seen = {triple for row in array for triple in combinations(sorted(row), 3)}
    assert all(set(combinations(sorted(row), 3)) - seen for row in drawn(1))


@pytest.mark.parametrize("strategy", ["native_amp", "fsdp2"])
def test_a_strategys_array_has_each_pair_that_it_runs_on_its_own(strategy):
    with Rig(strategy=[strategy], precision=["fp16"], pairs=True) as rig:
        rows = [case.scenario.factors for case in rig.collect() if case.scenario.factors is not None]
        names = rig.declarations[strategy].plans["fp16"].space.factor_of
    source, request = registry.registered()[strategy], Request((), (), "cpu", 2, 0)
    allowed = [
        pair
        for pair in combinations(names, 2)
        if isinstance(combined_case(source, request, "fp16", frozenset(pair)), Case)
    ]
    assert len(allowed) > 600
    assert pairs_of(allowed, names) <= pairs_of(rows, names)
    assert any({"fused", "clip_norm"} <= set(row) for row in rows)  # which under FSDP2 needs Adam too
    assert len(rows) == len(set(rows)) < 130


def test_ids_do_not_follow_the_seed_or_the_process_and_the_plain_ones_stay(monkeypatch):
    def ids(**options):
        with Rig(strategy=["apex_o2"], precision=["bf16"], **options) as rig:
            return [case.id for case in rig.collect()]

    plain, with_pairs = ids(), ids(pairs=True)
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    with_triples = ids(triples=3, seed=5)
    assert with_pairs[: len(plain)] == plain
    assert with_triples[:-3] == with_pairs

"""A failing combination is shrunk, and nothing hides behind it."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from halfcheck.issues import files
from halfcheck.issues.matching import Issue, why_unmatched
from halfcheck.issues.traits import RunTraits
from halfcheck.judge.verdict import Finding, Verdict
from halfcheck.report import outcome
from halfcheck.spec.factors import with_simpler
from halfcheck.suite.pairs.shrinking import Shrinker

ROW = frozenset({"a", "b.special", "c", "d", "e", "f", "g", "h"})
WRONG = Finding("gradient", ("growth",), 1, "wrong")
ISSUE = Issue("upstream", "It is wrong.", "torch", ("gradient:growth",), factors=("a", "b"))


def explore(faults, issues=(), shows=lambda: True):
    """Return the row's outcome, where each of these sets of values gives the very same finding."""

    def run(combination):
        traits = RunTraits(
            scenario="x", strategy="s", precision="fp16", ranks=2, versions={"torch": "2"}, factors=tuple(combination)
        )
        findings = [WRONG] if any(fault <= with_simpler(combination) for fault in faults) and shows() else []
        applying = [issue for issue in issues if issue.applies(traits)]
        return outcome.settle(traits, Verdict({"gradient"}, findings), applying, "cpu")

    return Shrinker(issues).look_behind(ROW, run(ROW), run)


def shrunk(result):
    return [(set(fault["factors"]), fault["known"]) for fault in result["shrunk"]]


@given(st.sets(st.sampled_from(sorted(with_simpler(ROW) - {"b"})), max_size=4))
def test_a_fault_is_shrunk_to_just_the_values_that_it_needs(needed):
    assert shrunk(explore([needed])) == [(needed, [])]


def test_a_special_case_is_shrunk_to_the_simpler_value():
    assert shrunk(explore([{"b", "h"}])) == [({"b", "h"}, [])]


def test_two_faults_in_one_combination_are_both_found_and_the_rest_is_judged():
    result = explore([{"a", "c"}, {"g"}])
    assert shrunk(result) == [({"a", "c"}, []), ({"g"}, [])]
    assert sorted(map(ROW.difference, result["judged"]), key=sorted) == [{"a", "g"}, {"c", "g"}]


def test_a_known_issue_matches_its_values_and_their_special_cases():
    result = explore([{"a", "b"}], [ISSUE])
    assert (result["status"], shrunk(result)) == ("known", [({"a", "b"}, ["upstream"])])


def test_a_known_issue_hides_no_second_fault_even_of_the_same_signature():
    result = explore([{"a", "b"}, {"d", "e"}], [ISSUE])
    assert (result["status"], result["checks"]) == ("failed", {"gradient": "failed"})
    assert shrunk(result) == [({"a", "b"}, ["upstream"]), ({"d", "e"}, [])]


def test_a_known_issue_does_not_excuse_a_fault_that_needs_fewer_values():
    result = explore([{"a"}], [ISSUE])
    assert result["status"] == "failed"
    assert ({"a"}, []) in shrunk(result)


def test_another_finding_with_the_values_of_a_known_issue_fails_and_points_to_it():
    result = explore([{"a", "b"}], [replace(ISSUE, signatures=("gradient:sign",))])
    assert (result["status"], [fault["near"] for fault in result["shrunk"]]) == ("failed", [["upstream"]])


def test_factors_may_be_written_as_they_are_printed_and_a_mistyped_one_is_named(tmp_path):
    entry = 'id = "x"\ndescription = "x"\npackage = "torch"\nsignatures = "gradient:growth"\nfactors = "adam+fusd"'
    (path := tmp_path / "issues.toml").write_text(f"[[issue]]\n{entry}")
    (issue,) = files.load(path)
    assert "value fusd (did you mean fused?)" in why_unmatched(issue, ["torch"], ["s"], ["adam.amsgrad", "fused"])


def test_a_fault_that_does_not_show_again_still_fails_and_says_so():
    once = iter([True])
    result = explore([{"a"}], shows=lambda: next(once, False))
    assert (result["status"], [fault["repeats"] for fault in result["shrunk"]]) == ("failed", [False])
    assert [fault["repeats"] for fault in explore([{"a"}])["shrunk"]] == [True]

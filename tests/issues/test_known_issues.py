import math
import re
from dataclasses import replace

import pytest

from halfcheck import Optim, Policy
from halfcheck.errors import BadInput
from halfcheck.issues import files, matching
from halfcheck.issues.traits import RunTraits
from halfcheck.judge.verdict import Finding, Verdict
from halfcheck.report import outcome
from halfcheck.spec.case import Case
from halfcheck.spec.scenario import Group
from tests.support.paths import DATA, ROOT
from tests.support.rig import BY_NAME

(ISSUE,) = files.load(DATA / "known-issues-format-1.toml")
CASE = Case(BY_NAME["growth"], "mine", "fp16", Policy(), 2, 0)
HALVED = Finding("gradient", ("growth",), 3, "applied 0.5", ratio=0.5)
ENTRY = '[[issue]]\nid = "x"\ndescription = "y"\npackage = "torch"\n'


def settle(*findings, version="1.5", device="cpu", case=CASE):
    run = RunTraits.of_case(case, {"mylib": version})
    issues = [ISSUE] if ISSUE.applies(run) else []
    return outcome.settle(run, Verdict({"gradient"}, list(findings)), issues, device)


def test_a_matching_finding_is_known():
    assert (settle(HALVED)["status"], settle(HALVED)["checks"]) == ("known", {"gradient": "known"})


@pytest.mark.parametrize(
    "other",
    [
        replace(HALVED, signature=("unexplained",)),
        replace(HALVED, signature=("growth", "ranks_twice")),
        replace(HALVED, ratio=0.25),
        replace(HALVED, message="something else"),
        Finding("run", ("hung",), None, "rank 1 hung"),
    ],
)
def test_any_other_finding_still_fails(other):
    assert settle(HALVED, other)["status"] == settle(other, HALVED)["status"] == "failed"


@pytest.mark.parametrize(
    ("ratio", "gaps"),
    [((0, 1), []), ((-math.inf, math.inf), ["the gradient, since the known issue my-growth excuses any ratio"])],
)
def test_a_gradient_that_may_have_any_ratio_is_said_to_be_untested(ratio, gaps):
    verdict = Verdict({"gradient"}, [HALVED, replace(HALVED, step=4)])
    result = outcome.settle(RunTraits.of_case(CASE, {"mylib": "1.5"}), verdict, [replace(ISSUE, ratio=ratio)], "cpu")
    assert (result["status"], result["not_tested"]) == ("known", gaps)


def test_only_its_versions_and_strategies_are_excused():
    assert settle(HALVED, version="2.0")["status"] == "failed"
    assert settle(HALVED, case=replace(CASE, strategy="other"))["status"] == "failed"
    assert settle(HALVED, case=replace(CASE, ranks=3))["status"] == "failed"
    assert settle(HALVED, case=replace(CASE, strategy="other", same_as="mine"))["status"] == "known"


def test_its_absence_fails_where_it_was_confirmed():
    assert settle(version="1.5+cpu")["reason"].endswith("and did not show")
    assert settle()["status"] == "failed"


@pytest.mark.parametrize("elsewhere", [{"version": "1.6"}, {"device": "cuda"}])
def test_its_absence_elsewhere_looks_fixed(elsewhere):
    assert (settle(**elsewhere)["status"], settle(**elsewhere)["looks_fixed"]) == ("passed", ["my-growth"])


@pytest.mark.parametrize(
    ("optimizer", "excused"),
    [
        (Optim(kind="sgd", lr=1, momentum=0.9, kernel="fused"), {"torch-fused-sgd", "accelerate-fused"}),
        (Optim(kind="adamw", lr=1, kernel="fused"), {"accelerate-fused"}),
        (Optim(kind="adamw", lr=1, groups=(Group(("*bias",), (("kernel", "fused"),)),)), {"accelerate-fused"}),
        (Optim(kind="adamw", lr=1), set()),
    ],
)
@pytest.mark.parametrize("name", ["model_overflow", "overflow_first_fused_sgd", "model_inf"])
def test_built_in_entries_match_a_scenarios_contents_and_not_its_name(name, optimizer, excused):
    case = replace(CASE, strategy="accelerate", scenario=replace(BY_NAME["inf"], name=name, optimizer=optimizer))
    versions = {"torch": "2.13.0", "accelerate": "1.16.0"}
    found = [issue.id for issue in files.load(files.BUILT_IN) if issue.applies(RunTraits.of_case(case, versions))]
    assert {name.rsplit("-", 2)[0] for name in found} == excused


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "if it is fixed, remove it"),
        ({"package": "my-lib"}, "its package is my-lib, and this run has mylib"),
        ({"strategies": ("plain PyTorch",)}, "its strategies are plain PyTorch, and this run has mine"),
        ({"signatures": ("gradient:grows",)}, "gradient has no signature grows; it has accumulation_lost"),
    ],
)
def test_an_entry_that_matched_nothing_is_told_why(changes, words):
    assert words in matching.why_unmatched(replace(ISSUE, **changes), ["mylib"], ["mine"])


def test_a_case_that_saw_no_update_has_no_verdict():
    result = outcome.settle(RunTraits.of_case(CASE, {}), Verdict({"gradient"}, blind=True), [], "cpu")
    assert (result["status"], result["checks"]) == ("skipped", {})
    assert result["reason"].startswith("no verdict: no update")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    text = (DATA / "known-issues-format-1.toml").read_text()
    (file := tmp_path / "issues.toml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert files.load(file) == [ISSUE]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[issue]\n", "line 1"),
        ("format = 2\n", "upgrade halfcheck"),
        ('format = "1"\n', "write format = 1, a number without quotes"),
        ("format = 0\n", "write format = 1"),
        ("a = " + "[" * 100_000, "more than 32 levels"),
        ("a = " + "{b = " * 40 + "1" + "}" * 40, "more than 32 levels"),
        ("a." * 200_000 + "a = 1", "more than 32 levels"),
        ("[" + '"a".' * 200_000 + "a]", "more than 32 levels"),
        ("#" * 2**21, "larger than 1 MiB"),
        (ENTRY + "signatures = 'skip:unreported'\nmessage = '" + "(" * 5000 + "'", "nested too deeply"),
        (ENTRY + "signatures = 'skip:unreported'\ncontains = 'fuzed'", "contains holds 'fuzed'; it takes sgd"),
        (ENTRY + "signatures = 'skip:unreported'\nas_if = 'magic'", "as_if holds 'magic'"),
        ("[issue]\nid = 'x'\n", "must begin with [[issue]]"),
        (ENTRY, "signatures is missing"),
        ("[[issue]]\nid = 'deepspeed-growth'", "no built-in issue has this id (did you mean deepspeed-growth-step?)"),
        (ENTRY + "signature = 'skip:unreported'", "did you mean signatures"),
        (ENTRY + "signatures = 'unreported'", "check:signature"),
        (ENTRY + "signatures = 'run:hung'", "only run:raised"),
        (ENTRY + "signatures = 'gradient:unexplained'", "would match any wrong gradient"),
        (ENTRY + "signatures = 'skip:unreported'\nversions = '1.0'", "versions is '1.0'; write a range"),
        (ENTRY + "signatures = 'skip:unreported'\nmessage = 'a ['", "message is not a regular expression"),
    ],
    ids=lambda value: value[-30:],
)
def test_mistakes_are_named(tmp_path, text, message):
    (file := tmp_path / "issues.toml").write_text(text)
    with pytest.raises(BadInput, match=re.escape(message)):
        files.load(file)


@pytest.mark.parametrize("name", sorted({issue.id for issue in files.load(files.BUILT_IN)}))
def test_each_built_in_issue_has_its_section_and_its_script(name):
    script = (ROOT / "evidence" / "findings" / f"{name.replace('-', '_')}.py").read_text()
    assert "halfcheck" not in script
    assert f"\n## {name}\n" in (ROOT / "docs" / "findings.md").read_text()


def test_each_built_in_issue_has_a_workaround_and_matches_no_scenario_by_name():
    for issue in files.load(files.BUILT_IN):
        assert issue.workaround and issue.scenarios == ("*",), issue.id


def test_no_built_in_issue_matches_our_own_prose():
    for issue in files.load(files.BUILT_IN):
        assert not issue.message or issue.signatures == ("run:raised",), issue.id


@pytest.mark.parametrize(
    ("keys", "finding", "covered"),
    [
        ({"tags": ("after_load",)}, replace(HALVED, tags=("clipping", "after_load")), True),
        ({"tags": ("after_load", "clipping")}, replace(HALVED, tags=("clipping",)), False),
        ({"parameters": ("head.*",)}, replace(HALVED, parameter="head.bias"), True),
        ({"parameters": ("head.*",)}, replace(HALVED, parameter="body.head.bias"), False),
        ({"parameters": ("head.*",)}, HALVED, False),
    ],
)
def test_tags_and_parameters_narrow_an_entry(keys, finding, covered):
    assert replace(ISSUE, **keys).covers(finding, "growth") == covered


def test_an_id_alone_stands_for_every_entry_of_a_built_in_issue(tmp_path):
    (file := tmp_path / "issues.toml").write_text("[[issue]]\nid = 'accelerate-shared-scaler'")
    built_in = [issue for issue in files.load(files.BUILT_IN) if issue.id == "accelerate-shared-scaler"]
    assert files.load(file) == built_in
    assert len(built_in) == 3

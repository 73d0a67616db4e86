import json

import pytest

from halfcheck import cli
from tests.support.paths import DATA

STORED = DATA / "report_format_1.json"


def case(*faults, name="a", **fields):
    """Each fault is "check:signature", followed by ":issue" if it is known."""
    findings = [
        {"check": check, "signature": [sign], "text": f"{check}: it is {sign}\ndetail", "known": known}
        for check, sign, *known in (fault.split(":") for fault in faults)
    ]
    checks = dict.fromkeys(("run", "gradient", "skip"), "passed")
    for result in ("known", "failed"):
        checks |= {each["check"]: result for each in findings if bool(each["known"]) == (result == "known")}
    return (
        json.loads(STORED.read_text())["cases"][0]
        | {"id": name, "strategy": "native_amp", "findings": findings, "checks": checks, "series": {}}
        | {"status": max(checks.values(), key=["passed", "known", "failed"].index)}
        | {"known": {issue: f"about {issue}" for each in findings for issue in each["known"]}}
        | fields
    )


@pytest.fixture
def compare(tmp_path, capsys):
    def run(old, new, *options, edit=lambda report: None):
        for name, cases in (("old", old), ("new", new)):
            code = int(any(each["status"] == "failed" for each in cases))
            report = json.loads(STORED.read_text()) | {"cases": cases, "exit_code": code}
            if name == "new":
                edit(report)
            (tmp_path / name).write_text(json.dumps(report))
        code = cli.main(["compare", *options, str(tmp_path / "old"), str(tmp_path / "new")])
        return code, capsys.readouterr().out

    return run


PASSED, FAILED, KNOWN = case(), case("gradient:half"), case("gradient:half:i")
SKIPPED = case(status="skipped", reason="no GPU", checks={})
CRASHED = case("run:raised", checks={"run": "failed"})
CHANGES = {
    "the same": (PASSED, PASSED, "No regression"),
    "the same known issue": (KNOWN, KNOWN, "No regression"),
    "the same failure": (FAILED, FAILED, "No regression: 1 still failing"),
    "fails": (PASSED, FAILED, "REGRESSION: 1 broke"),
    "fails outside the checks": (PASSED, case(status="failed", reason="lost"), "REGRESSION: 1 broke"),
    "fails in one more check": (FAILED, case("gradient:half", "skip:x"), "REGRESSION: 1 broke"),
    "fails beside a known issue": (KNOWN, case("gradient:half:i", "gradient:x"), "REGRESSION: 1 broke"),
    "fails under runxfail": (KNOWN, KNOWN | {"status": "failed"}, "REGRESSION: 1 broke"),
    "gains a known issue": (PASSED, KNOWN, "REGRESSION: 1 broke"),
    "swaps its known issue": (KNOWN, case("gradient:x:j"), "REGRESSION: 1 broke, 1 fixed"),
    "its known issue spreads": (KNOWN, case("gradient:half:i", "skip:x:i"), "REGRESSION: 1 broke"),
    "a crash hides its fault": (KNOWN, CRASHED, "REGRESSION: 1 broke"),
    "its failure is listed as known": (FAILED, KNOWN, "No regression"),
    "a failure is fixed": (FAILED, PASSED, "No regression: 1 fixed"),
    "a crash is fixed": (CRASHED, PASSED, "No regression: 1 fixed"),
    "a known issue is fixed": (KNOWN, PASSED, "No regression: 1 fixed"),
    "is skipped": (PASSED, SKIPPED, "REGRESSION: 1 no longer ran"),
    "is missing": (FAILED, None, "REGRESSION: 1 no longer ran"),
    "never ran": (SKIPPED, None, "No regression"),
    "is new": (None, PASSED, "No regression: 1 new"),
    "runs at last": (SKIPPED, PASSED, "No regression: 1 new"),
    "is new and fails": (None, FAILED, "REGRESSION: 1 broke, 1 new"),
    "is new with a known issue": (None, KNOWN, "REGRESSION: 1 broke, 1 new"),
}


@pytest.mark.parametrize(("old", "new", "verdict"), CHANGES.values(), ids=CHANGES)
def test_verdict_and_exit_code(compare, old, new, verdict):
    code, text = compare([old] if old else [], [new] if new else [])
    assert (code, text.splitlines()[-1]) == (int(verdict.startswith("REGRESSION")), verdict)


def test_a_common_fault_is_named_once_and_hides_no_other(compare):
    old = [case(name=f"c{n}") for n in range(51)]
    new = [*(case("gradient:half:i", name=f"c{n}") for n in range(50)), case("skip:rare", name="c50")]
    text = compare(old, new)[1]
    assert "gradient [half], in 50 cases" in text and "and 47 more" in text
    assert text.count("known issue i: about i") == 1
    assert text.index("c50: skip: it is rare") < text.index("c0: gradient: it is half")
    assert "c49: gradient" in compare(old, new, "-v")[1]


def test_changes_of_setup_are_named(compare):
    def edit(report):
        report["environment"].update(ranks=4, workload="hf:x")
        report["environment"]["versions"]["deepspeed"] = "9.9"
        report["strategies"]["native_amp"]["policies"]["fp16"]["scaler"]["grows_late"] = True

    code, text = compare([PASSED], [PASSED], edit=edit)
    assert code == 0
    assert text.split("\n\n")[1].splitlines()[1:] == [
        "  deepspeed: 0.20.3 -> 9.9",
        "  ranks: 2 -> 4",
        "  workload: none -> hf:x",
        "  native_amp fp16 policy scaler.grows_late: false -> true",
    ]


def test_the_cause_of_a_lost_case_is_named(compare):
    assert "skipped: no GPU" in compare([PASSED], [SKIPPED])[1]
    text = compare([PASSED], [], edit=lambda new: new["environment"].update(not_installed=["native_amp"]))[1]
    assert "native_amp is not installed" in text and "warning: the new report is incomplete" in text


def test_users_text_cannot_drive_the_terminal(compare):
    assert r"\x1b[2J\ud800" in compare([], [case(name="\x1b[2J\ud800")])[1]


def test_the_stored_report_equals_itself_and_a_missing_one_is_bad_input(tmp_path, capsys):
    assert cli.main(["compare", str(STORED), str(STORED)]) == 0
    assert cli.main(["compare", str(STORED), str(tmp_path)]) == 4
    assert "No such file" in capsys.readouterr().err

"""Turns what the judge found in a script into a report, with the known issues that it matches."""

from dataclasses import replace
from pathlib import Path

from halfcheck.issues import files, matching
from halfcheck.judge.script import description
from halfcheck.judge.script.facts import SCENARIO, precision_of
from halfcheck.judge.script.judge import Judge
from halfcheck.judge.verdict import Finding
from halfcheck.processes import devices
from halfcheck.record.step import Setup
from halfcheck.report import document, outcome
from halfcheck.report.document import Report
from halfcheck.script.messages import Crashed
from halfcheck.spec.case import Case
from halfcheck.spec.policy import Policy
from halfcheck.spec.scenario import Optim, Scenario

KNOWN_ISSUES = Path(__file__).with_name("known_issues.toml")
RIGHT, FAULT, NO_VERDICT = 0, 1, 5


def report(
    judge: Judge,
    reason: str | None,
    crash: Crashed | None,
    script: str,
    command: str,
    ranks: int,
    accepted: list[matching.Issue],
) -> Report:
    """`reason` says why there is no verdict. A fault that was found before still counts."""
    verdict, last = judge.verdict, judge.history[-1][0] if judge.history else None
    setup = last.setup if last else crash.setup if crash else Setup()
    plain = Scenario(SCENARIO, "", (crash and crash.settings) or Optim(kind="sgd", lr=0))
    case = judge.case or Case(plain, "", "fp32", Policy(), ranks, 0)
    case = replace(
        case,
        scenario=replace(case.scenario, about=script),
        strategy="_".join(setup.frameworks) or "plain",
        precision=precision_of(name for records in judge.history for name in records[0].computed_in),
    )
    # An issue of one framework also holds where another one drives it.
    cases = [replace(case, strategy=name) for name in (case.strategy, *setup.frameworks)]
    issues = files.load(files.BUILT_IN)
    issues += files.load(KNOWN_ISSUES, described=issues) + accepted
    issues = [replace(each, shown_by=()) for each in issues if any(each.applies(x, setup.versions) for x in cases)]
    if crash and reason:
        raised = Finding("run", ("raised",), None, f"the optimizer step raised {_error(crash)}\n{crash.traceback}")
        verdict.findings += [raised] * bool(matching.explain(raised, issues))
    device = last.device if last else "cpu"
    result = outcome.settle(case, verdict, issues, setup.versions, device)
    ids = {each.id for each in accepted}
    faults = [each for each in verdict.findings if not matching.explain(each, [x for x in issues if x.id in ids])]
    code = FAULT if faults else NO_VERDICT if reason else RIGHT
    result["command"] = command
    result["not_tested"] += devices.not_tested(device)
    if code == FAULT:
        result["status"] = "failed"
        result["not_tested"] += [f"the rest: {reason}"] * bool(reason)
    elif code == NO_VERDICT:
        result["status"], result["reason"], result["checks"] = "skipped", f"no verdict: {reason}", {}
    saw, hardware = description.setup(judge.optimizers, last) if last else {}, devices.describe(device)
    saw |= {"hardware": hardware} if device == "cuda" else {}
    environment = {
        "device": device,
        "hardware": hardware,
        "ranks": last.ranks if last else ranks,
        "seed": 0,
        "workload": script,
        "notes": [f"{label}: {text}" for label, text in saw.items()],
        "not_installed": [],
    }
    built = document.build(environment, [], [result], issues, code)
    built["environment"]["versions"] |= {name: str(version) for name, version in setup.versions.items()}
    built["strategies"] = {case.strategy: {"policies": {}, "shims": [], "notes": [], "refusals": {}}}
    return built


def _error(crash: Crashed) -> str:
    return crash.traceback.strip().splitlines()[-1]

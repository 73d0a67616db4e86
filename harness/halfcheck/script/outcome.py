"""Turns what the judge found in a script into a report, with the known issues that it matches."""

from collections import defaultdict
from dataclasses import dataclass, replace

from halfcheck.issues import files, matching
from halfcheck.issues.matching import Issue
from halfcheck.issues.traits import RunTraits
from halfcheck.judge.checks.warnings import needs_gpu
from halfcheck.judge.half_weights import Steps
from halfcheck.judge.judge import Judge
from halfcheck.judge.verdict import Finding
from halfcheck.processes import devices
from halfcheck.report import document, outcome
from halfcheck.report.document import Report
from halfcheck.script.description import remarks, setup
from halfcheck.script.evidence import loop_of
from halfcheck.script.messages import Crashed
from halfcheck.script.options import ScriptOptions
from halfcheck.spec.precision import coarsest

RIGHT, FAULT, NO_VERDICT = 0, 1, 5


@dataclass(frozen=True, kw_only=True)
class Ending:
    """How the judging of a script ended."""

    sentence: str
    reason: str | None = None
    """Why the script could not be followed to the end. A fault that was found before still counts."""
    crash: Crashed | None = None


def applicable(issues: list[Issue], run: RunTraits) -> list[Issue]:
    """Return the issues that hold for a run. No script is due to show one."""
    return [replace(issue, shown_by=()) for issue in issues if issue.applies(run)]


def report(judge: Judge, options: ScriptOptions, run: RunTraits, accepted: list[Issue], ending: Ending) -> Report:
    """Conclude the judging. Only the `accepted` issues excuse a fault; the built-in ones explain it."""
    accepted = applicable(accepted, run)
    issues = accepted + applicable(files.load(files.BUILT_IN), run)
    verdict = judge.verdict
    reason = _conclude(judge, options, ending.reason)
    if ending.crash and ending.reason and matching.explain(raised := _raised(ending.crash), issues):
        verdict.findings.append(raised)
    device = loop_of(judge.history[-1].first).device if judge.history else "cpu"
    case = outcome.settle(run, verdict, issues, device)
    for finding, stored in zip(verdict.findings, case["findings"], strict=True):
        stored["accepted"] = bool(matching.explain(finding, accepted))
    for warning, stored in zip(verdict.warnings, case.get("warnings", ()), strict=True):
        stored["accepted"] = bool(matching.explain(warning, accepted))
    case["command"] = options.command_line
    case["not_tested"] += devices.not_tested(device)
    code = RIGHT
    if not all(stored["accepted"] for stored in case["findings"]):
        code = FAULT
        case["status"] = "failed"
        if reason:
            case["not_tested"].append(f"the rest: {reason}")
    elif reason:
        code = NO_VERDICT
        case["status"] = "skipped"
        case["reason"] = f"no verdict: {reason}"
        case["checks"] = {}
    elif options.strict and (failing := outcome.open_warnings(case)):
        code = FAULT
        case["status"] = "failed"
        case["reason"] = f"under --strict, a warning fails: {failing[0]['text']}"
    strategies: dict[str, dict[str, object]] = {
        run.strategy: {"policies": {}, "shims": [], "notes": [], "refusals": {}}
    }
    return document.build(_environment(judge, run, device), strategies, [case], issues, code)


def _conclude(judge: Judge, options: ScriptOptions, reason: str | None) -> str | None:
    """Complete the verdict, and return why it is neither right nor wrong, if so."""
    if not judge.history:
        beyond = f", beyond the {options.skip} of --skip" if options.skip else ""
        return reason or f"the script took no optimizer step after a backward pass{beyond}"
    judge.conclude()
    verdict, optimizers, last = judge.verdict, by_optimizer(judge), judge.history[-1].records
    if judge.stopped and not judge.failed:
        verdict.leave_open("the steps after an accepted fault had left nothing sound to go on from")
    # A run that could not be judged fails a case of the suite. It is no fault of a script.
    unjudged = [finding.message for finding in verdict.findings if finding.check == "run"]
    verdict.findings = [finding for finding in verdict.findings if finding.check != "run"]
    verdict.notes += remarks.choices(optimizers, last, {name for each in verdict.findings for name in each.signature})
    for gap in remarks.gaps(optimizers, last[0], _why_unprovoked(judge, options)):
        verdict.leave_open(gap)
    if verdict.blind and not judge.failed:
        unjudged.append("no step changed a weight; raise the learning rate, or --steps")
    is_in_half = coarsest(name for past in judge.history for name in past.first.precision.computed_in) != "fp32"
    if not is_in_half and loop_of(last[0]).setup.needs_gpu and not judge.failed:
        verdict.warnings = [warning for warning in verdict.warnings if warning.signature != ("needs_gpu",)]
        unjudged.insert(0, needs_gpu(loop_of(last[0])))
    return reason or next(iter(unjudged), None)


def _why_unprovoked(judge: Judge, options: ScriptOptions) -> str:
    if not options.provoke:
        return "--no-provoke was given"
    return "judging ended at a fault" if judge.stopped else "the run had none"


def by_optimizer(judge: Judge) -> list[Steps]:
    steps = defaultdict(list)
    for past in judge.history:
        steps[past.first.optimizer.number].append(past.records)
    return list(steps.values())


def _raised(crash: Crashed) -> Finding:
    error = crash.traceback.strip().splitlines()[-1]
    return Finding("run", ("raised",), None, f"the optimizer step raised {error}\n{crash.traceback}")


def _environment(judge: Judge, run: RunTraits, device: str) -> dict[str, object]:
    hardware = loop_of(judge.history[-1].first).hardware if judge.history else devices.describe(device)
    saw = setup.lines(by_optimizer(judge), judge.history[-1].first) if judge.history else {}
    if device == "cuda":
        saw["hardware"] = hardware
    return {
        "device": device,
        "hardware": hardware,
        "ranks": run.ranks,
        "seed": 0,
        "workload": run.about,
        "notes": [f"{label}: {text}" for label, text in saw.items()],
        "not_installed": [],
        "versions": document.own_versions() | run.versions,
    }

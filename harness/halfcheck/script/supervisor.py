"""Runs a script step by step, hands each step to the judge, and turns the verdict into a result."""

from collections.abc import Collection
from contextlib import closing
from dataclasses import replace

from halfcheck.errors import NoReference
from halfcheck.issues import files as issue_files
from halfcheck.issues import matching
from halfcheck.judge.judge import Judge
from halfcheck.judge.verdict import Finding, Verdict
from halfcheck.report import files as report_files
from halfcheck.report import fingerprint
from halfcheck.report import script as printed
from halfcheck.report.document import Report
from halfcheck.report.outcome import StoredFinding
from halfcheck.report.terminal import terminal_width
from halfcheck.script import evidence, locating, outcome, traits
from halfcheck.script.fingerprint.collector import FingerprintCollector
from halfcheck.script.launchers import LauncherRank
from halfcheck.script.nodes.followers import Followers
from halfcheck.script.options import ScriptOptions
from halfcheck.script.outcome import Ending
from halfcheck.script.parallel.evidence import EvidenceBuilder
from halfcheck.script.profile.conclusion import conclude
from halfcheck.script.profile.profiler import Profiler
from halfcheck.script.progress import Progress
from halfcheck.script.ranks import ScriptRanks, WouldDoHarm
from halfcheck.script.result import ScriptFinding, ScriptResult, ScriptVerdict
from halfcheck.script.stop_rule import StopRule
from halfcheck.words import some

SIDE_EFFECTS = "What it did until then, such as writing files, has happened."


def supervise(
    options: ScriptOptions, launcher: LauncherRank | None = None, followers: Followers | None = None
) -> ScriptResult:
    """Judge a script. With `launcher`, this process is a launcher's rank 0, and its other ranks join in.

    On several machines, they do so through `followers`.
    """
    accepted = [issue for file in options.known_issues for issue in issue_files.load(file)]
    if options.report:
        report_files.require_writable(str(options.report))

    world_size = launcher.world_size if launcher else options.world_size or 1

    def is_accepted(finding: Finding) -> bool:
        run = traits.of_script(options.target, world_size, judge.history)
        return bool(matching.explain(finding, outcome.applicable(accepted, run)))

    progress = Progress()
    judge = Judge(Verdict(), progress.show, is_accepted)
    collector = FingerprintCollector(options)
    profiler = Profiler(options)
    stop_rule = StopRule(options.steps, options.provoke)
    with closing(ScriptRanks(options, launcher, followers)) as ranks:
        try:
            ending = Ending(sentence=_judge_steps(ranks, judge, collector, profiler, stop_rule, progress))
        except WouldDoHarm as harm:
            judge.verdict.leave_open(f"the steps that were to follow, since {harm}")
            sentence = f"The script was stopped early: {harm}. {SIDE_EFFECTS}"
            ending = Ending(sentence=sentence, reason=None if judge.history else str(harm))
        except NoReference as error:
            sentence = f"The script did not finish. {SIDE_EFFECTS}"
            if any(evidence.loop_of(past.first).provoked for past in judge.history[-2:]):
                sentence += " If it cannot take a provoked step, pass --no-provoke."
            ending = Ending(sentence=sentence, reason=str(error), crash=ranks.crash)

    run = traits.of_script(options.target, world_size, judge.history, ending.crash)
    for gap in profiler.gaps:
        judge.verdict.leave_open(gap)
    report = outcome.report(judge, options, run, accepted, ending)
    matched = {
        *report["known_issues"],
        *(name for each in report["cases"][0].get("warnings", ()) for name in each["known"]),
    }
    warnings = matching.warnings(accepted, matched, run.versions, [run.strategy])
    is_profiled = options.profile and judge.history
    profile = conclude(profiler, outcome.by_optimizer(judge), options.as_format) if is_profiled else None
    last_words = " ".join([ending.sentence, *_kept(ranks.kept)])
    lines = list(printed.lines(report, terminal_width(), last_words, warnings, profile))
    if options.report:
        report[fingerprint.KEY] = collector.fingerprint.stored()
        lines += (f"report: {page}" for page in report_files.write_of_script(options.report, report, profile))
    return _result(report, "\n".join(lines))


def _judge_steps(
    ranks: ScriptRanks,
    judge: Judge,
    collector: FingerprintCollector,
    profiler: Profiler,
    stop_rule: StopRule,
    progress: Progress,
) -> str:
    """Judge steps until there are enough, and return a sentence on how the script ended."""
    builder = EvidenceBuilder(ranks.ask)
    while records := ranks.next_step():
        progress.step(len(judge.history), stop_rule.left)
        step = profiler.before_judging(builder.of_step(records))
        findings = judge.see(step)
        collector.add(step, is_right=not findings)
        profiler.after_judging(step, is_right=not findings)
        order = None if judge.stopped else stop_rule.after(step.records)
        if order is None:
            if judge.failed and not step.records[0].mesh:
                locating.name_the_place(judge.verdict.findings, ranks, records[0].optimizer.number)
            place = evidence.loop_of(records[0]).place
            return f"The script was stopped there, in the loop at {place}; --skip reaches a later one. {SIDE_EFFECTS}"
        ranks.resume(replace(order, keeps_sites=profiler.needs_sites))
    return "The script ran to its own end, so all that it does has happened."


def _kept(paths: Collection[str]) -> list[str]:
    return [f"Only its changes to {some(sorted(paths))} were held back, to keep your weights safe."] if paths else []


def _result(report: Report, text: str) -> ScriptResult:
    (case,) = report["cases"]
    findings = tuple(_finding(stored) for stored in case["findings"])
    return ScriptResult(
        exit_code=report["exit_code"],
        verdict=_verdict(report["exit_code"], findings),
        findings=findings,
        warnings=tuple(_finding(stored) for stored in case.get("warnings", ())),
        not_judged=tuple(printed.not_judged(case)),
        text=text,
    )


def _verdict(exit_code: int, findings: tuple[ScriptFinding, ...]) -> ScriptVerdict:
    if exit_code == outcome.RIGHT:
        return "affected" if findings else "passed"
    return "failed" if exit_code == outcome.FAULT else "no verdict"


def _finding(stored: StoredFinding) -> ScriptFinding:
    return ScriptFinding(
        check=stored["check"],
        signature=tuple(stored["signature"]),
        text=stored["text"],
        step=stored.get("step"),
        parameter=stored.get("parameter"),
        known_issues=tuple(dict.fromkeys(stored["known"])),
    )

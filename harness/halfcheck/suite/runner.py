"""Runs one case: isolated ranks train, and the judge reads their trace as it comes."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from halfcheck.errors import BadInput, NoReference, Unavailable
from halfcheck.judge.judge import Judge
from halfcheck.judge.verdict import Finding, Verdict
from halfcheck.processes.blame import RunFailed
from halfcheck.processes.launcher import InProcess, Launcher
from halfcheck.processes.template import TemplateLost
from halfcheck.processes.worker import NoWorker, Worker
from halfcheck.record.kernels import BackwardTrial
from halfcheck.spec.case import Case
from halfcheck.suite.adapter.registry import Source
from halfcheck.suite.catalog import workloads
from halfcheck.suite.judging import CaseJudging
from halfcheck.suite.recording import records
from halfcheck.suite.references import TapedReferences
from halfcheck.suite.resumption import Resumption
from halfcheck.suite.training import Files, prepare, train


@dataclass
class Runner:
    launcher: Launcher | InProcess
    worker: Worker | NoWorker
    """The workload is taped and replayed here."""
    device: str
    is_known: Callable[[Finding], bool]
    progress: Callable[[str], None] = lambda _: None
    backward_trials: Sequence[BackwardTrial] = ()
    """The workload's custom kernels were tried once, and each case rests on them."""

    def run(self, source: Source, case: Case, timeout: float) -> Verdict:
        """Train and judge one case, or raise `Unavailable` if this machine cannot run the case."""
        verdict = Verdict({"run"})
        try:
            self.launcher.prepare(source.template, partial(prepare, source, case.scenario, self.device), "building")
            references = self.worker.call(TapedReferences, case, self.device)
            judge = Judge(verdict, self.progress, self.is_known)
            judging = CaseJudging(case, references, judge, self.progress, self.backward_trials)
            self._run(judging, source, case, timeout)
        except RunFailed as failure:  # in the template, before any rank
            verdict.findings.append(Finding("run", (failure.kind,), None, str(failure)))
        except (NoReference, TemplateLost) as error:
            message = f"the workload has no fp32 reference, so the rest was not judged: {error}"
            verdict.findings.append(Finding("run", ("no_reference",), None, message))
        return verdict

    def _run(self, judging: CaseJudging, source: Source, case: Case, timeout: float) -> None:
        judge = judging.judge
        try:
            self._judge(judging, source, case, timeout)
        except RunFailed as failure:
            expected = judging.expected_error() if failure.kind == "raised" else None
            if expected and expected in failure.summary:
                # Not the summary: which rank raised first is a race, and equal runs must give equal reports.
                judge.verdict.notes.append(f"the framework stopped at the floor with {expected!r}, as declared")
                judging.conclude()
            else:
                tags = ("first_step",) if len(judge.history) == 1 else ()  # the judge has seen only the start
                judge.verdict.findings.append(Finding("run", (failure.kind,), None, str(failure), tags=tags))
                if not judge.failed:
                    judge.verdict.leave_behind_known_issue("the steps from the one on which a known issue ends the run")

    def _judge(self, judging: CaseJudging, source: Source, case: Case, timeout: float) -> None:
        saved, files = case.scenario.save_after, Files()
        resumption = None if saved is None else Resumption(case.resumed, saved)
        with closing(self._steps(source, case, timeout, files, resuming=False)) as steps:
            for step in steps:
                judging.see(step)
                if judging.judge.stopped and judging.judge.failed:
                    return
                if resumption:
                    resumption.note(step, judging)
        judging.conclude()
        if resumption:
            with closing(self._steps(source, case.resumed, timeout, files, resuming=True)) as steps:
                for step in steps:
                    if not resumption.see(step):
                        return

    def _steps(
        self, source: Source, case: Case, timeout: float, files: Files, resuming: bool
    ) -> Generator[records.StepState, None, None]:
        """Yield all steps of one launch, or raise `RunFailed`. Checkpoint files are added to `files`."""
        first, last = (case.scenario.save_after or 0) if resuming else 0, case.scenario.steps
        reached = [first - 1] * case.ranks
        recorded = [0] * case.ranks
        due = "job.record is due before the first step and after each one"

        def watched(messages: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
            for rank, message in messages:
                if isinstance(message, dict):
                    files.update(message)
                elif isinstance(message, records.Reached):
                    reached[rank] = message.step
                elif isinstance(message, records.RankState):
                    recorded[rank] += 1
                if reached[rank] > last:
                    raise RunFailed("miscounted", [rank], f"rank {rank} recorded more than {last} steps; {due}")
                yield rank, message

        work = partial(train, source, case, files if resuming else None)
        try:
            # A step that only some ranks have recorded cannot be judged, and could hide a fault behind a known error.
            launch = self.launcher.run(
                source.template, work, timeout, case.ranks, lambda: len(set(recorded)) == 1, case.id
            )
            with closing(launch) as messages:
                yield from records.read(watched(messages), case.ranks)
        except RunFailed as failure:
            summary = failure.summary + _whereabouts(case, reached, failure.kind)
            raise RunFailed(failure.kind, failure.ranks, summary, failure.details) from None
        for rank, step in enumerate(reached):
            if step != last:
                made = f"{step - first + 1} of {last - first + 1} records"
                raise RunFailed("miscounted", [rank], f"rank {rank} returned after {made}; {due}")


def start_ahead(launcher: Launcher, source: Source, case: Case, timeout: float) -> None:
    """Start the ranks of a case on the CPU before its turn. What fails here fails again then, and is reported."""
    with suppress(BadInput, RunFailed, TemplateLost, Unavailable):
        launcher.prepare(source.template, partial(prepare, source, case.scenario, "cpu"), "building")
        launcher.start_ahead(case.id, source.template, partial(train, source, case, None), timeout)


def _whereabouts(case: Case, reached: list[int], kind: str) -> str:
    step = min(reached) + 1
    ahead, behind = reached.index(max(reached)), reached.index(min(reached))
    if kind in ("mismatch", "hung") and ahead != behind and any(each.step == step for each in case.scenario.events):
        return (
            f". Rank {ahead} was through with step {step}, which overflows, and rank {behind} was still in it: "
            "the ranks seem to disagree on skipping it"
        )
    if not 0 < step <= case.scenario.steps or kind == "miscounted":
        return ""
    diverged = kind == "mismatch" and not workloads.is_built_in(case.scenario)
    hint = ". Ranks that run different layers, as routed experts make them, cause this in a stack that shards"
    return f" (in step {step}){hint if diverged else ''}"

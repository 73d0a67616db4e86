"""Runs one case: isolated ranks train, and the judge reads their trace as it comes."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from halfcheck import trace
from halfcheck.case import Case
from halfcheck.isolation.blame import RunFailed
from halfcheck.isolation.launcher import InProcess, Launcher
from halfcheck.judge import agreement
from halfcheck.judge.steps import Judge
from halfcheck.judge.verdict import Finding, Verdict
from halfcheck.registry import Source
from halfcheck.training import Files, prepare, train


@dataclass
class Runner:
    launcher: Launcher | InProcess
    device: str
    progress: Callable[[str], None] = lambda _: None

    def run(self, source: Source, case: Case, timeout: float) -> Verdict:
        """Raises `Unavailable` if this machine cannot run the case."""
        judge = Judge(case, self.progress)
        judge.verdict.ran.add("run")
        try:
            self.launcher.prepare(source.template, partial(prepare, source, case.scenario, self.device), "building")
            self._judge(judge, source, case, timeout)
        except RunFailed as failure:
            expected = judge.expects_error() if failure.kind == "raised" else None
            if expected and expected in failure.summary:
                judge.verdict.notes.append(f"the framework stopped at the floor, as declared: {failure.summary}")
                judge.conclude()
            else:
                judge.note("run", [Finding("run", (failure.kind,), None, str(failure))])
        return judge.verdict

    def _judge(self, judge: Judge, source: Source, case: Case, timeout: float) -> None:
        scenario, files = case.scenario, Files()
        records, resumed_judge = {}, judge
        with closing(self._steps(source, case, timeout, files, resuming=False)) as steps:
            for step in steps:
                judge.see(step)
                if judge.stopped:
                    return
                if scenario.save_after is not None:
                    records[step.number] = step.records
                    resumed_judge = judge.fork() if step.number == scenario.save_after else resumed_judge
        judge.conclude()
        if scenario.save_after is None:
            return
        bitwise = case.policy.bitwise_resume
        with closing(self._steps(source, case, timeout, files, resuming=True)) as steps:
            for step in steps:
                loaded = step.number == scenario.save_after
                if judge.note("resume", agreement.resume(step, records[step.number], loaded, bitwise)):
                    return
                if not (bitwise or loaded):
                    resumed_judge.see(step)

    def _steps(
        self, source: Source, case: Case, timeout: float, files: Files, resuming: bool
    ) -> Generator[trace.Step, None, None]:
        """The steps of one launch, all of them or `RunFailed`. Checkpoint files are added to `files`."""
        first = (case.scenario.save_after or 0) if resuming else 0
        counts = [first - 1] * case.ranks
        work = partial(train, source, case, files if resuming else None)

        def records(messages: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
            for rank, message in messages:
                if isinstance(message, dict):
                    files.update(message)
                    continue
                counts[rank] += isinstance(message, trace.Record)
                if counts[rank] > case.scenario.steps:
                    raise RunFailed("miscounted", [rank], f"rank {rank} recorded more than {case.scenario.steps} steps")
                yield rank, message

        with closing(self.launcher.run(source.template, work, timeout)) as messages:
            yield from trace.read(records(messages), case.ranks)
        for rank, count in enumerate(counts):
            if count != case.scenario.steps:
                raise RunFailed(
                    "miscounted",
                    [rank],
                    f"rank {rank} returned after {count - first + 1} of {case.scenario.steps - first + 1} records; "
                    "job.record is due before the first step and after each one",
                )

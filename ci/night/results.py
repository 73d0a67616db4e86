"""Keeps the output folder up to date after every task, so that a run that is killed still leaves its results."""

import os
import shutil
from collections import Counter
from pathlib import Path

from halfcheck.errors import BadInput
from halfcheck.report import files, markdown
from halfcheck.report.document import Report
from night.scheduler import log_of
from night.suite import Suite
from night.task import CUT_OFF, NOT_RUN, OK, Task

FOLDERS = ("junit", "logs", "parts", "reports")
SHOWN_LINES, SHOWN_LOGS = 25, 20


def claim(output: Path, title: str) -> None:
    """Empty the folder of an earlier run's files, which must not pass for this one's. Nobody else's are touched."""
    summary = output / "summary.md"
    ours = summary.is_file() and summary.read_bytes().startswith(f"# {title}\n".encode())
    if not ours and (taken := [name for name in (summary.name, *FOLDERS) if (output / name).exists()]):
        raise BadInput(f"--output {output} has a {taken[0]} that is not from this command; give a new folder")
    for folder in FOLDERS:
        shutil.rmtree(output / folder, ignore_errors=True)
        (output / folder).mkdir(parents=True)
    summary.write_text(f"# {title}\n\n**Failed: the run ended before its first task**\n")


class Results:
    def __init__(self, title: str, output: Path, tasks: list[Task], facts: list[str]) -> None:
        self._title, self._output, self._tasks, self._facts = title, output, tasks, facts
        self._reports: dict[str, Report] = {}
        self._write()

    def add(self, task: Task) -> None:
        part = self._output / "parts" / task.name
        if task.report and (part / files.JSON).exists():
            new = files.read(part)
            earlier = self._reports.get(task.report)
            self._reports[task.report] = _merged(earlier, new) if earlier else new
            files.write(self._output / "reports" / task.report, self._reports[task.report])
            shutil.rmtree(part)
        self._write()
        done = sum(each.result != NOT_RUN for each in self._tasks)
        print(f"[{done}/{len(self._tasks)}] {task.name}: {task.result}, {duration(task.seconds)}", flush=True)

    def close(self) -> int:
        """Return the exit code, which is 0 only if every task ran and succeeded."""
        shutil.rmtree(self._output / "parts")
        summary = self._output / "summary.md"
        if job_summary := os.environ.get("GITHUB_STEP_SUMMARY"):
            with open(job_summary, "a") as file:
                file.write(summary.read_text())
        print(f"\n{self._headline()}\nThe summary is in {summary}")
        return int(any(task.result != OK for task in self._tasks))

    def _headline(self) -> str:
        counts = Counter(task.result if task.result in (OK, NOT_RUN, CUT_OFF) else "failed" for task in self._tasks)
        state = "Failed" if counts["failed"] else "Passed" if set(counts) == {OK} else "Incomplete"
        return f"{state}: of {len(self._tasks)} tasks, {', '.join(f'{n} {word}' for word, n in counts.items())}"

    def _write(self) -> None:
        lines = [f"# {self._title}", "", f"**{self._headline()}**", "", *(f"- {fact}" for fact in self._facts), ""]
        lines += ["| Task | Cases | Time | Result |", "|---|---|---|---|"]
        for task in sorted(self._tasks, key=lambda task: (task.result == OK, task.result == NOT_RUN)):
            result = task.result if task.result in (OK, NOT_RUN, CUT_OFF) else f"**FAILED**, {task.result}"
            result += f", for want of {', '.join(task.lacks)}" if task.lacks else ""
            lines.append(f"| {task.name} | {task.cases or ''} | {duration(task.seconds)} | {result} |")
        reports = [(f"reports/{name}", report) for name, report in self._reports.items()]
        lines += ["", markdown.summary(reports)] if self._reports else []
        failed = [task for task in self._tasks if task.result not in (OK, NOT_RUN)]
        proofs = [task for task in self._tasks if task.result == OK and task.name.startswith("proof")]
        for task in (failed + proofs)[:SHOWN_LOGS]:
            last = log_of(task, self._output).read_text(errors="replace").splitlines()[-SHOWN_LINES:]
            lines += ["", f"### The end of {task.name}", "", *(f"    {line}" for line in last)]
        draft = self._output / ".summary.md"
        draft.write_text("\n".join([*lines, ""]))
        draft.replace(self._output / "summary.md")


def _merged(one: Report, other: Report) -> Report:
    versions = one["environment"]["versions"] | other["environment"]["versions"]
    return one | {
        "exit_code": max(one["exit_code"], other["exit_code"]),
        "environment": one["environment"] | {"versions": versions},
        "strategies": one["strategies"] | other["strategies"],
        "known_issues": one["known_issues"] | other["known_issues"],
        "cases": sorted([*one["cases"], *other["cases"]], key=lambda case: case["id"]),
        "pairs": [*one.get("pairs", ()), *other.get("pairs", ())],
    }


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def announce(tasks: list[Task], suite: Suite, workers: int) -> list[str]:
    """Print the plan with its estimated time, and return the facts that its summary starts with."""
    for task in tasks:
        cases = f"{task.cases} cases" if task.cases else ""
        time = f"{NOT_RUN}: no {task.lacks[0]}" if task.lacks else duration(task.cost * suite.seconds_per_case)
        print(f"  {task.name:48} {cases:>10} {time:>8}")
    cases = sum(task.cases or 0 for task in tasks)
    facts = [
        f"Device: {suite.hardware}",
        f"Plan: {len(tasks)} tasks, {workers} at a time" + (f", with {cases:,} cases of the suite" if cases else ""),
        f"Estimate: {duration(estimate(tasks, suite, workers))}, from a measured {suite.seconds_per_case:.2f} s a case",
        *([f"Not installed: {', '.join(suite.not_installed)}"] if suite.not_installed else []),
    ]
    print("", *facts, "", sep="\n", flush=True)
    return facts


def estimate(tasks: list[Task], suite: Suite, workers: int) -> float:
    """A task keeps about two cores busy, so workers beyond that gain nothing."""
    side_by_side = min(workers, max(len(os.sched_getaffinity(0)) / 2, 1))
    costs = [0 if task.lacks else task.cost for task in tasks]
    return max(sum(costs) / side_by_side, *costs) * suite.seconds_per_case

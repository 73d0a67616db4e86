"""The Python interface for comparing two runs of a script."""

from halfcheck.diff import page, runs, text, walk
from halfcheck.diff.result import AGREE, DIFFER, NOT_COMPARABLE, DiffResult
from halfcheck.report import files
from halfcheck.report.terminal import terminal_width
from halfcheck.user_files import StrPath, as_path

PAGE = "diff.html"


def diff_runs(one: StrPath, two: StrPath, *, report: StrPath | None = None) -> DiffResult:
    """Find the first step and stage at which two runs of a script differ by more than rounding.

        check_script(["train.py", "--batch", "8"], report="one")
        check_script(["train.py", "--batch", "4"], report="two", world_size=2)
        diff_runs("one", "two").assert_ok()

    Args:
        one: The folder into which `check_script` or `halfcheck run` wrote its report, or the report.json itself.
        two: That of the other run.
        report: Write diff.html into this folder, with a picture of the difference by step and layer.

    Raises:
        BadInput: A report cannot be read, or has no fingerprint. Runs that cannot be compared give a result instead.
    """
    found = walk.compare(*runs.load(as_path("one", one), as_path("two", two)))
    lines = list(text.lines(found, terminal_width()))
    if report is not None:
        folder = as_path("report", report)
        files.require_writable(str(folder))
        files.write_whole(folder, {PAGE: page.render(found)})
        lines.append(f"report: {folder / PAGE}")
    return _result(found, "\n".join(lines))


def _result(found: walk.Walk, words: str) -> DiffResult:
    sensitivity = found.told[0].sensitivity if found.told else None
    if found.partings and found.parted_at:
        first = found.partings[0]
        return DiffResult(
            exit_code=DIFFER,
            verdict="differ",
            step=text.step_number(found.parted_at),
            stage=first.stage,
            cause=first.cause,
            weights=first.weights,
            size=first.size,
            sensitivity=sensitivity,
            text=words,
        )
    if not found.told:
        cause = found.obstacle.cause if found.obstacle else None
        return DiffResult(exit_code=NOT_COMPARABLE, verdict="not comparable", cause=cause, text=words)
    is_exact = text.is_bit_for_bit(found)
    return DiffResult(exit_code=AGREE, verdict="agree", bit_for_bit=is_exact, sensitivity=sensitivity, text=words)

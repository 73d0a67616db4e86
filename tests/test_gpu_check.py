"""ci/gpu-check never passes without a case that it could not run."""

import importlib
import signal
import time

from tests.support.paths import ROOT


def test_a_case_whose_library_is_missing_is_not_run_and_leaves_the_check_incomplete(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "ci")
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # the scheduler would take over pytest's
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    check = importlib.import_module("night.gpu_check")
    case = {"command": "plain.py gpt bf16", "says": "bf16", "needs": ["torch", "absent_library"]}
    monkeypatch.setattr(check, "kernel_cases", lambda: {"absent": case})
    tasks = [check.Task("present", ["-c", "pass"], 1), *check.kernel_tasks()]
    check.results.claim(tmp_path, check.TITLE)
    kept = check.results.Results(check.TITLE, tmp_path, tasks, [])
    check.scheduler.Scheduler([], 1, tmp_path, kept.add).run(tasks, time.monotonic() + 60)
    summary = (tmp_path / "summary.md").read_text()
    assert (kept.close(), "Incomplete: of 3 tasks, 1 ok, 2 not run" in summary) == (1, True), summary
    assert "| kernels-absent |  | 0 s | not run, for want of absent_library |" in summary

"""`--jobs` runs cases side by side, in pytest-xdist's workers."""

import json
import signal
import sys

import psutil
import pytest

from tests.support import launch
from tests.support.paths import ROOT, STRATEGIES
from tests.support.processes import has_ended

PYTEST = [sys.executable, "-m", "pytest", str(ROOT / "harness")]
SMALL = ["--world-size=1", "--precision=fp16"]
RIGHT_AND_WRONG = ["--strategy", f"apex_o2,{STRATEGIES / 'broken.py'}:SilentFp32", *SMALL]

# A plugin that notes which share of the GPUs each process asks for.
SHARES = """
import os
from halfcheck.processes import devices

def share(device, ranks, worker):
    print(os.environ.get("PYTEST_XDIST_WORKER", "controller"), worker, file=open("shares", "a"))
    return []

devices.share = share
"""
# A workload, and a plugin that notes each process which has it tried.
TRIALS = """
import os
import torch

def workload():
    return torch.nn.Linear(4, 3), [torch.randn(5, 4) for _ in range(8)], lambda model, x: model(x).square().mean()

def pytest_configure():
    from halfcheck.suite.catalog import user_scenarios

    absolute = user_scenarios.absolute

    def noting(*arguments):
        print(os.environ.get("PYTEST_XDIST_WORKER", "controller"), file=open("trials", "a"))
        return absolute(*arguments)

    user_scenarios.absolute = noting
"""
STALLS = """
import pathlib, time
from halfcheck_strategies.native import NativeAmp

class Stalls(NativeAmp):
    def train(self, job):
        pathlib.Path(__file__).with_name("stalled").touch()
        time.sleep(600)
"""


def report(folder):
    return json.loads((folder / "report" / "report.json").read_text())


@pytest.mark.slow
def test_workers_give_the_report_of_one_process(tmp_path):
    chosen = [*RIGHT_AND_WRONG, *launch.only("sgd", "adam", "growth", "dropout", "resume_adam")]
    one = launch.run(tmp_path / "one", *chosen)
    two = launch.run(tmp_path / "two", *chosen, "--jobs=2")
    assert (one.code, two.code, len(one.cases)) == (1, 1, 10)
    assert " workers [" not in one.output and "2 workers [" in two.output
    assert report(tmp_path / "one") == report(tmp_path / "two")


@pytest.mark.slow
def test_under_pytest_each_worker_has_its_share_of_the_gpus_and_stopping_early_is_a_failure(tmp_path):
    (tmp_path / "shares_plugin.py").write_text(SHARES)
    arguments = [*RIGHT_AND_WRONG, *launch.only("sgd", "adam"), "--jobs=2", "-x", "-p", "shares_plugin"]
    result = launch.run(tmp_path, *arguments, command=PYTEST)
    assert result.code == report(tmp_path)["exit_code"] == 1, result.output
    assert sorted((tmp_path / "shares").read_text().splitlines()) == ["controller 0", "gw0 0", "gw1 1"]


@pytest.mark.slow
def test_a_workload_is_tried_once_for_all_workers(tmp_path):
    (tmp_path / "own.py").write_text(TRIALS)
    arguments = ["--strategy=native_amp", *SMALL, "--workload=own:workload", *launch.only("model_plain", "model_clip")]
    result = launch.run(tmp_path, *arguments, "--jobs=2", "-p", "own")
    assert (result.code, len(result.cases)) == (0, 2), result.output
    assert (tmp_path / "trials").read_text().split() == ["controller"]


@pytest.mark.slow
def test_a_run_that_is_terminated_leaves_no_process_and_no_file(tmp_path):
    (tmp_path / "stalls.py").write_text(STALLS)
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    arguments = ["--strategy=stalls.py:Stalls", *SMALL, *launch.only("sgd", "adam"), "--jobs=2"]
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as a shell starts a job in the background
    try:
        process = launch.start(tmp_path, *arguments, env={"TMPDIR": str(temporary)})
    finally:
        signal.signal(signal.SIGINT, handler)
    launch.wait_until((tmp_path / "stalled").exists)
    started = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGTERM)
    assert launch.finish(process, tmp_path).code == 2
    launch.wait_until(lambda: all(map(has_ended, started)))
    assert list(temporary.glob("halfcheck-*")) == []


@pytest.mark.parametrize(
    ("other", "env", "named"),
    [
        (["--isolation=none"], {}, "--isolation none"),
        (["-n", "3"], {}, "-n"),
        (
            [],
            dict.fromkeys(("TORCHELASTIC_RUN_ID", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"), "0"),
            "torchrun",
        ),
    ],
    ids=["isolation", "xdist", "torchrun"],
)
def test_jobs_cannot_be_combined_with_another_way_to_run_the_cases(other, env, named, tmp_path):
    result = launch.run(tmp_path, "--jobs=2", *other, env=env)
    assert result.code == 4 and f"--jobs 2 cannot be used with {named}; leave one of them out" in result.output

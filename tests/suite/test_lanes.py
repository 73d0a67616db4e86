"""Cases that run side by side."""

import os
import re
import time
from types import SimpleNamespace

import psutil
import pytest

from halfcheck.processes import devices
from halfcheck.suite import lanes
from halfcheck.suite.catalog import memory
from halfcheck.suite.options import Options
from tests.support import launch
from tests.support.paths import STRATEGIES
from tests.support.rig import Rig


@pytest.mark.slow
def test_lanes_give_the_verdicts_and_the_order_of_one_at_a_time(tmp_path):
    chosen = [
        "-v",
        "--world-size=1",
        "--strategy",
        f"apex_o2,{STRATEGIES / 'broken.py'}:SilentFp32",
        "--precision=fp16",
    ]
    chosen += launch.only("sgd", "adam", "growth", "dropout", "resume_adam")
    one, three = (launch.run(tmp_path / str(jobs), *chosen, f"--jobs={jobs}") for jobs in (1, 3))
    assert "running 3 cases side by side" in three.output and one.code == three.code == 1
    assert list(one.cases.items()) == list(three.cases.items())
    assert re.findall(r"test_case\[\S+ [A-Z]+", one.output) == re.findall(r"test_case\[\S+ [A-Z]+", three.output)


def test_another_lane_does_the_work_while_the_first_is_busy_and_leaves_nothing_behind():
    with Rig(1, strategy=["apex_o2"], precision=["fp16"]) as session:
        cases, before = session.collect()[:3], set(psutil.Process().children())
        both = lanes.Lanes(session, cases, 2, print)
        elsewhere = [both._outcomes[case.id].result(timeout=600) for case in cases]
        both.close()
        assert set(psutil.Process().children()) == before
        assert elsewhere == [session.run(case) for case in cases]


def test_a_lane_that_is_closed_while_it_starts_takes_its_templates_along():
    with Rig(1, strategy=["apex_o2"], precision=["fp16"]) as session:
        cases, before = session.collect()[:3], set(psutil.Process().children())
        both = lanes.Lanes(session, cases, 2, print)
        (lane,) = launch.wait_until(lambda: set(psutil.Process().children()) - before)
        templates = launch.wait_until(lambda: [each for each in lane.children() if os.getsid(each.pid) == each.pid])
        both.close()
        time.sleep(0.5)  # less than an import of torch takes
        assert [each for each in templates if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(
    ("device", "cores", "gib", "cases", "jobs", "expected"),
    [
        ("cpu", 2, 64, 160, None, 1),
        ("cpu", 16, 64, 160, None, 8),
        ("cpu", 16, 8, 160, None, 3),
        ("cpu", 16, 64, 10, None, 1),
        ("cuda", 64, 512, 160, None, 2),
        ("cpu", 2, 64, 160, 5, 5),
    ],
)
def test_the_default_follows_the_machine(device, cores, gib, cases, jobs, expected, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(lanes, "_cores", lambda: cores)
    monkeypatch.setattr(memory, "free_memory", lambda: gib * memory.GIB)
    monkeypatch.setattr(devices, "gpu_count", lambda: 4)
    declared = {"one": SimpleNamespace(source=SimpleNamespace(template="one"))}
    session = SimpleNamespace(options=Options(jobs=jobs), device=device, ranks=2, fitted=None, declarations=declared)
    assert lanes.count(session, cases) == expected


def test_jobs_cannot_be_combined_with_what_runs_one_case_at_a_time(tmp_path):
    result = launch.run(tmp_path, "--jobs=2", "--isolation=none")
    assert result.code == 4 and "--jobs 2 cannot be used with --isolation none" in result.output

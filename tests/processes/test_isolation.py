import subprocess
import sys

import pytest

from halfcheck.processes import devices, system
from halfcheck.processes.blame import RunLog
from halfcheck.processes.messages import Exited, Finished, Located, Printed, Raised, RankPosition
from tests.support import launch
from tests.support.paths import ROOT
from tests.support.rig import Rig

LEAKY = [*launch.strategies("faulty.py", "Healthy", "Leaky", "Witness", "HealthyToo"), *launch.only("sgd")]


def figures(case):
    return {key: case[key] for key in ("status", "checks", "series", "sensitivity")}


@pytest.mark.parametrize("isolation", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_patch_reaches_neither_the_next_case_nor_the_judge(tmp_path, isolation):
    result = launch.run(tmp_path, *LEAKY, "--world-size=1", f"--isolation={isolation}")
    assert result.code == 0, result.output
    assert figures(result.cases["sgd-HealthyToo-fp16"]) == figures(result.cases["sgd-Healthy-fp16"])


def test_the_same_patch_leaks_without_isolation(tmp_path):
    result = launch.run(tmp_path, *LEAKY, "--isolation=none")
    before, after = (result.cases[f"sgd-{name}-fp16"]["series"]["fp32_loss"] for name in ("Healthy", "HealthyToo"))
    assert result.cases["sgd-Healthy-fp16"]["status"] == "passed"
    assert "the environment leaked" in result.text("sgd-Witness-fp16")
    assert before != after


def test_o1_and_zero3_change_nothing_for_those_after_them(rig):
    others = ["apex_o2", "deepspeed_zero2"]
    before = [rig.verdict(name, "transformer") for name in others]
    for name, scenario in (("apex_o1", "transformer"), ("deepspeed_zero3", "half_init")):
        assert rig.verdict(name, scenario).findings == []
    assert [rig.verdict(name, "transformer") for name in others] == before


@pytest.mark.slow
def test_the_judge_imports_no_framework():
    # In a new process, since other tests import frameworks into this one.
    code = (
        "import sys\n"
        "from tests.support.rig import Rig\n"
        "with Rig(1) as own: own.verdict('deepspeed_zero3', 'half_init')\n"
        "print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert {"halfcheck", "deepspeed", "lightning", "accelerate"} & set(done.stdout.split()) == {"halfcheck"}


@pytest.mark.parametrize("ranks", [1, 3, 4])
@pytest.mark.slow
def test_other_world_sizes(ranks):
    with Rig(ranks) as rig:
        for scenario in ("accumulate_3", "one_element", "transformer"):
            assert rig.verdict("fsdp1", scenario, "fp16").findings == []


@pytest.mark.slow
def test_an_import_that_starts_a_thread_falls_back_to_spawn(rig, tmp_path):
    (file := tmp_path / "threaded.py").write_text(
        "import os, threading, time\n"
        "from halfcheck_strategies.apex import O2\n"
        "threading.Thread(target=time.sleep, args=(600,), daemon=True).start()\n"
        "IMPORTER = os.getpid()\n"
        "class Threaded(O2):\n"
        "    def train(self, job):\n"
        "        assert IMPORTER == os.getpid()\n"
        "        super().train(job)\n"
    )
    assert rig.verdict(f"{file}:Threaded", "exact_sgd").findings == []


def blamed(*events, ranks=3):
    log = RunLog(ranks)
    for event in events:
        log.note(event)
    failure = log.failure(timeout=1)
    return failure.kind, failure.ranks


def test_a_death_outranks_the_errors_that_it_caused():
    assert blamed(Raised(0, "connection reset", ""), Exited(2, "was killed")) == ("died", [2])


def test_a_mismatch_is_not_lost_behind_a_long_stack_dump():
    abort = Printed(1, "op.preamble.length <= op.nbytes"), Printed(1, "  File ...\n" * 2000), Exited(1, "was killed")
    assert blamed(*abort)[0] == "mismatch"


def test_a_rank_that_cannot_even_answer_is_the_one_that_hangs():
    assert blamed(Located(0, "all_reduce", True), Located(2, "all_reduce", True)) == ("hung", [1])


def test_a_rank_that_finishes_alone_is_named():
    waiting = [Located(rank, "all_reduce", True) for rank in (0, 1)]
    assert blamed(*waiting, Finished(2), Located(2, "all_reduce", True, waiting=False)) == ("hung", [2])


def test_the_minority_is_blamed_for_a_mismatch():
    calls = [Located(0, "all_reduce", True), Located(1, "barrier", True), Located(2, "all_reduce", True)]
    assert blamed(*calls) == ("mismatch", [1])


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(devices, "gpu_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")


def test_workers_get_separate_gpus_until_they_run_out(four_gpus):
    assert [devices.share("cuda", 2, worker) for worker in range(3)] == [["4", "5"], ["6", "7"], ["4", "5"]]


def test_ranks_that_outnumber_the_gpus_become_nodes_with_one_each(four_gpus):
    gpus = devices.share(devices.choose(None), 5, worker=1)
    assert devices.with_gpu(RankPosition(3, 3, 4), gpus) == RankPosition(3, 3, 4)
    assert devices.with_gpu(RankPosition(4, 4, 5), gpus) == RankPosition(4, 0, 1, node=4, gpu="4")


def test_off_linux_ranks_are_spawned(monkeypatch):
    monkeypatch.setattr(system, "LINUX", False)
    assert "only Linux" in system.fork_hazard()

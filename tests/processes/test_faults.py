"""Each fault fails exactly its own test, under both launchers, and names the rank that caused it."""

import shutil
import signal

import psutil
import pytest

from faulty import FAULTS
from tests.support import launch
from tests.support.processes import has_ended

NAMES = [f"{fault}{rank}" for fault in FAULTS for rank in (0, 1)]
TIMEOUT = 4
SAYS = {
    "raises": "raised ValueError: a made-up error",
    "exits": "exited with code 0 before it had finished",
    "killed": "was killed by SIGKILL",
    "segfaults": "was killed by SIGSEGV",
    "hangs": f"hung: the case did not end within {TIMEOUT} s",
    "mismatches": "made a collective call that does not match",
    "diskfull": "raised OSError: [Errno 28] No space left on device",
}


@pytest.fixture(scope="module", params=["own", pytest.param("torchrun", marks=pytest.mark.slow)])
def result(request, tmp_path_factory):
    return launch.run(
        tmp_path_factory.mktemp("faults"),
        *launch.strategies("faulty.py", "Healthy", *NAMES, "HealthyToo"),
        *launch.only("exact_sgd"),
        f"--case-timeout={TIMEOUT}",
        command=launch.TWO_RANKS if request.param == "torchrun" else launch.HALFCHECK,
    )


def test_only_the_faulty_cases_fail_and_later_ones_run(result):
    statuses = {case["strategy"]: case["status"] for case in result.cases.values()}
    assert statuses == {"Healthy": "passed", "HealthyToo": "passed"} | dict.fromkeys(NAMES, "failed"), result.output
    assert result.code == 1


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("fault", SAYS)
def test_the_cause_is_named_with_its_output(result, fault, rank):
    text = result.text(f"exact_sgd-{fault}{rank}-fp16")
    assert text.startswith(f"run: rank {rank} {SAYS[fault]}"), text
    assert f"last words of rank {rank}" in text


@pytest.mark.parametrize("rank", [0, 1])
def test_a_dead_template_is_named(result, rank):
    text = result.text(f"exact_sgd-orphaned{rank}-fp16")
    assert "the template process was killed by SIGKILL" in text
    assert f"last words of rank {rank}" in text


def test_a_hang_shows_the_stack_of_every_rank(result):
    first, second = result.text("exact_sgd-hangs1-fp16").split("--- output of rank")[1:]
    assert "all_reduce" in first
    assert "hang_here" in second


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda sent: sent.name)
@pytest.mark.slow
def test_nothing_stays_behind(tmp_path, sent):
    (temporary := tmp_path / "tmp").mkdir()
    process = launch.start(
        tmp_path,
        *launch.strategies("faulty.py", "Lingers"),
        *launch.only("exact_sgd"),
        env={"TMPDIR": str(temporary), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "torch")},  # torch's own cache stays
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
    )
    launch.wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2)
    family = psutil.Process(process.pid).children(recursive=True)
    shared = [each.path for member in family for each in member.memory_maps() if each.path.startswith("/dev/shm")]
    assert len(family) == 5  # the template, two ranks, and a child of each
    process.send_signal(sent)
    assert launch.finish(process, tmp_path).code != 0
    launch.wait_until(lambda: all(map(has_ended, family)))
    assert shared == []
    if sent != signal.SIGKILL:
        assert list(temporary.iterdir()) == []


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler on PATH")
@pytest.mark.slow
def test_a_killed_build_leaves_no_compiler_and_does_not_hang_the_next_run(tmp_path):
    def start(compiling):
        (compiler := tmp_path / "g++").write_text(f'#!/bin/sh\ncase "$*" in *" -c "*) {compiling};; esac\nc++ "$@"\n')
        compiler.chmod(0o755)
        cases = ["--strategy=deepspeed_zero0", "--precision=bf16", *launch.only("own_adam")]
        env = {"CXX": str(compiler), "XDG_CACHE_HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
        return launch.start(tmp_path, *cases, env=env)

    process = start(f"touch {tmp_path}/compiling; sleep 3600")
    launch.wait_until((tmp_path / "compiling").exists)
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    launch.finish(process, tmp_path)
    launch.wait_until(lambda: all(map(has_ended, family)))
    assert list(tmp_path.glob("halfcheck/ops/*/*/lock"))
    assert "compiling again" in launch.finish(start("echo compiling again; exit 1"), tmp_path).output

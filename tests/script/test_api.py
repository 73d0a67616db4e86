"""`check_script` returns a typed result, ends what it started and no more, and leaves its caller as it was."""

import ctypes
import dataclasses
import gc
import os
import random
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy
import psutil
import pytest
import torch

from halfcheck import BadInput, ScriptResult, check_script
from halfcheck.script import reaper
from tests.support import launch
from tests.support.loops import DETACHED_CHILD, known_issue_file, left_behind, script_in, write
from tests.support.paths import SCRIPTS
from tests.support.scripts import check_warm

PR_GET_CHILD_SUBREAPER = 37


def interpreter_state():
    subreaper = ctypes.c_int()
    ctypes.CDLL(None).prctl(PR_GET_CHILD_SUBREAPER, ctypes.byref(subreaper))
    return {
        "signal handlers": {number: signal.getsignal(number) for number in signal.Signals},
        "environment": dict(os.environ),
        "cwd": os.getcwd(),
        "sys.path": list(sys.path),
        "excepthook": sys.excepthook,
        "collector": (gc.isenabled(), gc.get_freeze_count() > 0),
        "random": random.getstate(),
        "numpy's random": repr(numpy.random.get_state()),
        "torch's random": torch.get_rng_state().tolist(),
        "torch's settings": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "torch's functions": (torch.autograd.backward, torch.optim.Optimizer.__init__),
        "subreaper": subreaper.value,
        "children": psutil.Process().children(),
        "open files": sorted(os.listdir("/proc/self/fd")),
    }


def test_a_right_script_passes(tmp_path):
    result, _ = check_warm(tmp_path, SCRIPTS / "clip_order.py", report=tmp_path / "out")
    assert isinstance(result, ScriptResult)
    assert (result.exit_code, result.verdict, result.findings) == (0, "passed", ())
    (gap,) = result.not_judged
    assert gap.endswith("that is not recorded or declared")
    assert "What halfcheck saw" in result.text
    assert result.text.endswith(f"report: {tmp_path / 'out' / 'report.html'}")
    result.assert_ok()
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.exit_code = 1


def test_a_wrong_script_fails_with_its_findings(tmp_path):
    result, _ = check_warm(tmp_path, SCRIPTS / "clip_order.py", "wrong", world_size=2)
    assert (result.exit_code, result.verdict) == (1, "failed")
    first = result.findings[0]
    assert (first.signature, first.step, first.known_issues) == (("clipped_while_scaled",), 1, ())
    assert first.text.startswith(f"{first.check}: ")
    assert "while it is still scaled" in first.text
    with pytest.raises(AssertionError) as raised:
        result.assert_ok()
    assert str(raised.value) == result.text


def test_no_verdict_is_no_pass():
    result = check_script(["-m", "this"])
    assert (result.exit_code, result.verdict, result.findings) == (5, "no verdict", ())
    with pytest.raises(AssertionError, match="took no optimizer step"):
        result.assert_ok()


def test_not_judged_holds_all_that_is_printed_under_that_heading(tmp_path):
    before = """
    model = torch.compile(torch.nn.Sequential(*model[:4], torch.nn.Linear(33, 5), torch.nn.BatchNorm1d(5)))
    """
    result, _ = check_warm(tmp_path, write(tmp_path, before), eager=True)
    printed = result.text.partition("Not judged:")[2].partition("\n\n")[0]
    assert tuple(" ".join(entry.split()) for entry in printed.split("\n- ")[1:]) == result.not_judged
    assert any("torch.compile" in entry for entry in result.not_judged)
    assert any("4.bias" in entry for entry in result.not_judged)  # the batch norm takes its gradient away


def test_known_issues_accept_the_findings_that_they_explain_and_no_others(tmp_path):
    command = [SCRIPTS / "clip_order.py", "wrong"]
    other = known_issue_file(tmp_path, "other", "gradient:growth")
    result, _ = check_warm(tmp_path, *command, known_issues=other)
    assert result.verdict == "failed"
    ours = known_issue_file(tmp_path, "ours", f"{result.findings[0].check}:clipped_while_scaled")
    result, _ = check_warm(tmp_path, *command, known_issues=[other, ours])
    assert (result.exit_code, result.verdict) == (0, "affected")
    assert {finding.known_issues for finding in result.findings} == {("ours",)}
    assert "Passed" not in result.text
    result.assert_ok()


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("train.py --fast", {}, 'give a list, such as ["train.py"'),
        (SCRIPTS / "clip_order.py", {}, "give a list"),
        ([], {}, "needs a script"),
        (["-m"], {}, "needs a script"),
        (["missing.py"], {}, "there is no file missing.py; check the path"),
        (["torchrun", "train.py"], {}, "give only the script"),
        ([sys.executable, "train.py"], {}, "give only the script"),
        (["train.py", "--epochs", 3], {}, "the command holds 3; give a string or a path"),
        (["train.py"], {"steps": 0}, "steps is 0; give a whole number above 0"),
        (["train.py"], {"steps": 1.5}, "steps is 1.5"),
        (["train.py"], {"world_size": "2"}, "world_size is '2'"),
        (["train.py"], {"timeout": float("nan")}, "timeout is nan"),
        (["train.py"], {"timeout": None}, "timeout is None"),
        (["train.py"], {"cwd": "nowhere"}, "there is no folder"),
        (["train.py"], {"provoke": "no"}, "provoke is 'no'; give True or False"),
        (["train.py"], {"env": ["SEED"]}, "env is ['SEED']; give a dict"),
        (["train.py"], {"env": {"SEED": 1}}, "env holds 'SEED': 1"),
        (["train.py"], {"known_issues": "missing.toml"}, "the known issues in missing.toml"),
        (["train.py"], {"known_issues": ["train.py"]}, "train.py is not valid TOML"),
        (["train.py"], {"report": "train.py"}, "give a folder that you can write to"),
    ],
)
def test_bad_input_is_named_before_the_script_starts(tmp_path, monkeypatch, command, options, message):
    monkeypatch.chdir(tmp_path)
    script_in(tmp_path, "open('started', 'w')")
    with pytest.raises(BadInput, match=re.escape(message)):
        check_script(command, **options)
    assert not (tmp_path / "started").exists()


def test_a_module_gets_its_arguments_folder_and_variables(tmp_path, capfd):
    script_in(tmp_path, "print(sys.argv[1:], os.getcwd(), os.environ['OWN'])")
    check_script(["-m", "train", tmp_path / "data", "a b"], cwd=tmp_path, env={"OWN": "yes"})
    assert f"{[str(tmp_path / 'data'), 'a b']} {tmp_path} yes" in capfd.readouterr().out


def test_a_caller_that_is_a_launchers_rank_passes_none_of_that_on(tmp_path, monkeypatch, capfd):
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "MASTER_PORT": "29500"}.items():
        monkeypatch.setenv(name, value)
    script = script_in(tmp_path, "print('rank', os.getenv('RANK'), 'of', os.getenv('WORLD_SIZE'))")
    assert "ran to its own end" in check_script([script], timeout=30).text
    assert "rank None of None" in capfd.readouterr().out
    check_script([script], world_size=1, timeout=30)
    assert "rank 0 of 1" in capfd.readouterr().out


def test_the_ranks_port_is_kept_for_them(tmp_path, capfd):
    text = """
import socket
try:
    socket.socket().bind((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
except OSError:
    print("reserved")
"""
    check_script([script_in(tmp_path, text)], world_size=1)
    assert "reserved" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("ending", "words"),
    [("sys.exit(7)", "exited with code 7"), ("os.kill(os.getpid(), signal.SIGKILL)", "killed by SIGKILL")],
)
def test_one_failing_rank_is_named_and_the_others_get_no_chance_to_save(tmp_path, ending, words):
    text = f"""
signal.signal(signal.SIGTERM, lambda *_: open("saved", "w"))
if os.environ["RANK"] == "1":
    {ending}
time.sleep(600)
"""
    result = check_script([script_in(tmp_path, text)], world_size=2, cwd=tmp_path)
    assert words in " ".join(result.text.split())
    assert (left_behind(tmp_path), (tmp_path / "saved").exists()) == ([], False)


def test_orphans_of_the_script_end_and_the_callers_own_children_live(tmp_path):
    own = subprocess.Popen(["sleep", "600"])
    try:
        check_script([script_in(tmp_path, DETACHED_CHILD)], cwd=tmp_path)
        assert left_behind(tmp_path) == []
        assert psutil.Process(own.pid).status() == psutil.STATUS_SLEEPING
    finally:
        own.kill()
        own.wait()


def test_an_interrupt_ends_the_script_and_reaches_the_caller(tmp_path):
    script = script_in(tmp_path, f"{DETACHED_CHILD}\nos.kill({os.getpid()}, signal.SIGUSR1)\ntime.sleep(600)")
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            check_script([script], cwd=tmp_path)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert left_behind(tmp_path) == []


def test_a_reaper_that_is_terminated_takes_the_script_along(tmp_path):
    script = script_in(tmp_path, f"{DETACHED_CHILD}\nopen('waiting', 'w')\ntime.sleep(600)")
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(check_script, [script], cwd=tmp_path, timeout=60)
        launch.wait_until((tmp_path / "waiting").exists)
        (process,) = (child for child in psutil.Process().children() if reaper.__file__ in child.cmdline())
        process.terminate()
    assert (future.result().verdict, left_behind(tmp_path)) == ("no verdict", [])
    assert "ended from outside" in " ".join(future.result().text.split())


def test_the_caller_is_left_as_it_was_twice_in_a_row(tmp_path):
    check_warm(tmp_path, "-m", "this")  # which starts the template, a child that stays
    gc.collect()
    before = interpreter_state()
    first = check_script([SCRIPTS / "clip_order.py"], cwd=tmp_path, world_size=1, env={"OWN": "yes"})
    assert interpreter_state() == before
    second, _ = check_warm(tmp_path, SCRIPTS / "clip_order.py", world_size=1)
    assert interpreter_state() == before
    assert (first.verdict, second.verdict) == ("passed", "passed")


def test_the_callers_defaults_change_no_verdict(tmp_path):
    usual, _ = check_warm(tmp_path, SCRIPTS / "clip_order.py")
    torch.set_default_dtype(torch.float64)
    socket.setdefaulttimeout(5)  # which makes new sockets non-blocking
    try:
        with torch.no_grad():
            result, _ = check_warm(tmp_path, SCRIPTS / "clip_order.py")
    finally:
        torch.set_default_dtype(torch.float32)
        socket.setdefaulttimeout(None)
    assert result == usual


def test_two_threads_judge_two_scripts_at_once(tmp_path):
    # Each script waits for the other to start, so the runs overlap, and the first to end must spare the other.
    before = f"""
    open("../" + os.path.basename(os.getcwd()) + ".started", "w")
    while not all(os.path.exists(f"../{{name}}.started") for name in ("right", "wrong")):
        time.sleep(0.01)
    {DETACHED_CHILD}
    """
    futures = {}
    with ThreadPoolExecutor(2) as threads:
        for name, inside in {"right": "pass", "wrong": "optimizer.zero_grad = lambda: None"}.items():
            (tmp_path / name).mkdir()
            script = write(tmp_path / name, before, inside=inside)
            options = {"cwd": tmp_path / name, "env": {"PYTHONPATH": str(SCRIPTS)}, "timeout": 120}
            futures[name] = threads.submit(check_script, [script], **options)
    assert {name: future.result().verdict for name, future in futures.items()} == {"right": "passed", "wrong": "failed"}
    assert left_behind(tmp_path / "right") + left_behind(tmp_path / "wrong") == []


@pytest.mark.slow
def test_a_users_tests_under_xdist(tmp_path):
    (tmp_path / "test_training.py").write_text(f"""
import halfcheck, pytest

@pytest.mark.parametrize("word", ["right", "wrong"])
def test_training(word):
    halfcheck.check_script([{str(SCRIPTS / "drifting_ranks.py")!r}, word], world_size=2).assert_ok()
""")
    command = [sys.executable, "-m", "pytest", "-n", "2"]
    done = subprocess.run(command, cwd=tmp_path, env=launch.users_environment(), capture_output=True, text=True)
    assert "1 failed, 1 passed" in done.stdout
    assert "test_training[wrong]" in done.stdout
    assert "masters_differ" in done.stdout


def test_importing_halfcheck_loads_no_supervisor_and_check_script_no_pytest():
    code = """
import sys, halfcheck
assert "halfcheck.script.supervisor" not in sys.modules
halfcheck.check_script(["-m", "this"])
assert "pytest" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

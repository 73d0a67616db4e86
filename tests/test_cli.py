"""The installed command, its errors, and adapters from elsewhere."""

import importlib.util
import re
import signal
import subprocess
import sys

import pytest

from halfcheck import cli
from halfcheck.errors import BadInput
from halfcheck.processes.launcher import InProcess
from halfcheck.suite.adapter import registry
from halfcheck.suite.declaration import Request, declare
from tests.support import launch
from tests.support.paths import ROOT
from tests.support.rig import BY_NAME

ADAPTER = "from halfcheck import *\nfrom halfcheck_strategies.apex import O2\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--strategy=deepspeed_zer2"], "did you mean deepspeed_zero2?"),
        (["--strategy=fp32", "--device=cuda"], "finds no GPU"),
        (["--strategy=fp32", "--isolation=none", "--world-size=2"], "runs one rank in this process"),
        (["--strategy=fp32", "--workload=nowhere.py:make"], "there is no file nowhere.py"),
        (["--world-size=0"], "expected a whole number from 1"),
    ],
)
def test_usage_errors_are_one_sentence(tmp_path, arguments, message):
    result = launch.run(tmp_path, *arguments, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.code, message in result.output, "Traceback" in result.output) == (4, True, False), result.output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("class Mine: pass", "is not a strategy"),
        ("class Mine(StepStrategy): pass", "must define policy, setup, state, step"),
        ("class Mine(O2): precisions = 'fp16'", "give a tuple of fp16, bf16"),
        ("class Mine(O2):\n def policy(self, precision): pass", "not a halfcheck.Policy"),
        (
            "class Mine(O2):\n def policy(self, precision): return Policy(features={'clip'})",
            "unknown features ['clip']",
        ),
        ("import no_such_framework", "No module named 'no_such_framework'"),
        ("class Mine(", "SyntaxError"),
    ],
)
def test_a_bad_adapter_is_rejected_before_any_case(tmp_path, text, message):
    (file := tmp_path / "mine.py").write_text(ADAPTER + text)
    with pytest.raises(BadInput, match=re.escape(message)):
        declare(
            InProcess("cpu"),
            registry.select([f"{file}:Mine"])[0],
            Request((BY_NAME["sgd"],), (), "cpu", 1, 0),
        )


@pytest.fixture
def only_torch(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)


def test_missing_frameworks_are_listed_and_left_out(only_torch):
    chosen, left = registry.select(["all"])
    assert [each.name for each in chosen] == [
        *("apex_o1", "apex_o2", "fp32", "fsdp1", "fsdp2", "fsdp2_hybrid", "fsdp2_tensor_parallel", "native_amp"),
        *("pipelining", "pure_bf16", "tensor_parallel"),
    ]
    assert len(left) == len(registry.registered()) - len(chosen)
    assert re.search(r"deepspeed_zero2\* +not installed: pip install deepspeed", cli.listing())


def test_naming_a_missing_framework_is_an_error(only_torch):
    with pytest.raises(BadInput, match="pip install lightning deepspeed"):
        registry.select(["lightning_deepspeed_zero2"])


@pytest.mark.parametrize(("flags", "code", "status"), [([], 5, "skipped"), (["--forbid-skips"], 1, "failed")])
def test_what_cannot_run_here_skips_with_the_reason(tmp_path, flags, code, status):
    cases = ["--strategy=deepspeed_zero0", "--precision=bf16", *launch.only("own_adam"), *flags]
    result = launch.run(tmp_path, *cases, env={"CXX": "no-such-compiler"})
    (case,) = result.cases.values()
    assert (result.code, case["status"]) == (code, status)
    assert "no-such-compiler is not installed" in case["reason"]


def test_known_issues_of_the_adopter_and_runxfail(tmp_path):
    entry = '[[issue]]\nid = "{0}"\ndescription = "Ours."\npackage = "torch"\nsignatures = "skip:{0}"\n'
    (tmp_path / "issues.toml").write_text(entry.format("unreported") + entry.format("state_moved"))
    arguments = [
        *launch.strategies("broken.py", "HidesItsSkips"),
        *launch.only("inf"),
        "--known-issues=issues.toml",
    ]
    result = launch.run(tmp_path, *arguments)
    assert (result.code, "2 xfailed" in result.output) == (0, True), result.output
    assert result.output.endswith("Affected: 2 with known issues\n")
    assert "warning: your known issue state_moved matched nothing" in result.output
    result = launch.run(tmp_path, *arguments, "--runxfail")
    assert (result.code, "2 failed" in result.output) == (1, True), result.output


def test_a_package_of_its_own_in_a_folder_with_its_own_pytest_setup(tmp_path):
    site = tmp_path / "site"
    example = ROOT / "examples" / "bf16_stack"
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site,
        example,
    ]
    subprocess.run(pip, check=True, capture_output=True)
    (tmp_path / "conftest.py").write_text("raise SystemExit('the conftest was read')")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    env = {"PYTHONPATH": str(site), "PYTEST_ADDOPTS": "--no-such-option"}
    result = launch.run(tmp_path, "--strategy=bf16_stack", *launch.only("adam", "clip_active", "inf"), env=env)
    assert (result.code, list(result.cases)) == (
        0,
        ["adam-bf16_stack-bf16", "clip_active-bf16_stack-bf16"],
    ), result.output


def test_other_pytest_runs_keep_their_own_options(tmp_path):
    (tmp_path / "conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--device')")
    (tmp_path / "test_own.py").write_text("import sys\ndef test(): assert 'halfcheck' not in sys.modules")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--device=tpu"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("argument", ["list", "--help"])
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_leaves_early_gets_no_traceback(monkeypatch, argument, unbuffered):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    command = [sys.executable, "-m", "halfcheck", argument]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 128 + signal.SIGPIPE)


def test_the_version_is_that_of_halfcheck(capsys):
    assert cli.main(["--version"]) == 0
    assert re.fullmatch(r"halfcheck \d\S*\n", capsys.readouterr().out)

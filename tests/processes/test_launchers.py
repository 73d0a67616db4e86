"""torchrun and xdist give the verdicts of a plain run."""

import json
import re
import socket
import subprocess
import time
from xml.etree import ElementTree

import pytest

from tests.support import launch
from tests.support.paths import ROOT

CASES = ["--strategy", "apex_o2", *launch.only("sgd", "one_element", "resume_adam")]
SHARDED = ["--strategy", "deepspeed_zero2", "--precision", "fp16", *launch.only("floor", "growth", "resume_adam")]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """From two runs at once, which must not get in each other's way."""
    folders = [tmp_path_factory.mktemp("plain") for _ in range(2)]
    processes = [launch.start(folder, *CASES) for folder in folders]
    first, second = map(launch.finish, processes, folders)
    assert (first.code, len(first.cases)) == (0, 6), first.output
    assert second.cases == first.cases
    return first


def nodes(tmp_path, *arguments, envs=({}, {})):
    """Two agents on loopback with a static rendezvous, each with its own folders."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    started = []
    for node in (0, 1):
        (temporary := tmp_path / f"tmp{node}").mkdir()
        agent = f"--nnodes 2 --node-rank {node} --master-addr 127.0.0.1 --master-port {port} -m halfcheck".split()
        env = {"TMPDIR": str(temporary), **envs[node]}
        started.append(launch.start(tmp_path / str(node), *arguments[node], command=launch.TORCHRUN + agent, env=env))
    return [launch.finish(process, tmp_path / str(node)) for node, process in enumerate(started)]


def exit_codes(output):
    return re.findall(r"^  exitcode +: (-?\d+)", output, re.MULTILINE)


@pytest.mark.slow
def test_xdist(plain, tmp_path):
    result = launch.run(tmp_path, *CASES, "-n", "2")
    assert (result.code, result.cases) == (0, plain.cases), result.output


@pytest.mark.slow
def test_torchrun_has_one_report_and_one_junit_file(plain, tmp_path):
    result = launch.run(tmp_path, *CASES, "--junitxml=junit.xml", command=launch.TWO_RANKS)
    assert (result.code, result.cases) == (0, plain.cases), result.output
    assert result.output.count("test session starts") == result.output.count("Passed: 6 passed") == 1
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall(".//testcase")) == 6


@pytest.mark.slow
def test_on_one_node_the_link_and_the_stores_listen_on_loopback_alone(tmp_path):
    (tmp_path / "spy.py").write_text(
        "import sys\n"
        "def note(event, args):\n"
        "    if event == 'socket.bind' and isinstance(args[1], tuple):\n"
        "        print(repr(args[1][0]), file=open('bound', 'a'))\n"
        "sys.addaudithook(note)\n"
    )
    arguments = ["--strategy=fp32", *launch.only("sgd"), "-p", "spy"]
    result = launch.run(tmp_path, *arguments, command=launch.TWO_RANKS, env={"PYTHONPATH": str(tmp_path)})
    assert result.code == 0, result.output
    assert (tmp_path / "bound").read_text().split() == ["'127.0.0.1'"] * 2


@pytest.mark.slow
def test_x_stops_all_ranks_with_one_exit_code(tmp_path):
    arguments = [*launch.strategies("faulty.py", "FailsOnce"), "-x"]
    result = launch.run(tmp_path, *arguments, command=launch.TWO_RANKS)
    assert {name: case["status"] for name, case in result.cases.items()} == {
        "sgd-FailsOnce-fp16": "passed",
        "adam-FailsOnce-fp16": "failed",
    }
    assert exit_codes(result.output) == ["1", "1"], result.output


@pytest.mark.slow
def test_nodes_that_share_no_disk(tmp_path):
    leader, follower = nodes(tmp_path, SHARDED, SHARDED)
    assert (leader.code, follower.code) == (0, 0), leader.output + follower.output
    assert [case["status"] for case in leader.cases.values()] == ["passed", "known", "passed"]
    stopped = leader.cases["floor-deepspeed_zero2-fp16"]["notes"][-1]
    assert stopped == "the framework stopped at the floor with 'already at minimum', as declared"
    assert (follower.cases, "passed" in follower.output) == ({}, False)


@pytest.mark.slow
def test_nodes_that_collected_different_tests_stop(tmp_path):
    for result in nodes(tmp_path, CASES, [*CASES, "--precision", "bf16"]):
        assert "the ranks collected different tests: 6 on rank 0, 3 on rank 1" in result.output
        assert (exit_codes(result.output), result.cases) == (["4"], {})


@pytest.mark.slow
def test_nodes_with_different_versions_stop(tmp_path):
    (other := tmp_path / "site" / "torch-2.0.0.dist-info").mkdir(parents=True)
    (other / "METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 2.0.0\n")
    for result in nodes(tmp_path, CASES, CASES, envs=({}, {"PYTHONPATH": str(other.parent)})):
        assert re.search("the ranks differ in torch: rank 0 has .*, rank 1 has 2.0.0", result.output), result.output
        assert result.code != 0


def nightly(tmp_path, *arguments):
    command = [ROOT / "ci" / "nightly", "--output", tmp_path, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
def test_nightly_fails_when_one_rank_of_one_case_does(tmp_path):
    suite = [*launch.strategies("faulty.py", "FailsOnce"), *launch.only("sgd", "adam")]
    done = nightly(tmp_path, "--device=cpu", "--world-sizes=2", "--only=suite", "--", *suite)
    assert done.returncode == 1
    for launcher in ("own", "torchrun"):
        totals = ElementTree.parse(tmp_path / "junit" / f"{launcher}-2.xml").find("testsuite")
        assert (totals.get("tests"), totals.get("failures")) == ("2", "1")
    assert "FailsOnce" in (tmp_path / "summary.md").read_text()


def test_nightly_fails_without_its_gpus(tmp_path):
    done = nightly(tmp_path, "--device=cuda", "--gpus=1000")
    assert (done.returncode, "needs 1000 GPUs" in done.stderr) == (1, True)


@pytest.mark.slow
def test_nightly_fails_when_no_test_ran(tmp_path):
    arguments = ["--device=cpu", "--world-sizes=1", "--launchers=own", "--only=suite"]
    done = nightly(tmp_path, *arguments, "--", "--strategy=fp32", "--collect-only")
    assert (done.returncode, "no test ran" in done.stdout) == (1, True)


def test_nightly_leaves_a_folder_alone_that_is_not_its_own(tmp_path):
    (mine := tmp_path / "logs" / "mine.txt").parent.mkdir()
    mine.write_text("kept")
    done = nightly(tmp_path, "--device=cpu")
    assert (done.returncode, "give a new folder" in done.stderr, mine.read_text()) == (1, True, "kept")


@pytest.mark.slow
def test_a_nightly_run_that_is_cut_off_still_reports(tmp_path):
    arguments = ["--device=cpu", "--world-sizes=2", "--only=suite", "--workers=1", "--output", tmp_path]
    night = subprocess.Popen([ROOT / "ci" / "nightly", *arguments, "--", "--strategy=native_amp", "--wide"])
    log = tmp_path / "logs" / "own-2.log"
    while night.poll() is None and not (log.exists() and ".." in log.read_text()):
        time.sleep(0.2)
    night.terminate()
    assert night.wait(60) == 1
    assert "Incomplete: of 2 tasks, 1 cut off, 1 not run" in (tmp_path / "summary.md").read_text()
    assert json.loads((tmp_path / "reports" / "own-2" / "report.json").read_text())["cases"]

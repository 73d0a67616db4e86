"""On several machines, `halfcheck run` gives one verdict, or none if a rank is lost, and leaves nothing behind."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from multiprocessing.connection import Pipe

import psutil
import pytest
import torch.distributed as dist

from halfcheck import cli
from halfcheck.errors import BadInput, NoReference
from halfcheck.processes import torchrun
from halfcheck.script import supervisor
from halfcheck.script.launchers import LauncherRank
from halfcheck.script.nodes import joining, relay
from halfcheck.script.nodes.followers import Followers
from halfcheck.script.options import ScriptOptions
from tests.support.launch import signatures, wait_until
from tests.support.loops import left_behind, script_in
from tests.support.nodes import TwoNodes
from tests.support.paths import SCRIPTS

WAITS = "pathlib.Path('waiting').touch(); time.sleep(600)"


@pytest.fixture
def nodes(tmp_path):
    with closing(TwoNodes(tmp_path)) as both:
        yield both


@pytest.mark.slow
def test_nodes_that_share_no_folder_give_one_verdict(nodes):
    for folder in nodes.folders:
        shutil.copy(SCRIPTS / "large_layers.py", folder / "train.py")
    nodes.start(["--steps", "2", "train.py", "fsdp"])
    first, second = nodes.finish()
    assert (first.code, second.code, signatures(first)) == (0, 0, set()), first.output + second.output
    assert (first.output.count("Passed: 2 steps"), "ranks 2 on cpu" in first.output) == (1, True)
    assert ("Passed" in second.output, second.cases) == (False, {})


@pytest.mark.slow
def test_a_rank_that_is_killed_during_a_replay_is_named(nodes):
    script = SCRIPTS / "pausing_rank.py"
    nodes.start([script], [script, "replay"], rendezvous="c10d")
    paused = nodes.folders[1] / "paused"
    wait_until(paused.exists)
    (follower,) = psutil.Process(nodes.launchers[1].pid).children()
    follower.kill()
    start = time.monotonic()
    results = nodes.finish()
    assert time.monotonic() - start < 30
    # Under c10d, either launcher may get rank 0. Its death is then reported by rank 1.
    assert "No verdict: rank 1 was lost" in results[0].output or "No verdict: rank 0 was lost" in results[0].output
    assert "exitcode : 5" in results[0].output


# The tests below run both ranks' halfcheck in threads, with scripts that start at once.


def rank(number):
    return LauncherRank(number, 2, "0", spans_nodes=True, is_first_on_node=True, parent=os.getppid())


def options_for(folder, text=WAITS):
    return ScriptOptions(
        command=[str(script_in(folder, text))],
        world_size=None,
        steps=4,
        skip=0,
        strict=False,
        eager=False,
        provoke=True,
        seed=None,
        dropout=True,
        timeout=30,
        known_issues=[],
        report=None,
        cwd=folder,
        environment=os.environ,
    )


def judge_both(tmp_path, text, launchers=None):
    """Return the text of rank 0, whose script waits while rank 1 runs this one."""
    leader, follower = launchers or (rank(0), rank(1))
    ours, theirs = Pipe()
    with ThreadPoolExecutor(1) as thread, ours:
        following = thread.submit(relay.follow, options_for(tmp_path / "1", text), follower, theirs)
        result = supervisor.supervise(options_for(tmp_path / "0"), leader, Followers(leader, {1: ours}))
        torchrun.dismiss({1: ours}, result.exit_code)
        assert (result.exit_code, following.result(30)) == (5, 5)
    assert left_behind(tmp_path / "0") + left_behind(tmp_path / "1") == []
    return " ".join(result.text.split())


def test_a_script_that_crashes_on_the_other_node_is_named(tmp_path):
    assert "the script of rank 1 exited with code 3" in judge_both(tmp_path, "sys.exit(3)")


def test_the_guard_of_the_other_node_is_heard(tmp_path):
    weights = tmp_path / "1" / "old.pt"
    weights.parent.mkdir()
    weights.write_text("old")
    text = judge_both(tmp_path, "open('old.pt', 'w').write('new'); os.rename('old.pt', 'moved.pt')")
    assert f"it was about to move {weights}" in text
    assert f"{weights} on rank 1 were held back" in text
    assert weights.read_text() == "old"


@pytest.mark.parametrize("orphan", [0, 1])
def test_a_rank_whose_launcher_is_gone_is_named(tmp_path, orphan):
    launchers = [rank(0), rank(1)]
    launchers[orphan] = replace(launchers[orphan], parent=-1)
    assert f"rank {orphan} was lost: the launcher on its node" in judge_both(tmp_path, WAITS, launchers)


def test_a_rank_that_loses_rank_0_ends_its_script(tmp_path):
    text = "print(*(os.environ[f'HALFCHECK_RUN_{x}'] for x in ('SOCKET', 'SCRATCH')), file=open('paths', 'w'))"
    ours, theirs = Pipe()
    with ThreadPoolExecutor(1) as thread:
        with ours:
            following = thread.submit(relay.follow, options_for(tmp_path, f"{text}\n{WAITS}"), rank(1), theirs)
            wait_until((tmp_path / "waiting").exists)
            paths = (tmp_path / "paths").read_text().split()
            assert [os.path.exists(path) for path in paths] == [True, True]
        with pytest.raises(NoReference, match="rank 0 was lost"):
            following.result(30)
    assert ([os.path.exists(path) for path in paths], left_behind(tmp_path)) == ([False, False], [])


@pytest.fixture
def agent_store(monkeypatch):
    """A store as torchrun's, with the variables that lead to it."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables = {"RANK": "1", "WORLD_SIZE": "2", "GROUP_RANK": "1", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    for name, value in (variables | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}).items():
        monkeypatch.setenv(name, value)
    return store


def test_ranks_with_different_options_stop(agent_store, tmp_path):
    options = options_for(tmp_path)
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(joining.join, rank(0), options)
        second = threads.submit(joining.join, rank(1), replace(options, skip=2))
    for each in (first, second):
        with pytest.raises(BadInput, match="the ranks differ in --skip: rank 0 has 0, rank 1 has 2"):
            each.result()


def test_a_rank_that_cannot_start_tells_the_others(agent_store, tmp_path):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(joining.refuse, rank(1), "there is no file train.py")
        with pytest.raises(BadInput, match="rank 1 cannot start: there is no file train"):
            joining.join(rank(0), options_for(tmp_path))


def test_a_rank_that_never_comes_is_named(agent_store, tmp_path):
    with pytest.raises(BadInput, match="rank 0 could not reach rank 1 within"):
        joining.join(rank(0), replace(options_for(tmp_path), timeout=0.2))


TORCHRUN_VARIABLES = {"LOCAL_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "1", "GROUP_RANK": "0"}


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"LOCAL_SIZE": "1"}, "needs torchrun"),
        ({"SLURM_STEP_NUM_NODES": "2"}, "needs torchrun"),
        (TORCHRUN_VARIABLES | {"TORCHELASTIC_USE_AGENT_STORE": "False"}, "unset TORCH_DISABLE_SHARE_RDZV_TCP_STORE"),
    ],
)
def test_a_launcher_without_a_shared_store_is_refused(monkeypatch, capsys, variables, words):
    common = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (common | variables).items():
        monkeypatch.setenv(name, value)
    assert cli.main(["run", "-m", "this"]) == 4
    assert words in capsys.readouterr().err

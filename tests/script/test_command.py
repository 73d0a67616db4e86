"""`halfcheck run` runs a script as Python would, stops it, and gives no verdict on what it did not see."""

import os
import re
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from halfcheck import cli
from halfcheck.report import markdown
from tests.support.launch import HALFCHECK, TORCHRUN, run_script, signatures
from tests.support.loops import DETACHED_CHILD, ENV, known_issue_file, left_behind, script_in, write
from tests.support.paths import ROOT, SCRIPTS
from tests.support.scripts import judge_script


@pytest.fixture
def main(tmp_path, monkeypatch):
    """The command's entry point, to be called in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # its handlers would outlast the test
    return cli.main


def test_the_script_runs_as_under_python_and_is_stopped_for_good(tmp_path):
    before = """
    print("started", __name__, sys.argv[1:], os.path.basename(sys.path[0]), "RANK" in os.environ, "own" in sys.modules)
    atexit.register(lambda: open("saved", "w"))
    signal.signal(signal.SIGTERM, lambda *_: open("saved", "w"))
    os.system("setsid sleep 600 >/dev/null 2>&1 &")
    """
    script = write(tmp_path, before, inside='print(f"<{loss.item()!r} {torch.rand(1).item()!r}>")')
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.modules['own'] = sys")
    env = {"PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{ENV['PYTHONPATH']}"}
    result = run_script(tmp_path, "--steps", "3", "train.py", "--steps", "a b", "-h", env=env)
    assert result.code == 0, result.output
    assert f"started __main__ ['--steps', 'a b', '-h'] {tmp_path.name} False True" in result.output
    assert not (tmp_path / "saved").exists()
    assert not left_behind(tmp_path)
    script.write_text(script.read_text().replace("os.system", "str"))
    plain = subprocess.run([sys.executable, script], cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
    assert re.findall("<.*?>", result.output) == re.findall("<.*?>", plain.stdout)[:3]


def test_the_readme_example_and_its_reports(tmp_path, capsys):
    results = {}
    for name, words in {"old": [], "new": ["--clip-first"]}.items():
        (tmp_path / name).mkdir()
        results[name] = run_script(tmp_path / name, ROOT / "examples" / "train.py", *words)
    assert (results["old"].code, results["new"].code) == (0, 1), results
    assert markdown.main([str(tmp_path / "new" / "report")]) == 0
    assert "while it is still scaled" in capsys.readouterr().out
    assert cli.main(["compare", str(tmp_path / "old" / "report"), str(tmp_path / "new" / "report")]) == 1
    assert "clipped_while_scaled" in capsys.readouterr().out


def test_a_script_that_raises_shows_its_own_traceback(tmp_path):
    result = run_script(tmp_path, write(tmp_path, inside="step == 2 and model(torch.ones(3))"), env=ENV)
    assert (result.code, result.cases["script"]["status"]) == (5, "skipped")
    assert 'train.py", line 9, in <module>' in result.output
    assert "shapes cannot be multiplied" in result.output
    assert "halfcheck/script" not in result.output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "there is no file missing.py"),
        ([], "needs a script"),
        (["-m"], "needs a script"),
        (["python", "train.py"], "give only the script"),
        (["--steps", "0", "-m", "this"], "steps is 0"),
        (["--known-issues", "missing.toml", "-m", "this"], "the known issues in missing.toml"),
    ],
)
def test_bad_input_is_named(main, capsys, arguments, words):
    assert main(["run", *arguments]) == 4
    assert words in capsys.readouterr().err


def test_known_issues_may_be_given_several_times(main, tmp_path, capsys):
    growth = known_issue_file(tmp_path, "our-growth", "gradient:growth")
    backoff = known_issue_file(tmp_path, "our-backoff", "gradient:backoff")
    options = [f"--known-issues={growth}", f"--known-issues={backoff}"]
    assert main(["run", *options, str(SCRIPTS / "shared_scaler.py"), "wrong"]) == 0
    printed = capsys.readouterr().out
    assert "our-growth" in printed
    assert "our-backoff" in printed


def test_a_launcher_with_one_rank_reaches_the_script(main, tmp_path, monkeypatch, capfd):
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": "29500"}.items():
        monkeypatch.setenv(name, value)
    script_in(tmp_path, "print(sys.argv[1:], 'of', os.environ['WORLD_SIZE'])")
    assert main(["--local_rank=0", "run", "train.py", "own"]) == 5
    assert "['--local_rank=0', 'own'] of 1" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-m", "this"], "took no optimizer step"),
        (["--timeout", "1", "-m", "timeit", "import time; time.sleep(600)"], "time limit of 1 s"),
    ],
)
def test_a_script_that_does_not_train_is_no_pass(main, tmp_path, capsys, arguments, words):
    assert main(["run", *arguments]) == 5
    assert words in " ".join(capsys.readouterr().out.split())
    assert left_behind(tmp_path) == []


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"loss": "loss_of(model, batch) * float('nan')"}, "not finite in fp32 either"),
        ({"inside": "optimizer.param_groups[0]['lr'] = 0"}, "no step changed a weight"),
        ({"inside": "step == 2 and os.abort()"}, "killed by SIGABRT"),
        (
            {"before": "model[0].register_forward_hook(lambda m, x, y: setattr(y, 'data', y.data.sign()))"},
            "another loss than the script had",
        ),
        (
            {"before": "model.register_full_backward_pre_hook(lambda m, given: (given[0] / 3,))"},
            "register_full_backward_pre_hook",
        ),
        (
            {
                "before": "from concurrent.futures import ThreadPoolExecutor",
                "loss": "ThreadPoolExecutor().submit(loss_of, model, batch).result()",
            },
            "could not be taped",
        ),
    ],
)
def test_what_cannot_be_judged_gives_no_verdict(tmp_path, parts, words):
    result = judge_script(tmp_path, write(tmp_path, **parts))
    assert (result.code, words in result.output) == (5, True), result.output


GRADIENT_PENALTY = (
    "sum(x.square().sum() for x in torch.autograd.grad(loss_of(model, batch), model.parameters(), create_graph=True))"
)


@pytest.mark.parametrize(
    ("parts", "not_judged"),
    [
        ({"before": "model = torch.jit.script(model)"}, []),
        ({"before": "model[0].weight.register_hook(lambda gradient: gradient / 10)"}, []),
        ({"inside": "model[0].weight.grad.add_(torch.randn(33, 9))"}, ["the script's own changes to the gradients"]),
        ({"loss": GRADIENT_PENALTY}, []),
    ],
)
def test_a_script_may_shape_its_own_gradient(tmp_path, parts, not_judged):
    result = judge_script(tmp_path, write(tmp_path, **parts))
    case = result.cases["script"]
    assert (result.code, case["findings"]) == (0, []), result.output
    assert (case["checks"]["gradient"], case["checks"]["update"]) == ("passed", "passed")
    assert case["sensitivity"] < 0.05
    assert case["not_judged"] == []
    of_every_script, *own_gaps = case["not_tested"]
    assert [entry.partition(",")[0] for entry in own_gaps] == not_judged
    assert of_every_script.endswith("that is not recorded or declared")


def test_provoking_can_be_turned_off(tmp_path):
    result = judge_script(tmp_path, SCRIPTS / "unguarded_step.py", "wrong", provoke=False)
    assert (result.code, "provoked" in result.output) == (0, False)
    assert "a step that overflows, since --no-provoke was given" in result.output


@pytest.mark.parametrize(
    ("launcher", "words"),
    [
        ([*TORCHRUN, "--standalone", "--nproc-per-node", "2", "-m"], ["wrong"]),
        pytest.param([*TORCHRUN, "--standalone", "--nproc-per-node", "2", "-m"], [], marks=pytest.mark.slow),
    ],
)
def test_under_torchrun_there_is_one_verdict(tmp_path, launcher, words):
    result = run_script(tmp_path, SCRIPTS / "drifting_ranks.py", *words, command=[*launcher, "halfcheck"])
    assert (result.code, signatures(result)) == ((1, {"masters_differ"}) if words else (0, set())), result.output
    assert (result.output.count("What halfcheck saw"), left_behind(tmp_path)) == (1, [])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_ending_halfcheck_ends_the_script(tmp_path, number):
    script = write(tmp_path, DETACHED_CHILD, inside="open('waiting', 'w'), time.sleep(600)")
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    process = subprocess.Popen([*HALFCHECK, "run", script], cwd=tmp_path, env=os.environ | ENV, preexec_fn=heed)
    while not (tmp_path / "waiting").exists() and process.poll() is None:
        time.sleep(0.1)
    started = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    assert process.wait(60) in (2, -signal.SIGKILL)
    psutil.wait_procs(started, timeout=5)
    assert started and not left_behind(tmp_path)


@pytest.mark.slow
def test_another_framework_is_added_through_an_entry_point(tmp_path):
    example = ROOT / "examples" / "own_framework"
    folder = tmp_path / "site" / "own-1.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text("Name: own\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("[halfcheck.frameworks]\nlooper = looper_watch:Looper\n")
    env = {"PYTHONPATH": os.pathsep.join([str(folder.parent), str(example), ENV["PYTHONPATH"]])}
    script = tmp_path / "train.py"
    lines = "import functools, looper, torch", "from common import *", "model = network()"
    call = "looper.fit(functools.partial(loss_of, model), torch.optim.Adam(model.parameters()), batches(), 4)"
    script.write_text("\n".join([*lines, call]))
    assert "as Looper promises" in run_script(tmp_path, script, env=env).output
    (folder.parent / "looper.py").write_text((example / "looper.py").read_text().replace(" / accumulation", ""))
    assert signatures(run_script(tmp_path, script, env=env)) == {"accumulation_summed"}


@pytest.mark.parametrize("arguments", ["error_if_nonfinite=True", "2.0, True"])
def test_clipping_that_raises_on_an_overflow_is_let_through_on_the_provoked_one(tmp_path, arguments):
    source = (SCRIPTS / "clip_order.py").read_text().replace("0.5)", f"0.5, {arguments})")
    (tmp_path / "train.py").write_text(source)
    result = judge_script(tmp_path, "train.py")
    assert (result.code, "It was let through on the provoked one" in result.output) == (0, True), result.output

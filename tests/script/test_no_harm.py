"""Watching does no harm: to checkpoints, to other threads, or by what it leaves behind."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import halfcheck
from tests.support.launch import HALFCHECK
from tests.support.loops import ADAM, ENV, SCALED_STEP, STEP, left_behind, script_in, write_loop
from tests.support.scripts import judge_script

BACKWARD = "loss_of(model, batch).backward()"
SCALED = ["scaler.scale(half_loss(batch)).backward()", SCALED_STEP]
IMPORTS = [ADAM, "import pathlib, pickle, shutil, numpy", "from safetensors.torch import save_file"]
STATE = "model.state_dict()"
# Each of these runs after every step. The first kind lets the script go on, and the second has it stopped.
DIVERTED = {
    "torch.save": f"torch.save({STATE}, 'model.pt'); model.load_state_dict(torch.load('model.pt'))",
    "an open file": f"torch.save({STATE}, open('model.pt', 'wb'))",
    "no suffix": f"pathlib.Path('best').write_bytes(pickle.dumps({STATE}))",
    "safetensors": f"save_file({STATE}, 'out/checkpoint-2/model.safetensors')",
    "a replacement": f"torch.save({STATE}, 'new.tmp'); os.replace('new.tmp', 'model.pt')",
    "other files": "for name in 'state.json', 'rng.pth': open(f'out/checkpoint-2/{name}', 'w').write('new')",
    "TorchScript": "torch.jit.save(torch.jit.script(nn.Linear(2, 2)), 'model.pt')",
    "a link": "torch.save(1, f'new{step}'); os.remove('model.pt'); os.symlink(f'new{step}', 'model.pt')",
    "a removal": "step == 1 and os.remove('model.pt')",
    "a rotation": "step == 1 and shutil.rmtree('out/checkpoint-2')",
    "a fresh start": "step == 1 and (shutil.rmtree('out'), os.makedirs('out'))",
}
STOPPED = {
    "a backup": "os.rename('model.pt', 'model.old')",
    "a descriptor": "os.open('model.pt', os.O_WRONLY | os.O_TRUNC)",
    "a removal that insists": "while os.path.exists('out/checkpoint-2'): shutil.rmtree('out/checkpoint-2')",
}


def with_checkpoints(folder):
    """Put earlier weights into a folder, and return a function that reads them all."""
    (folder / "out" / "checkpoint-2").mkdir(parents=True)
    for name in ("model.pt", "best", "out/checkpoint-2/model.safetensors", "out/checkpoint-2/state.json"):
        torch.save(name, folder / name)
    return lambda: {path: path.read_bytes() for path in [folder / "model.pt", folder / "best", *folder.glob("out/*/*")]}


@pytest.mark.parametrize("name", DIVERTED | STOPPED)
def test_weights_that_were_there_before_stay_as_they_were(tmp_path, name):
    read = with_checkpoints(tmp_path)
    before = read()
    result = judge_script(tmp_path, write_loop(tmp_path, [BACKWARD, STEP, (DIVERTED | STOPPED)[name]], IMPORTS))
    assert read() == before
    words = ("were held back", "4 steps judged") if name in DIVERTED else ("was stopped early", "1 step judged")
    assert (result.code, all(each in result.output for each in words)) == (0, True), result.output


def test_a_script_that_would_do_harm_before_any_step_gets_no_verdict(tmp_path):
    read = with_checkpoints(tmp_path)
    before = read()
    result = judge_script(tmp_path, script_in(tmp_path, "os.rename('out', 'older')"))
    assert (result.code, "Have it save to an empty folder" in result.output, read()) == (5, True, before)


def test_other_files_are_written_as_ever(tmp_path):
    with_checkpoints(tmp_path)
    (tmp_path / "notes.txt").write_text("old")
    body = [BACKWARD, STEP, "open('notes.txt', 'w').write('new')", f"torch.save({STATE}, f'out/step{{step}}.pt')"]
    result = judge_script(tmp_path, write_loop(tmp_path, body))
    assert ((tmp_path / "notes.txt").read_text(), len(list(tmp_path.glob("out/*.pt")))) == ("new", 3), result.output


@pytest.mark.parametrize(
    "save", [f"torch.save({STATE}, f'{{step}}.pt')", "numpy.savez(f'{step}.npz', weights[0].detach())"]
)
def test_weights_from_a_provoked_step_are_never_saved(tmp_path, save):
    result = judge_script(tmp_path, write_loop(tmp_path, [*SCALED, save], IMPORTS))
    assert sorted(path.stem for path in tmp_path.glob("[0-9].*")) == ["1", "2", "3", "4"]
    assert (result.code, "an overflow on step 6" in result.output) == (0, True), result.output


def test_a_script_that_raises_on_the_provoked_overflow_does_not_save_over_its_model(tmp_path):
    read = with_checkpoints(tmp_path)
    before = read()
    body = [
        SCALED[0],
        "try: assert all(w.grad.isfinite().all() for w in weights)",
        f"except AssertionError: torch.save({STATE}, 'model.pt'); raise",
        SCALED_STEP,
    ]
    result = judge_script(tmp_path, write_loop(tmp_path, body))
    assert (result.code, "--no-provoke" in result.output, read()) == (5, True, before)


def test_the_draws_of_another_thread_are_not_rewound(tmp_path):
    before = [
        ADAM,
        "import random",
        "weights[0].register_hook(lambda gradient: gradient / 2)",
        "def draw(seen=set()):",
        "    while True:",
        "        for number in torch.rand((), dtype=torch.float64).item(), random.random():",
        "            print('drawn again' if number in seen else '', end=''); seen.add(number)",
        "        time.sleep(0.001)",
        "threading.Thread(target=draw, daemon=True).start()",
    ]
    result = judge_script(tmp_path, write_loop(tmp_path, [BACKWARD, STEP], before))
    assert (result.code, "drawn again" in result.output) == (0, False)


@pytest.mark.parametrize(
    ("flags", "code", "words"), [("[]", 1, "[left_over]"), ("['-I']", 5, "out of halfcheck's sight")]
)
def test_a_child_with_an_environment_of_its_own_is_watched_or_stopped(tmp_path, flags, code, words):
    (tmp_path / "child.py").write_text(
        "import torch\n"
        "optimizer = torch.optim.SGD([w := torch.ones(3, requires_grad=True)], 0.1)\n"
        "for _ in range(20): w.square().sum().backward(); optimizer.step()\n"
        "torch.save(w, 'trained.pt')\n"
    )
    script = script_in(tmp_path, f"import subprocess\nsubprocess.run([sys.executable, *{flags}, 'child.py'], env={{}})")
    result = judge_script(tmp_path, script)
    assert (result.code, words in result.output, (tmp_path / "trained.pt").exists()) == (code, True, False), (
        result.output
    )


def test_a_full_temporary_folder_is_not_raised_into_the_script(tmp_path):
    before = [
        "import resource, signal",
        "signal.signal(signal.SIGXFSZ, signal.SIG_IGN)",
        "resource.setrlimit(resource.RLIMIT_FSIZE, (2**18, 2**18))",
        "optimizer = torch.optim.AdamW(model.parameters())",
    ]
    body = [
        "try: model(torch.randn(2**14, 9)).sum().backward()",
        "except Exception: print('the script caught it')",
        STEP,
    ]
    result = judge_script(tmp_path, write_loop(tmp_path, body, before))
    assert (result.code, "Set TMPDIR" in result.output, "caught it" in result.output) == (5, True, False), result.output


@pytest.mark.slow
@pytest.mark.parametrize("signals", [[signal.SIGINT] * 20, [signal.SIGKILL]])
def test_no_process_or_socket_stays_behind(tmp_path, request, signals):
    script = script_in(tmp_path, "open('waiting', 'w'), time.sleep(600)")
    temporary = Path(tempfile.mkdtemp(dir="/tmp"))  # the path of a socket has to be short
    request.addfinalizer(partial(shutil.rmtree, temporary))
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    env = os.environ | ENV | {"TMPDIR": str(temporary)}
    process = subprocess.Popen([*HALFCHECK, "run", script], cwd=tmp_path, env=env, preexec_fn=heed)
    while not (tmp_path / "waiting").exists() and process.poll() is None:
        time.sleep(0.1)
    assert list(temporary.glob("halfcheck-*/*"))
    for number in signals:
        process.send_signal(number)
        time.sleep(0.002)
    process.wait(60)
    deadline = time.monotonic() + 30
    while left_behind(tmp_path) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert (left_behind(tmp_path), list(temporary.glob("halfcheck-*/*"))) == ([], [])


def test_a_script_that_is_slow_to_exit_is_not_taken_for_an_unwatched_child(tmp_path):
    """The C library sleeps after Python has shut down, while torch is still loaded."""
    script = script_in(
        tmp_path, "import ctypes, torch\nlibc = ctypes.CDLL(None)\nlibc.__cxa_atexit(libc.sleep, 1, None)"
    )
    assert "took no optimizer step" in halfcheck.check_script([script]).text

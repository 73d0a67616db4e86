"""`halfcheck run` judges scripts whose kernels are those of a GPU, under the emulator."""

import tomllib

import pytest
import torch

from tests.support.loops import write_loop
from tests.support.paths import LIBRARIES, ROOT, SCRIPTS
from tests.support.scripts import judge_script

FOLDER = ROOT / "evidence" / "gpu"
CASES = tomllib.loads((FOLDER / "cases.toml").read_text())
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(torch.version.cuda), reason="the emulator needs a CPU build of torch"),
]


def judge(folder, *command, gpus="0", **options):
    env = {"PYTHONPATH": f"{SCRIPTS}:{LIBRARIES}", "CUDA_VISIBLE_DEVICES": gpus}
    return judge_script(folder, *command, emulated=True, env=env, **options)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "cost" not in case])
def test_a_kind_of_script_passes_and_fails_with_its_fault(tmp_path, name):
    script, *arguments = CASES[name]["command"].split()
    right = judge(tmp_path, FOLDER / script, *arguments, steps=2)
    case = right.cases["script"]
    assert (right.code, case["checks"]["gradient"], case["not_judged"]) == (0, "passed", []), right.output
    assert CASES[name]["says"] in right.output and "1 on cuda" in right.output
    assert "state_dict" not in right.output, right.output
    assert "what rounding costs" not in right.output and "WARNING" not in right.output, right.output
    wrong = judge(tmp_path, FOLDER / script, *arguments, CASES[name].get("wrong", "--halve"), steps=1, provoke=False)
    assert wrong.code == 1, wrong.output
    if "finds" in CASES[name]:
        assert CASES[name]["finds"] in wrong.output
    else:
        assert "applied 0.5" in wrong.output or "applied 0.49" in wrong.output


def test_a_replay_runs_on_its_ranks_gpu_and_names_a_kernel_that_refuses_fp32(tmp_path):
    before = """
torch.cuda.set_device(1)
class Launch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert x.device.index == torch.cuda.current_device() and x.dtype == torch.bfloat16
        return x * 2
    backward = staticmethod(lambda ctx, gradient: gradient * 2)
optimizer = torch.optim.SGD(model.cuda().parameters(), 0.1)"""
    body = [
        "with torch.autocast('cuda', torch.bfloat16):",
        "    loss = F.cross_entropy(Launch.apply(model(batch[0].cuda())), batch[1].cuda())",
        "loss.backward(); optimizer.step(); optimizer.zero_grad()",
    ]
    result = judge(tmp_path, write_loop(tmp_path, body, before), gpus="0,1", steps=2)
    assert (result.code, result.cases["script"]["checks"]["gradient"]) == (0, "passed"), result.output
    assert "the rounding inside Launch: it has no fp32 form" in result.output


def test_a_forward_pass_in_another_thread_on_several_gpus_points_to_data_parallel(tmp_path):
    before = "from concurrent.futures import ThreadPoolExecutor; optimizer = torch.optim.SGD(model.cuda().parameters())"
    body = "ThreadPoolExecutor().submit(model, batch[0].cuda()).result().sum().backward(); optimizer.step()"
    result = judge(tmp_path, write_loop(tmp_path, body, before), gpus="0,1")
    assert (result.code, "Set CUDA_VISIBLE_DEVICES=0" in result.output) == (5, True), result.output

"""Settings and calls of a script that must not change its verdict, or the words of it."""

import pytest

from tests.support.loops import SCALED_STEP, write, write_loop
from tests.support.paths import SCRIPTS
from tests.support.scripts import judge_script


@pytest.mark.parametrize("setting", ["torch.backends.cuda.matmul.fp32_precision", "torch.backends.fp32_precision"])
def test_a_script_may_ask_for_tf32_through_the_new_interface_and_keeps_its_setting(tmp_path, setting):
    script = write(tmp_path, f"{setting} = 'tf32'", inside="assert torch.backends.cuda.matmul.fp32_precision == 'tf32'")
    result = judge_script(tmp_path, script, strict=True)
    assert (result.code, result.cases["script"]["checks"]["gradient"]) == (0, "passed"), result.output
    assert "TF32" not in result.output  # a CPU has no use for it


UNSCALING_OPTIMIZER = """
class Capturable(torch.optim.Optimizer):
    _step_supports_amp_scaling = True

    @torch.no_grad()
    def step(self, closure=None, grad_scaler=None):
        if grad_scaler and any(grad_scaler._check_inf_per_device(self).values()):
            return
        scale = grad_scaler.get_scale() if grad_scaler and not {unscaled} else 1
        for weight in self.param_groups[0]["params"]:
            weight -= self.defaults["lr"] * weight.grad / scale
optimizer = Capturable(weights, dict(lr=0.01))
"""


@pytest.mark.parametrize("unscaled", [False, True])
def test_an_optimizer_that_is_handed_the_scaler_unscales_and_skips_by_itself(tmp_path, unscaled):
    body = ["scaler.scale(half_loss(batch)).backward()", "scaler.unscale_(optimizer)" * unscaled, SCALED_STEP]
    script = write_loop(tmp_path, body, UNSCALING_OPTIMIZER.format(unscaled=unscaled))
    result = judge_script(tmp_path, script, steps=2)
    assert (result.code, result.cases["script"]["checks"]["gradient"]) == (0, "passed"), result.output
    assert "an overflow on step" in result.output


@pytest.mark.parametrize(
    ("wrapping", "setter"),
    [
        ("fsdp.fully_shard(model, mesh=torch.distributed.init_device_mesh('cpu', (1,)))", "set_all_reduce_hook"),
        ("fsdp.FullyShardedDataParallel(model, device_id=torch.device('cpu'))", "register_comm_hook"),
    ],
)
def test_a_hook_on_fsdps_reduction_may_change_the_gradient(tmp_path, wrapping, setter):
    state = "None, " if setter == "register_comm_hook" else ""
    before = [
        "from torch.distributed import fsdp; join_ranks()",
        f"model = {wrapping}",
        f"model.{setter}({state}lambda *given: given[-1].mul_(0.5))",
        "optimizer = torch.optim.AdamW(model.parameters())",
    ]
    script = write_loop(tmp_path, "loss_of(model, batch).backward(); optimizer.step(); optimizer.zero_grad()", before)
    result = judge_script(tmp_path, script, world_size=1, steps=1)
    assert (result.code, f"{setter} is given may change gradients" in result.output) == (5, True), result.output


@pytest.mark.parametrize("saved", [False, True])
def test_an_engine_has_loaded_a_checkpoint_only_if_it_found_one(tmp_path, saved):
    source = (SCRIPTS / "with_deepspeed.py").read_text().partition("for x, y in batches():")[0]
    lines = [
        "from halfcheck.script.probe import patches",
        "engine.save_checkpoint('checkpoint')" if saved else "",
        "engine.load_checkpoint('checkpoint')",
        "print('loaded:', patches._probe().frameworks.engine(optimizer).loaded, flush=True)",
    ]
    (tmp_path / "train.py").write_text(source + "\n".join(lines))
    assert f"loaded: {saved}" in judge_script(tmp_path, "train.py", "1", world_size=1).output

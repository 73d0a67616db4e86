"""Loops of many shapes are judged on weights so large that the probe borrows them, and sketches their gradients."""

import pytest

from halfcheck.script.ranks import STEPS_IN_TIME_LIMIT, ScriptRanks
from tests.support.launch import signatures
from tests.support.loops import SCALED_STEP, STEP, write_loop
from tests.support.scripts import judge_script

LARGE = [
    "wide = lambda: nn.Sequential(nn.Linear(9, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 5))",
    "model, other = wide(), wide()",
    "weights = list(model.parameters())",
    "optimizer, total = torch.optim.AdamW(weights), 0",
]
SECOND = "second = torch.optim.RMSprop(other.parameters(), 1e-4)"
SECOND_STEP = "second.step(); second.zero_grad()"
# No temporary file may grow beyond a small tensor.
NO_FILES = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2**18, 2**18))"

RIGHT = {
    "a sum of old losses": ([], ["loss = loss_of(model, batch); loss.backward(); total += loss", STEP]),
    "two optimizers on one pass": (
        [SECOND],
        ["(loss_of(model, batch) * loss_of(other, batch)).backward()", STEP, SECOND_STEP],
    ),
    "a loss that reads the results of weights which have stepped since": (
        [SECOND],
        [
            "value = other(batch[0]); loss = (model(batch[0]) * value.detach()).sum()",
            f"value.square().mean().backward(); {SECOND_STEP}",
            f"loss.backward(); {STEP}",
        ],
    ),
    "weights that are given other memory before the step": (
        [],
        ["loss_of(model, batch).backward()", "for weight in weights: weight.data = weight.data.clone()", STEP],
    ),
    "weights that move between two passes": (
        [],
        [
            "loss_of(model, batch).backward()",
            "moves = [0.01 * weight.grad for weight in weights]; optimizer.zero_grad()",
            "for weight, move in zip(weights, moves): weight.data += move",
            "loss_of(model, batch).backward()",
            "for weight, move in zip(weights, moves): weight.data -= move",
            STEP,
        ],
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_loop_passes_without_a_large_file(tmp_path, name):
    before, body = RIGHT[name]
    result = judge_script(tmp_path, write_loop(tmp_path, body, [*LARGE, *before, NO_FILES]))
    assert (result.code, result.cases["script"]["not_judged"]) == (0, []), result.output


def test_an_edit_that_depends_on_the_loss_scale_is_found_on_large_gradients(tmp_path):
    body = ["scaler.scale(half_loss(batch)).backward()", "for x in weights: x.grad.clamp_(-1, 1)", SCALED_STEP]
    result = judge_script(tmp_path, write_loop(tmp_path, body, LARGE))
    assert (result.code, signatures(result)) == (1, {"clipped_while_scaled"}), result.output


def test_an_update_that_misses_the_end_of_a_large_weight_fails(tmp_path):
    kernel = [
        "adam = sys.modules['torch.optim.adam']; real = adam._single_tensor_adam",
        "def without_tail(params, *rest, **settings):",
        "    last = params[2][-1, -1].clone(); real(params, *rest, **settings); params[2][-1, -1] = last",
        "adam._single_tensor_adam = without_tail",
    ]
    result = judge_script(tmp_path, write_loop(tmp_path, ["loss_of(model, batch).backward()", STEP], LARGE + kernel))
    assert (result.code, signatures(result)) == (1, {"wrong_master"}), result.output


@pytest.mark.parametrize(
    ("shortage", "words"),
    [
        ("room.free_memory = lambda: 400_000; segments.WHOLE_BYTES = 0", "What would fit: micro-batches of at most"),
        ("segments.split = lambda tape: torch.empty(2**60)", "halfcheck ran out of memory for"),
    ],
)
def test_a_lack_of_memory_for_the_replay_is_not_blamed_on_the_script(tmp_path, shortage, words):
    before = [*LARGE, "from halfcheck.tensors import room; from halfcheck.replay import segments", shortage]
    body = ["model(batch[0].repeat(16, 1)).square().mean().backward()", STEP]
    result = judge_script(tmp_path, write_loop(tmp_path, body, before))
    assert (result.code, words in result.output, "no fault of the" in result.output) == (5, True, True), result.output


def test_the_time_limit_grows_with_the_scripts_steps(tmp_path, monkeypatch):
    limits, resume = [], ScriptRanks.resume
    monkeypatch.setattr(ScriptRanks, "resume", lambda self, order: limits.append(self._timeout) or resume(self, order))
    an_hour_later = "time.monotonic = lambda now=time.monotonic: now() + 3600"
    body = [f"if step == 2: {an_hour_later}", "loss_of(model, batch).backward()", STEP]
    assert judge_script(tmp_path, write_loop(tmp_path, body), steps=3, timeout=600).code == 0
    assert limits == [600, pytest.approx(3600 * STEPS_IN_TIME_LIMIT, rel=0.1)]

"""`halfcheck run` follows unusual loops, says which one it judged, and says why where it cannot."""

import pytest

from tests.support.launch import signatures
from tests.support.loops import ADAM, SCALED_STEP, STEP, line_of, write_loop
from tests.support.scripts import judge_script

BACKWARD = "loss_of(model, batch).backward()"
DESCEND = "for w in weights: w.data.sub_(w.grad, alpha=0.1)"
FINDER = [
    "trial = copy.deepcopy(model)",
    "finder = torch.optim.SGD(trial.parameters(), 1e-3)",
    "for batch in batches(10): finder.zero_grad(); loss_of(trial, batch).backward(); finder.step()",
]
IN_A_HOOK = [
    "with torch.no_grad(): cached = model[:2](batch[0])",
    "slope, = torch.autograd.grad(value := F.cross_entropy(cached.requires_grad_(), batch[1]), cached)",
    "def hand_on(upstream):",
    "    with torch.enable_grad():",
    "        for x, part in zip(batch[0].chunk(2), slope.chunk(2)):",
    "            ((model[:2](x) * part).sum() * UPSTREAM).backward()",
    "(loss := value.detach().requires_grad_()).register_hook(hand_on)",
    "scaler.scale(loss).backward()",
    SCALED_STEP,
]
FOLLOWED = {
    "passes inside a hook": ([line.replace("UPSTREAM", "upstream") for line in IN_A_HOOK], ADAM),
    "an update by hand": (["model.zero_grad()", BACKWARD, DESCEND], ""),
    "an update that replaces the data": (
        [BACKWARD, "for w in weights: w.data, w.grad = w.data - 0.1 * w.grad, None"],
        "",
    ),
    "an update by hand after accumulating": ([BACKWARD, "if step % 3: continue", DESCEND, "model.zero_grad()"], ""),
    "an optimizer of another class": (
        [BACKWARD, "Descent().step()"],
        ["class Descent:", "    def step(self):", "        for w in weights: w.data -= 0.1 * w.grad; w.grad.zero_()"],
    ),
    "an update from autograd.grad": (
        [
            "slopes = torch.autograd.grad(loss_of(model, batch), weights)",
            "for w, slope in zip(weights, slopes): w.data -= 0.1 * slope",
        ],
        "",
    ),
    "plain tensors": (
        ["F.cross_entropy(batch[0] @ w, batch[1]).backward()", "w.data -= w.grad; w.grad = None"],
        "w = torch.randn(9, 5, requires_grad=True)",
    ),
    "steps inside the backward pass": (
        [BACKWARD],
        [
            "own = {w: torch.optim.AdamW([w]) for w in weights}",
            "for w in weights: w.register_post_accumulate_grad_hook(lambda w: own[w].step() or own[w].zero_grad())",
        ],
    ),
    "a trial pass before the optimizer": (
        [BACKWARD, STEP],
        ["for batch in batches(2): " + BACKWARD, "model.zero_grad()", ADAM],
    ),
    "a subclass with metadata": (
        ["loss_of(model, (batch[0].as_subclass(Scan), batch[1])).backward()", STEP],
        [ADAM, "class Scan(torch.Tensor): spacing = 0.5"],
    ),
    "a lazy layer": (
        [BACKWARD, STEP],
        ["model[0] = nn.LazyLinear(33)", "optimizer = torch.optim.AdamW(model.parameters())"],
    ),
    "one flat master": (
        [
            "model.zero_grad()",
            "F.cross_entropy(model(batch[0].bfloat16()).float(), batch[1]).backward()",
            "master.grad = torch.cat([w.grad.float().flatten() for w in weights])",
            "optimizer.step()",
            "parts = master.detach().split([w.numel() for w in weights])",
            "for w, part in zip(weights, parts): w.data.copy_(part.view_as(w))",
        ],
        [
            "master = nn.Parameter(nn.utils.parameters_to_vector(weights).detach())",
            "model.bfloat16()",
            "optimizer = torch.optim.AdamW([master])",
        ],
    ),
    "a module's hook that only looks": (
        [BACKWARD, STEP],
        [ADAM, "model[4].register_full_backward_hook(lambda *_: None)"],
    ),
}
CHECKPOINTED = ["from torch.utils.checkpoint import checkpoint", ADAM]


@pytest.mark.parametrize("name", FOLLOWED)
def test_the_gradient_is_judged_and_the_script_is_stopped(tmp_path, name):
    result = judge_script(tmp_path, write_loop(tmp_path, *FOLLOWED[name]), strict=True)
    case = result.cases["script"]
    assert (result.code, case["checks"]["gradient"], case["not_judged"]) == (0, "passed", []), result.output
    assert case["sensitivity"] < 0.05 and "stopped there" in result.output


@pytest.mark.parametrize(
    ("parts", "signature"),
    [
        (([line.replace("UPSTREAM", "1") for line in IN_A_HOOK], ADAM), "unscaled_loss"),
        (([BACKWARD, DESCEND], ""), "left_over"),
    ],
)
def test_a_fault_in_such_a_loop_is_found(tmp_path, parts, signature):
    assert signatures(judge_script(tmp_path, write_loop(tmp_path, *parts))) == {signature}


def test_skip_reaches_a_later_loop_and_the_verdict_names_the_one_that_it_judged(tmp_path):
    body = ["scaler.scale(half_loss(batch)).backward()", "clip(weights, 1.0)", f"{SCALED_STEP}  # here"]
    script = write_loop(tmp_path, body, [*FINDER, ADAM])
    first = judge_script(tmp_path, script)
    assert (first.code, f"in the loop at {line_of(script, 'finder.step')}" in first.output) == (0, True), first.output
    later = judge_script(tmp_path, script, skip=10)
    assert (signatures(later), f"in the loop at {line_of(script)}" in later.output) == ({"clipped_while_scaled"}, True)
    assert "did not step" not in later.output
    beyond = judge_script(tmp_path, script, skip=1000)
    assert (beyond.code, "beyond the 1000 of --skip" in beyond.output) == (5, True)


def test_skip_may_end_between_two_steps_on_one_forward_pass(tmp_path):
    body = [
        "loss = loss_of(model, batch)",
        "extra.square().sum().backward(); other.step(); other.zero_grad()",
        "loss.backward()",
        STEP,
    ]
    before = [ADAM, "other = torch.optim.SGD([extra := nn.Parameter(torch.ones(3))], 0.1)"]
    result = judge_script(tmp_path, write_loop(tmp_path, body, before), skip=3)
    assert result.code == 0, result.output


def test_a_script_in_fp32_is_told_so(tmp_path):
    result = judge_script(tmp_path, write_loop(tmp_path, ["model(batch[0]).square().mean().backward()", STEP]))
    assert (result.code, "No half precision was seen" in result.output) == (0, True)


@pytest.mark.parametrize("enabled", ["True", "torch.cuda.is_available()"])
def test_amp_that_is_off_for_want_of_a_gpu_is_neither_a_fault_nor_a_pass(tmp_path, enabled):
    body = [
        f"with torch.autocast('cuda', enabled={enabled}): loss = model(batch[0]).square().mean()",
        "scaler.scale(loss).backward()",
        SCALED_STEP,
    ]
    result = judge_script(tmp_path, write_loop(tmp_path, body, [ADAM, "scaler = torch.amp.GradScaler()"]))
    assert (result.code, "for want of a GPU" in result.output, "Run it on a GPU" in result.output) == (5, True, True)


@pytest.mark.parametrize(("before", "words"), [(ADAM, "has not stepped"), ("", "no weight has changed")])
def test_a_script_without_a_step_is_stopped_early_with_the_reason(tmp_path, before, words):
    script = write_loop(tmp_path, ["model.zero_grad()", BACKWARD], before, after="print('reached the end')")
    result = judge_script(tmp_path, script)
    assert (result.code, words in result.output, "reached the end" in result.output) == (5, True, False), result.output


@pytest.mark.parametrize(("factor", "code"), [(1, 0), (3, 1)])
def test_a_doubt_covers_only_the_weights_behind_it(tmp_path, factor, code):
    before = [
        ADAM,
        "model[3].register_full_backward_hook(lambda module, given, _: (given[0] / 3,))",
        "head = torch.autograd.graph.get_gradient_edge(weights[-2]).node",
        f"head.register_prehook(lambda gradients: (gradients[0] * {factor},))",
    ]
    result = judge_script(tmp_path, write_loop(tmp_path, [BACKWARD, STEP], before))
    assert result.code == code, result.output
    assert "the gradient of model.0.bias, model.0.weight" in result.output and "model.4.bias:" not in result.output


@pytest.mark.parametrize(
    ("block", "options", "words"),
    [
        ("model[1:]", "use_reentrant=False, preserve_rng_state=False", "draws other random numbers"),
        (
            "lambda x: model[4](x if torch.is_grad_enabled() else model[3](x))",
            "use_reentrant=True",
            "does not read those",
        ),
        ("lambda x: model[4](x * (1 + torch.is_grad_enabled()))", "use_reentrant=True", "computes something else"),
    ],
)
def test_a_checkpointed_block_that_runs_otherwise_is_named(tmp_path, block, options, words):
    body = [f"checkpoint({block}, model[0](batch[0]), {options}).square().mean().backward()  # here", STEP]
    script = write_loop(tmp_path, body, CHECKPOINTED)
    result = judge_script(tmp_path, script, steps=1)
    assert (result.code, f"block at {line_of(script)} {words}" in result.output) == (1, True), result.output
    assert "needs a gradient" not in result.output


@pytest.mark.parametrize(
    ("scheduler", "moves", "words"),
    [
        (
            "LambdaLR(optimizer, lambda at: min((at + 1) / 10, (1000 - at) / 500, 1))",
            1,
            "peaks at 0.001 on step 10, and ends at 0 on step 1,001",
        ),
        ("OneCycleLR(optimizer, 0.01, total_steps=1000)", 2, "peaks at 0.01 on step 151, and"),
        ("CosineAnnealingLR(optimizer, 200, 1e-5)", 1, "falls to 1e-05 on step 201, where it turns"),
        ("LinearLR(optimizer, 1, 0, 30)", 0, "does not move on each step. Counted in its own steps"),
    ],
)
def test_the_schedule_is_stated_in_optimizer_steps(tmp_path, scheduler, moves, words):
    before = [ADAM, f"scheduler = torch.optim.lr_scheduler.{scheduler}"]
    result = judge_script(tmp_path, write_loop(tmp_path, [BACKWARD, STEP, *["scheduler.step()"] * moves], before))
    assert (result.code, words in result.output) == (0, True), result.output


def test_ranks_that_are_averaged_now_and_then_have_not_drifted(tmp_path):
    average = "for w in weights if step % 10 == 0 else (): torch.distributed.all_reduce(w.data); w.data /= RANKS"
    result = judge_script(
        tmp_path, write_loop(tmp_path, [BACKWARD, STEP, average], [ADAM, "join_ranks()"]), world_size=2
    )
    assert (result.code, "11 steps judged" in result.output) == (0, True), result.output

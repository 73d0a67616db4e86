"""All of an optimizer's state is compared between the ranks of a script, and across a resume."""

import pytest

from tests.support.loops import STEP, line_of, write_loop
from tests.support.scripts import check_warm

pytestmark = pytest.mark.slow
BACKWARD = "loss_of(model, batch).backward()"
DDP = "model = parallel(model)"
ADAM = "torch.optim.AdamW(weights)"
HALF = "model.bfloat16().parameters()"
NOTE = "optimizer.state[weights[0]]['note'] = "
# The optimizer, what follows it, what follows each step, and the words that name the cause.
DRIFTING = {
    "a moment": (ADAM, [], ["optimizer.state[weights[2]]['exp_avg'] *= 1 + RANK"], "another state['exp_avg'] than"),
    "a checkpoint that one rank loads": (
        "Momentum(weights)",
        ["if RANK: optimizer.state[weights[0]]['momentum'] = torch.ones_like(weights[0])"],
        [],
        "begins with another state['momentum'] than on rank 0",
    ),
    "a setting": ("torch.optim.AdamW(weights, eps=1e-3 + RANK)", [], [], "another param_groups[0]['eps'] than"),
    "state that is drawn": ("Projects(weights)", ["torch.manual_seed(RANK)"], [], "makes another state['mask'] of"),
    "noise": ("OwnNoise(weights, RANK)", [], [], "on the same gradients and the same state"),
}
BY_DESIGN = {
    "ZeroRedundancyOptimizer": (
        "ZeroRedundancyOptimizer(weights, torch.optim.RMSprop)",
        [DDP, "from torch.distributed.optim import ZeroRedundancyOptimizer"],
        [],
    ),
    "slices by hand": ("Slices(weights)", [DDP], []),
    "ranks that average their weights": (
        "PostLocalSGDOptimizer(torch.optim.AdamW(weights), PeriodicModelAverager(1))",
        [
            "join_ranks()",
            "from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager",
            "from torch.distributed.optim import PostLocalSGDOptimizer",
        ],
        [],
    ),
    "the same note on both ranks": (ADAM, [DDP], [NOTE + "[step, 'text']"]),
    "a note on one rank": (ADAM, [DDP], [f"if RANK: {NOTE} step"]),
}
LOST = {
    "a count beside the state": ("CountsBeside(weights)", "does not get self.count back"),
    "masters that loading rounds": (f"KeepsMasters({HALF})", "does not get state['master']"),
    "a momentum that stays in half": (
        f"WideMomentum({HALF})",
        "gets state['momentum'] back from its state_dict in half",
    ),
    "a step that raises": (f"NeedsWideMomentum({HALF})", "raises in a step (RuntimeError"),
}
KEPT = {
    "a count that is saved": "SavesItsCount(weights)",
    "masters beside fp32 weights": "KeepsMasters(weights)",
    "a momentum that is rounded once": f"WidensAgain({HALF})",
    "a generator of its own": "OwnNoise(weights)",
    "torch's generator": "Projects(weights)",
}
UNTRIED = {
    "clones that part by themselves": ("HiddenNoise(weights)", []),
    "a hook that saves": ("CountsBeside(weights)", ["optimizer.register_state_dict_post_hook(lambda *_: os.abort())"]),
}


def check(folder, optimizer, before=(), after=(), in_loop=(), **options):
    setup = ["from stateful_optimizers import *", *before, f"optimizer = {optimizer}  # here", *after]
    script = write_loop(folder, [BACKWARD, STEP, *in_loop], setup)
    return check_warm(folder, script, **{"steps": 2, "strict": True} | options)[0]


@pytest.mark.parametrize("name", DRIFTING)
def test_ranks_that_drift_on_the_same_gradients_are_told_the_entry(tmp_path, name):
    optimizer, after, in_loop, words = DRIFTING[name]
    result = check(tmp_path, optimizer, [DDP], after, [*in_loop, "if step == 2: sys.exit()"], world_size=2)
    assert ([each.signature for each in result.findings], result.warnings) == ([("masters_differ",)], ()), result.text
    assert words in result.findings[0].text


def test_ranks_that_drift_on_different_gradients_do_not_blame_the_state(tmp_path):
    result = check(tmp_path, ADAM, ["join_ranks()"], in_loop=["if step == 2: sys.exit()"], world_size=2)
    assert ("on different gradients" in result.findings[0].text, result.warnings) == (True, ()), result.text


def test_state_that_differs_while_the_weights_agree_earns_a_warning(tmp_path):
    in_loop = [NOTE + "{'seen': torch.tensor([step + RANK])}", "optimizer.state[weights[1]]['odd'] = object()"]
    result = check(tmp_path, ADAM, [DDP], in_loop=in_loop, world_size=2, strict=False)
    assert (result.exit_code, [each.signature for each in result.warnings]) == (0, [("state_differs",)]), result.text
    assert f"{line_of(tmp_path / 'train.py')} has another state['note'] than on rank 0" in result.warnings[0].text
    assert any("agree on state['odd']" in each for each in result.not_judged)


@pytest.mark.parametrize("name", BY_DESIGN)
def test_state_that_agrees_or_differs_by_design_is_quiet(tmp_path, name):
    optimizer, before, in_loop = BY_DESIGN[name]
    result = check(tmp_path, optimizer, before, in_loop=in_loop, world_size=2)
    assert (result.exit_code, "same optimizer state" in " ".join(result.not_judged)) == (0, False), result.text


@pytest.mark.parametrize("name", LOST)
def test_state_that_a_resume_loses_earns_a_warning(tmp_path, name):
    optimizer, words = LOST[name]
    result = check(tmp_path, optimizer, steps=1, strict=False)
    # Where the weights are in half, the gain of the norm really loses its first update.
    signatures = [each.signature for each in result.warnings if each.parameter != "model.3.weight"]
    assert (result.exit_code, signatures) == (0, [("lost_on_resume",)]), result.text
    assert line_of(tmp_path / "train.py") in result.warnings[0].text and words in result.warnings[0].text


@pytest.mark.parametrize("name", KEPT)
def test_an_optimizer_that_resumes_well_is_quiet(tmp_path, name):
    result = check(tmp_path, KEPT[name], steps=1)
    assert (result.exit_code, "state_dict" in result.text, "update of" in result.text) == (0, False, False), result.text


@pytest.mark.parametrize("name", UNTRIED)
def test_a_resume_that_cannot_be_tried_is_not_judged_and_not_blamed(tmp_path, name):
    optimizer, after = UNTRIED[name]
    result = check(tmp_path, optimizer, after=after, steps=1)
    assert (result.warnings, any("state_dict" in each for each in result.not_judged)) == ((), True), result.text

"""Every pass and target counts as promised, by its measured weight, and the words for the objective are true."""

import pytest

from tests.support.launch import signatures
from tests.support.loops import ADAM, STEP, write_loop
from tests.support.paths import SCRIPTS
from tests.support.scripts import judge_script

ACCELERATE = [
    "from accelerate import Accelerator",
    "accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)",
    "model, optimizer = accelerator.prepare(model, torch.optim.AdamW(weights))",
]
HALVE = "for w in weights if accelerator.sync_gradients else (): w.grad /= 2"
ROWS = "F.cross_entropy(model(batch[0]), batch[1], reduction='none')"
UNDER_ACCELERATE = {
    "a second term whose weight is the count's": (
        [f"({ROWS}.mean() + 0.5 * model(batch[0]).square().mean()).backward()"],
        {"accumulation_summed"},
    ),
    "gradients that are divided by hand": ([f"{ROWS}.mean().backward()", HALVE], set()),
    "gradients that are divided again": ([f"accelerator.backward({ROWS}.mean())", HALVE], {"accumulation_twice"}),
    "a sum over the step's targets": ([f"({ROWS}.sum() / 16).backward()"], set()),
    "that sum, divided again": ([f"accelerator.backward({ROWS}.sum() / 16)"], {"accumulation_twice"}),
    "that sum, made up for": ([f"accelerator.backward({ROWS}.sum() * 2 / 16)"], set()),
    "a count that once is the rows'": (
        [f"accelerator.backward({ROWS}.sum() / (16 if step in (5, 6) else 40 + step))"],
        set(),
    ),
    "means that count by their rows": ([f"({ROWS}.mean() * (0.25 if step % 2 else 0.75)).backward()"], set()),
}
SHARDED = [
    "from torch.distributed.fsdp import fully_shard",
    "join_ranks()",
    "mesh = torch.distributed.init_device_mesh('cpu', (RANKS,))",
    "units = [fully_shard(unit, mesh=mesh) for unit in (model[0], model)]",
    "for unit in units: unit.set_force_sum_reduction_for_comms(True)",
    "weights = list(model.parameters())",
    ADAM,
]


@pytest.mark.parametrize("name", UNDER_ACCELERATE)
def test_a_promised_mean_is_kept_however_it_is_spelled(tmp_path, name):
    lines, wanted = UNDER_ACCELERATE[name]
    body = ["with accelerator.accumulate(model):", *(f"    {line}" for line in (*lines, STEP))]
    result = judge_script(tmp_path, write_loop(tmp_path, body, ACCELERATE), strict=True)
    assert (result.code, signatures(result)) == (int(bool(wanted)), wanted), result.output


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        ("model(batch[0]).square().sum(-1).mean() / 2", "the mean of a mean loss over 2 micro-batches:"),
        (f"{ROWS}.nanmean() / 2", "the mean of a mean loss over 2 micro-batches:"),
        (f"({ROWS} * (mask := batch[1] > 0)).sum() / mask.sum() / 2", "the mean of a mean loss over 2 micro-batches:"),
        (f"{ROWS}.sum() / 16", "the mean over all targets of the step:"),
        (f"{ROWS}.mean()", "the sum of a mean loss over 2 backward passes:"),
        (f"{ROWS}.sum() / 5", "the sum of a summed loss over 2 backward passes, with a loss weight of 0.2:"),
    ],
)
def test_the_objective_is_named_by_the_weights_of_its_targets(tmp_path, loss, words):
    script = write_loop(tmp_path, [f"({loss}).backward()", f"if step % 2 == 0: {STEP}"])
    result = judge_script(tmp_path, script, strict=True, steps=2)
    assert (result.code, f"objective {words}" in result.output) == (0, True), result.output


def test_a_factor_on_the_gradients_is_a_part_of_the_objective(tmp_path):
    body = [f"{ROWS}.mean().backward()", "if step % 2: continue", "for w in weights: w.grad /= 2", STEP]
    assert "objective the mean of a mean loss over 2" in judge_script(tmp_path, write_loop(tmp_path, body)).output


@pytest.mark.parametrize(
    ("units", "loss", "found", "words"),
    [
        ("units", f"{ROWS}.sum() / 16", set(), "objective the mean over all targets of the step, on all ranks"),
        ("units", f"{ROWS}.mean()", set(), "[odd_weight]"),
        (
            "units[1:]",
            f"{ROWS}.sum() / 16",
            {"uneven_ranks"},
            "divided by 2 for model.0.weight, model.0.bias, and by 1",
        ),
    ],
)
def test_a_divisor_that_is_set_on_fsdp2_is_a_part_of_the_weight(tmp_path, units, loss, found, words):
    before = [*SHARDED, f"for unit in {units}: unit.set_gradient_divide_factor(1.0)"]
    result = judge_script(tmp_path, write_loop(tmp_path, [f"({loss}).backward()", STEP], before), world_size=2)
    assert (result.code, signatures(result), words in result.output) == (int(bool(found)), found, True), result.output


def test_shards_that_are_clipped_by_hand_need_one_norm(tmp_path):
    body = [
        f"{ROWS}.mean().backward()",
        "shards = [w.grad.to_local() for w in weights]",
        "norm = nn.utils.get_total_norm(shards)",
        "for shard in shards: shard *= 0.1 / norm",
        STEP,
    ]
    assert signatures(judge_script(tmp_path, write_loop(tmp_path, body, SHARDED), world_size=2)) == {"wrong_norm"}


@pytest.mark.parametrize(
    ("word", "found"),
    [
        ("declared", set()),
        ("halved", set()),
        ("side", set()),
        ("undivided", {"accumulation_summed"}),
        ("shifted", {"wrong_mean"}),
    ],
)
def test_a_trainers_own_loss_is_held_to_the_mean(tmp_path, word, found):
    result = judge_script(tmp_path, SCRIPTS / "own_trainer_loss.py", word, strict=True, steps=2)
    assert (result.code, signatures(result)) == (int(bool(found)), found), result.output
    assert "times its weight" not in result.output

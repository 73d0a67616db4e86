"""Each script that can make a mistake passes without it, and fails with it at the marked line."""

import pytest

from tests.support.launch import signatures
from tests.support.paths import SCRIPTS
from tests.support.scripts import judge_script

MISTAKES = {
    "bypassed_scaler": {"not_unscaled"},
    "checkpointed_block": {"no_gradient"},
    "clip_order": {"clipped_while_scaled"},
    "copied_model": {"replaced_weights"},
    "detached_features": {"no_gradient"},
    "divided_twice": {"accumulation_twice"},
    "drifting_ranks": {"masters_differ"},
    "early_clearing": {"accumulation_lost"},
    "half_weights": {"swallowed"},
    "large_inputs": {"always_skipped"},
    "lasting_autocast": {"stale_weights"},
    "late_clearing": {"cleared"},
    "late_generator": {"left_over"},
    "left_over": {"left_over"},
    "loss_as_number": {"no_gradient"},
    "new_scaler": {"not_lowered"},
    "own_clipping": {"clipped_while_scaled"},
    "own_masters": {"stale_weights"},
    "own_scale": {"clipped_while_scaled"},
    "replaced_head": {"replaced_weights"},
    "rewrapped_loss": {"no_gradient"},
    "shard_norm": {"wrong_norm"},
    "shared_scaler": {"growth", "backoff"},
    "two_players": {"left_over"},
    "undivided": {"accumulation_summed"},
    "unguarded_step": {"not_skipped"},
    "unscaled_term": {"unscaled_loss"},
    "unscaled_twice": {"unscaled_loss"},
}
ONLY_ON = {"drifting_ranks": 2, "shard_norm": 2}  # this many ranks
ONLY_ON |= dict.fromkeys(("late_generator", "loss_as_number", "rewrapped_loss", "two_players"), 1)
RUNS = [(name, ranks) for name in MISTAKES for ranks in (1, 2) if ranks == ONLY_ON.get(name, ranks)]


@pytest.mark.parametrize(("name", "ranks"), RUNS)
def test_the_right_script_passes(tmp_path, name, ranks):
    result = judge_script(tmp_path, SCRIPTS / f"{name}.py", world_size=ranks)
    assert (result.code, result.cases["script"]["checks"]["gradient"]) == (0, "passed"), result.output


@pytest.mark.parametrize(("name", "ranks"), RUNS)
def test_the_wrong_script_fails_for_its_reason_at_its_line(tmp_path, name, ranks):
    script = SCRIPTS / f"{name}.py"
    result = judge_script(tmp_path, script, "wrong", world_size=ranks)
    assert (result.code, signatures(result)) == (1, MISTAKES[name]), result.output
    line = next(number for number, text in enumerate(script.read_text().splitlines(), 1) if text.endswith("# here"))
    assert f"{name}.py:{line}" in result.text("script")

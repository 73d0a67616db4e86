"""A right script fails on a stack that is broken, and `run` has a test for each signature that it can emit."""

import pytest

from halfcheck.judge.checks import SIGNATURES, TABLE
from tests.script.test_mistakes import MISTAKES
from tests.script.test_parallel import SIGNATURES as ACROSS_RANKS
from tests.support.launch import signatures
from tests.support.paths import SCRIPTS
from tests.support.scripts import judge_script

# The script that is given each signature as its word, and its number of ranks.
SEEDED = {
    **dict.fromkeys(("wrong_master", "wrong_moment", "step_count", "not_finite"), ("seeded_torch.py", 1)),
    **dict.fromkeys(("grew_early", "not_grown", "wrong_growth", "wrong_backoff"), ("seeded_torch.py", 1)),
    **dict.fromkeys(("state_moved", "state_created", "healthy_skipped"), ("seeded_torch.py", 1)),
    **dict.fromkeys(("skipped_differs", "scale_differs", "lrs_differs"), ("seeded_torch.py", 2)),
    **dict.fromkeys(("sign", "unexplained", "not_clipped", "growth_in_part"), ("seeded_deepspeed.py", 1)),
    **dict.fromkeys(("buffer_rounded", "not_loaded", "wrong_lr", "stale_at_start"), ("seeded_deepspeed.py", 1)),
    **dict.fromkeys(("ranks_twice", "ranks_summed", "wrong_norm"), ("seeded_deepspeed.py", 2)),
}
# What else each fault brings about.
CONSEQUENCES = {
    "wrong_moment": {"wrong_master"},
    "step_count": {"wrong_master"},
    "healthy_skipped": {"not_lowered"},
    **dict.fromkeys(("skipped_differs", "scale_differs", "lrs_differs"), {"masters_differ"}),
}
# test_frameworks.py has a released framework with each of these faults.
IN_FRAMEWORKS = {"wrong_mean", "not_orthogonal", "counted_at_start", "unreported", "advanced_on_skip", "raised"}
IN_FRAMEWORKS |= {"compute_dtype"}
# test_custom_backward.py, test_compiled.py, test_fp8.py and test_any_optimizer.py have these.
OF_KERNELS = {"wrong_backward", "miscompiled", "fp8_scale", "never_moves", "climbs", "decay_ignored", "rate_ignored"}
# test_scale_law.py, test_weights_law.py and test_following.py have a script with each of these.
OF_LAWS = {"scale_dependent", "wrong_scaler", "uneven_ranks", "recomputed"}
NOT_IN_SCRIPTS = {
    "a script that cannot be judged gets no verdict, and no finding": set(SIGNATURES["run"]) - {"raised"},
    "only a policy or a scenario declares what these hold a stack to": {
        *("master_dtype", "created_dtype", "weight_dtype", "wrong_start", "floor_passed", "not_advanced"),
        *("biased_rounding", "wrong_export", "drifted"),
    },
    "the probe does not record it": {"untied", "frozen_moved", "buffer"},
    "for a script, these are the warning state_differs": {"moments_differ", "counts_differ", "shared_state_differs"},
    "nobody tells the probe which weights a script starts from": {"moved_at_start"},
    "a script's is seen, and so has a more exact name or is the script's choice": {
        *("zero", "not_taken", "added_term_summed")
    },
}


@pytest.mark.parametrize(("script", "ranks"), sorted(set(SEEDED.values())))
def test_the_script_passes_on_the_unbroken_stack(tmp_path, script, ranks):
    result = judge_script(tmp_path, SCRIPTS / script, world_size=ranks)
    assert (result.code, result.cases["script"]["checks"]["gradient"]) == (0, "passed"), result.output


@pytest.mark.parametrize("signature", SEEDED)
def test_the_seeded_fault_is_found_under_its_name(tmp_path, signature):
    script, ranks = SEEDED[signature]
    result = judge_script(tmp_path, SCRIPTS / script, signature, world_size=ranks)
    assert (result.code, signatures(result)) == (1, {signature, *CONSEQUENCES.get(signature, ())}), result.output


def test_every_signature_has_a_wrong_script_or_cannot_arise_in_one():
    every = {name for names in SIGNATURES.values() for name in names}
    every -= {name for check in TABLE if check.warns for name in check.signatures}
    tested = SEEDED.keys() | IN_FRAMEWORKS | OF_LAWS | OF_KERNELS | ACROSS_RANKS | set().union(*MISTAKES.values())
    assert tested == every.difference(*NOT_IN_SCRIPTS.values())

"""The proof that no built-in known issue hides a second fault."""

import pytest

from halfcheck.session import issue_files
from rig import TESTS, Rig

# What each second fault has to be found as.
FOUND_AS = {
    "dies_at_the_end": "run:died",
    "climbs_at_the_end": "gradient:",
    "ten_percent_off": "gradient:unexplained",
    "raises_another_error": "run:raised",
    "starts_halved": "update:moved_at_start",
    "counts_twice": "update:counted_at_start",
    "scale_jumps": ("scaler:", "resume:scale_differs"),
    "rate_drops": "schedule:wrong_lr",
    "norm_is_wrong": "gradient:wrong_norm",
}
LATER = ("dies_at_the_end", "climbs_at_the_end", "ten_percent_off")
# After these issues the run is over, or its weights are NaN.
EARLIER = ("raises_another_error", "starts_halved")
# A case that shows each issue, and the faults to seed: later ones, and those that look like the issue itself.
BEHIND = {
    "deepspeed-growth-step": ("growth-deepspeed_zero2-fp16", *LATER),
    "deepspeed-stage0-unscaled-loss": ("exact_sgd-deepspeed_zero0-fp16", *LATER),
    "deepspeed-stage0-dummy-step": ("adamw_groups-deepspeed_zero0-bf16", *LATER, "starts_halved", "counts_twice"),
    "deepspeed-autocast-no-backoff": ("backoff-deepspeed_autocast-fp16", *LATER, "scale_jumps"),
    "deepspeed-autocast-clips-scaled": ("clip_active-deepspeed_autocast-fp16", *LATER[:2], "norm_is_wrong"),
    "deepspeed-autocast-update-per-group": ("growth_groups-deepspeed_autocast-fp16", *LATER, "scale_jumps"),
    "deepspeed-autocast-skip-unreported": ("scheduler_skip-deepspeed_autocast_zero0-fp16", *LATER, "rate_drops"),
    "deepspeed-autocast-scaler-not-restored": ("resume_mid_window-deepspeed_autocast-fp16", *LATER, "scale_jumps"),
    "lightning-deepspeed-accumulation": ("accumulate_4-lightning_deepspeed_zero2-bf16", *LATER),
    "fabric-deepspeed-step": ("accumulate_2-fabric_deepspeed_zero2-bf16", *EARLIER),
    "lightning-manual-clips-scaled": ("clip_active-lightning_manual-fp16", *LATER[:2]),
    "accelerate-fused-skip-unreported": ("scheduler_skip_fused-accelerate-fp16", *LATER, "rate_drops"),
    "torch-fused-sgd-first-overflow": ("overflow_first_fused_sgd-native_amp-fp16", "dies_at_the_end", *EARLIER),
    "torch-fsdp-tied-no-sync": ("tied_weights-lightning_fsdp-bf16", *EARLIER),
}
ISSUES = {issue.id: issue for issue in issue_files.load(issue_files.BUILT_IN)}


@pytest.fixture(scope="module")
def one_rank():
    with Rig(ranks=1) as shared:
        yield shared


def outcome(request, issue, fault):
    scenario, strategy, precision = BEHIND[issue][0].split("-")
    rig = request.getfixturevalue("one_rank" if ISSUES[issue].world_sizes == (1,) else "rig")
    (case,) = rig.cases(f"{TESTS / 'second_faults.py'}:{strategy}__{fault}", [scenario], [precision])
    return rig.run(case)


@pytest.mark.parametrize("issue", ISSUES)
def test_alone_it_is_known(request, issue):
    result = outcome(request, issue, "nothing")
    assert (result["status"], issue in result["known"]) == ("known", True), result["findings"]


@pytest.mark.parametrize(
    ("issue", "fault"), [(name, fault) for name, (_, *faults) in BEHIND.items() for fault in faults]
)
def test_a_second_fault_still_fails(request, issue, fault):
    result = outcome(request, issue, fault)
    unknown = [
        f"{each['check']}:{name}" for each in result["findings"] if not each["known"] for name in each["signature"]
    ]
    assert result["status"] == "failed"
    assert any(name.startswith(FOUND_AS[fault]) for name in unknown), result["findings"]

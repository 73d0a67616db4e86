"""The proof that no built-in known issue hides a second fault."""

import pytest

from halfcheck.issues import files
from tests.support.paths import STRATEGIES
from tests.support.rig import Rig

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
# On a real model, proving a wrong gradient takes up to a minute, so only the subtler of the two is seeded.
COSTLY = ("dies_at_the_end", "ten_percent_off")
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
    "lightning-bf16-fused-clipping": ("clip_fused-lightning_amp-bf16", *EARLIER),
    "accelerate-fused-skip-unreported": ("scheduler_skip_fused-accelerate-fp16", *LATER, "rate_drops"),
    "torch-fused-sgd-first-overflow": ("overflow_first_fused_sgd-native_amp-fp16", "dies_at_the_end", *EARLIER),
    "torch-fsdp-tied-no-sync": ("tied_weights-lightning_fsdp-bf16", *EARLIER),
    "accelerate-shared-scaler": ("two_optimizers-accelerate-fp16", *LATER, "scale_jumps"),
    "lightning-shared-scaler": ("two_optimizers-fabric_amp-fp16", *LATER),
    "lightning-manual-step-under-autocast": ("adafactor-lightning_manual-bf16", *LATER),
    "torch-fsdp-fused-skip-one-rank": ("one_element_fused-fsdp1-fp16", "dies_at_the_end", *EARLIER),
    "torch-fsdp-fused-clipping": ("clip_fused-fsdp1-fp16", *EARLIER),
    "torch-fused-sgd-half": ("fused_sgd_half-pure_bf16-bf16", "dies_at_the_end", "climbs_at_the_end", *EARLIER),
    "deepspeed-stage0-load-undone": ("load_weights-deepspeed_zero0-bf16", *LATER),
    "deepspeed-stage1-export-drops-frozen": ("export-deepspeed_zero1-bf16", *LATER),
    "deepspeed-bf16-optimizer-no-export": ("export-deepspeed_zero1_fp32_accum-bf16", *EARLIER),
    "deepspeed-universal-adam-count": ("resume_other_ranks-deepspeed_zero3-bf16", *LATER),
    "deepspeed-muon-clipping": ("own_muon_clip-deepspeed_zero2-bf16", "dies_at_the_end", "starts_halved"),
    "deepspeed-autocast-muon-unscaled": ("own_muon-deepspeed_autocast-fp16", "dies_at_the_end", "starts_halved"),
    "deepspeed-zero3-compiled-wrapper": ("compiled_wrapper-deepspeed_zero3-bf16", *EARLIER),
    "hf-trainer-own-loss-undivided": ("trainer_own_loss-hf_trainer-bf16", *LATER),
    "hf-trainer-router-loss-summed": ("trainer_router_loss-hf_trainer-bf16", *COSTLY),
    "hf-trainer-count-ignored": ("head_bert_classification-hf_trainer-bf16", *COSTLY),
    "hf-trainer-shift-miscounted": ("trainer_tokens_unmasked_gpt2-hf_trainer-bf16", *COSTLY),
    "accelerate-fsdp2-unties": ("head_t5_seq2seq-hf_trainer_fsdp2-bf16", "raises_another_error"),
    "hf-trainer-fsdp2-smoothing-unshifted": ("setting_label_smoothing-hf_trainer_fsdp2-bf16", *EARLIER),
    "deepspeed-bf16-optimizer-drops-side-loss": ("side_loss-deepspeed_zero1_fp32_accum-bf16", *LATER),
    "torch-stateless-optimizer-load": ("export_tied-fsdp2-bf16", *EARLIER),
    "accelerate-fsdp2-embedding-twice": ("head_bert_classification-hf_trainer_fsdp2-bf16", "raises_another_error"),
    "torch-dtensor-overflow-one-rank": ("one_element_after_copies-tensor_parallel-fp16", "dies_at_the_end", *EARLIER),
    "torch-sequence-parallel-unfreezes": ("lora-tensor_parallel-bf16", "dies_at_the_end", "starts_halved"),
    "torch-zero-bubble-skips-ddp": ("setting_interleavedzerobubble-pipelining-bf16", "dies_at_the_end", *EARLIER),
    "torch-two-axes-uneven-load": ("load_weights-fsdp2_tensor_parallel-bf16", *EARLIER),
    "deepspeed-stage0-shared-norm": ("clip_inactive-deepspeed_autotp_zero0-bf16", *LATER),
    "deepspeed-pipeline-bf16-no-resume": ("resume_adam-deepspeed_pipeline_zero0-bf16", *EARLIER),
}
# These need only frameworks that other quick tests load too.
QUICK = ("deepspeed-growth-step", "accelerate-fused-skip-unreported", "lightning-manual-clips-scaled")
ISSUES = {issue.id: issue for issue in files.load(files.BUILT_IN) if issue.shown_by}  # those that the suite meets


@pytest.fixture(scope="module")
def one_rank():
    with Rig(ranks=1) as shared:
        yield shared


@pytest.fixture(scope="module")
def four_ranks():
    with Rig(ranks=4) as shared:
        yield shared


def param(issue, *more):
    return pytest.param(issue, *more, marks=() if issue in QUICK else pytest.mark.slow)


def outcome(request, issue, fault):
    scenario, strategy, precision = BEHIND[issue][0].split("-")
    fewest = min(ISSUES[issue].world_sizes or [2])
    rig = request.getfixturevalue({1: "one_rank", 2: "rig", 4: "four_ranks"}[fewest])
    (case,) = rig.cases(f"{STRATEGIES / 'second_faults.py'}:{strategy}__{fault}", [scenario], [precision])
    return rig.run(case)


@pytest.mark.parametrize("issue", [param(name) for name in ISSUES])
def test_alone_it_is_known(request, issue):
    result = outcome(request, issue, "nothing")
    assert (result["status"], issue in result["known"]) == ("known", True), result["findings"]


@pytest.mark.parametrize(
    ("issue", "fault"), [param(name, fault) for name, (_, *faults) in BEHIND.items() for fault in faults]
)
def test_a_second_fault_still_fails(request, issue, fault):
    result = outcome(request, issue, fault)
    unknown = [
        f"{each['check']}:{name}" for each in result["findings"] if not each["known"] for name in each["signature"]
    ]
    assert result["status"] == "failed"
    assert any(name.startswith(FOUND_AS[fault]) for name in unknown), result["findings"]

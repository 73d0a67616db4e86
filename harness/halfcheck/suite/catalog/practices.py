"""Scenarios for what training scripts do beyond the plain loop. Their names are part of test ids, and so public."""

from dataclasses import replace
from typing import Any

from halfcheck.spec.scenario import Event, Group, Optim, Scaling, Scenario
from halfcheck.suite.catalog.settings import ACCUMULATES, ADAMW, BIASES_APART, MOMENTUM, MUON, SGD, TIGHT, inf

FUSED = replace(ADAMW, kernel="fused")
TWO_RATES = replace(ADAMW, groups=(Group(("*bias",), (("lr", 2**-4),)),))
RMSPROP = Optim(kind="rmsprop", lr=2**-7, momentum=0.5, weight_decay=0.1, groups=BIASES_APART)
IDLE: dict[str, Any] = {"unused_parameters": True}
SHAPED: dict[str, Any] = {"needs": ("shaped_optimizer",)}

LOOPS = [
    Scenario("tokens_padded", "micro-batches and ranks with different numbers of targets", SGD, "padded", 2, 2,
             **ACCUMULATES),
    Scenario("window_short", "two epochs, each with a full window and a short one", SGD, accumulation=4, epoch=6,
             **ACCUMULATES),
    Scenario("window_single", "epochs that end with a window of one", MOMENTUM, steps=6, accumulation=2, epoch=5,
             wide=True, **ACCUMULATES),
    Scenario("window_whole_epoch", "epochs that are shorter than a window", SGD, steps=3, accumulation=4, epoch=2,
             wide=True, **ACCUMULATES),
    Scenario("evaluation", "evaluation between steps, on a model with dropout", SGD, "dropout", 3, 2,
             needs=("evaluation",)),
    Scenario("side_loss", "a loss term that calls a submodule directly", SGD, "side_loss", 2, 4, needs=("side_loss",),
             **ACCUMULATES),
    Scenario("two_optimizers", "two optimizers on one loss, while the scale grows", replace(SGD, groups=BIASES_APART),
             scaling=Scaling(interval=3), needs=("two_optimizers",)),
]  # fmt: skip

MODELS = [
    Scenario("idle_steps", "a layer that is idle on some steps", SGD, "idle_steps", 3, **IDLE),
    Scenario("idle_micro_batches", "a layer that is idle in some micro-batches", MOMENTUM, "idle_steps", 5, 2, **IDLE),
    Scenario("idle_ranks", "a layer that is idle on some ranks", SGD, "idle_ranks", needs=("idle_ranks",), **IDLE),
    Scenario("uneven_shards", "tensors that the ranks do not divide, with fresh memory poisoned",
             replace(ADAMW, groups=BIASES_APART), "slivers", 2, 2, poison_memory=True),
    Scenario("uneven_shards_clipped", "the same, where padding must stay out of the norm", SGD, "slivers", 2,
             clip_norm=TIGHT, poison_memory=True, bucket=16),
    Scenario("frequencies", "an fp32 buffer that needs all of its bits", SGD, "waves", 2),
    Scenario("lora", "LoRA on a frozen half model, with checkpointing", ADAMW, "lora", 2, 2, needs=("half_base",)),
    Scenario("compiled", "a block that torch.compile has compiled", SGD, "compiled", 2, 2, needs=("compile",),
             wide=True),
    Scenario("compiled_wrapper", "the same inside the module that torch.compile returns", SGD, "compiled_wrapper", 2,
             needs=("compile",), wide=True),
]  # fmt: skip

OPTIMIZERS = [
    Scenario("rmsprop", "RMSprop with two groups, through an accumulated step", RMSPROP, "mlp", 3, 2,
             needs=("any_optimizer",), subject="optimizer"),
    Scenario("rmsprop_overflow", "RMSprop across a skipped step", RMSPROP, events=inf(2), needs=("any_optimizer",),
             subject="optimizer", wide=True),
    Scenario("fused_sgd_half", "fused SGD on half weights", replace(SGD, kernel="fused"), "mlp", 2,
             requires=("no_masters",), needs=("any_optimizer",), subject="optimizer"),
    Scenario("adafactor", "Adafactor", Optim(kind="adafactor", lr=2**-2), "mlp", 3, subject="optimizer", **SHAPED),
    Scenario("muon", "torch's Muon", replace(MUON, weight_decay=0.1), "matrices", 3, 2, subject="optimizer", **SHAPED),
]  # fmt: skip

RANGES = [
    Scenario("norm_overflow", "a finite gradient whose norm overflows fp32", SGD, steps=3, clip_norm=TIGHT,
             events=(Event(2, "vast"),), requires=("no_scaler",)),
    Scenario("norm_overflow_half", "a scaled gradient whose squares overflow fp16", SGD, steps=2, clip_norm=TIGHT,
             scaling=Scaling(initial=2.0**16), requires=("scaler",)),
    Scenario("one_element_fused", "one element overflows on one rank, under fused AdamW", FUSED, steps=2,
             events=(Event(2, "element"),)),
    Scenario("one_element_fused_last", "the same in the last rank's shard", FUSED, steps=2,
             events=(Event(2, "element", rank=0, column=-1),), wide=True),
    Scenario("clip_fused", "clipping before fused AdamW", FUSED, steps=2, clip_norm=TIGHT),
]  # fmt: skip

CHECKPOINTS = [
    Scenario("load_weights", "new processes load only the weights", MOMENTUM, "mlp", save_after=2, load="weights"),
    Scenario("export", "the fp32 model from a checkpoint, with frozen weights", replace(ADAMW, groups=BIASES_APART),
             "frozen", 3, save_after=2, load="export"),
    Scenario("export_tied", "the same with tied weights", SGD, "tied", 2, save_after=1, load="export", wide=True),
    Scenario("resume_other_ranks", "resume on half as many ranks, with two groups", TWO_RATES,
             "mlp", save_after=2, load="other_ranks"),
]  # fmt: skip

PRACTICES = (*LOOPS, *MODELS, *OPTIMIZERS, *RANGES, *CHECKPOINTS)

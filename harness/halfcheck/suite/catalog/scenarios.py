"""The built-in scenarios. Their names are part of test ids, and so public.

Those about bookkeeping use the exact workloads, where a gradient has no noise budget at all.
"""

from dataclasses import replace
from itertools import product
from typing import Any

from halfcheck.spec.scenario import Event, Optim, Scaling, Scenario
from halfcheck.suite.catalog.practices import PRACTICES
from halfcheck.suite.catalog.settings import (
    ACCUMULATES,
    ADAM,
    ADAMW,
    BIASES_APART,
    DECAY,
    GROWING,
    LOOSE,
    MOMENTUM,
    OWN_ADAM,
    SCALER,
    SGD,
    TIGHT,
    TIGHT_VALUE,
    inf,
)

FROM_DATA = (Event(1, "tiny"), Event(3, "huge"), Event(5, "zero"))

TRAINING = [
    Scenario("sgd", "plain training with SGD", SGD, "mlp"),
    Scenario("adam", "plain training with Adam", ADAM, "relu"),
    Scenario("exact_sgd", "plain training where every operation is exact", SGD),
    Scenario("nesterov", "Nesterov momentum with weight decay", replace(MOMENTUM, nesterov=True, weight_decay=0.1)),
    Scenario("adamw_groups", "AdamW with two parameter groups", replace(ADAMW, groups=BIASES_APART), "mlp"),
    Scenario("tiny_updates", "updates that only fp32 masters keep", replace(SGD, lr=2**-12), requires=("masters",)),
    Scenario("strong_decay", "weight decay that half weights can show", replace(ADAMW, weight_decay=8.0), "mlp",
             requires=("no_masters",)),
    Scenario("stochastic_rounding", "updates that only stochastic rounding keeps", replace(ADAM, lr=2**-14), "llama",
             requires=("stochastic",)),
    Scenario(
        "underflow",
        "gradients that fp16 would flush to zero without scaling",
        replace(SGD, lr=2.0**21),
        scaling=Scaling(initial=2.0**20),
        gain=2.0**-24,
        **SCALER,
    ),
    Scenario("half_init", "a model made in the framework's init context", replace(SGD, lr=2**-12), half_init=True),
    Scenario("drift", "a free run that really learns", MOMENTUM, "mlp", 200, free_after=2),
]  # fmt: skip

SCALER_LIFE = [
    Scenario("growth", "the scale grows, twice", SGD, steps=6, scaling=GROWING, **SCALER),
    Scenario("growth_adam", "the scale grows under Adam on a real model", ADAM, "mlp", scaling=GROWING, **SCALER),
    Scenario("growth_groups", "the scale grows with two parameter groups", replace(SGD, groups=BIASES_APART),
             steps=5, scaling=Scaling(interval=3), **SCALER),
    Scenario("backoff", "back-off, recovery and growth", SGD, steps=7, scaling=Scaling(interval=3), events=inf(2),
             **SCALER),
    Scenario("inf", "an infinite loss on one rank", ADAMW, events=inf(2)),
    Scenario("nan", "a NaN loss on one rank", MOMENTUM, events=(Event(2, "nan", rank=0),)),
    Scenario("one_element", "one gradient element overflows on one rank: the first, then the last", SGD, steps=5,
             events=(Event(2, "element"), Event(4, "element", rank=0, column=-1))),
    Scenario("negative_element", "one gradient element overflows downwards", SGD,
             events=(Event(2, "element", column=1),)),
    Scenario("overflow_first", "an overflow on the very first step", ADAMW, events=inf(1)),
    Scenario("overflow_first_fused_sgd", "the same with fused SGD, whose momentum is made on that step",
             replace(MOMENTUM, kernel="fused"), events=inf(1), poison_memory=True),
    Scenario("overflow_twice", "two overflows in a row", ADAM, steps=5, events=inf(2, 3)),
    Scenario("overflow_after_growth", "an overflow right after a growth, early or late", SGD, steps=9,
             scaling=GROWING, events=inf(4, 7), **SCALER),
    Scenario("hysteresis", "the first overflow keeps the scale, until a growth restores that", SGD, steps=11,
             scaling=Scaling(interval=3, hysteresis=2), events=inf(1, 3, 4, 9), **SCALER),
    Scenario("hysteresis_refilled", "each clean step restores the hysteresis", SGD, steps=6,
             scaling=Scaling(hysteresis=2, refill_hysteresis=True), events=inf(1, 3, 4), **SCALER),
    Scenario("floor", "overflows drive the scale to its floor", SGD, steps=6,
             scaling=Scaling(initial=16.0, floor=4.0), events=inf(2, 3, 5), **SCALER),
    Scenario("static_scale", "a fixed scale, which still skips", SGD, steps=5,
             scaling=Scaling(mode="static", interval=2), events=inf(2), **SCALER),
    Scenario("scaler_off", "fp16 with the scaler disabled", SGD, scaling=Scaling(mode="off"), **SCALER),
    Scenario("data_overflow", "one weight, fed tiny, ordinary, huge and zero batches", SGD, "one_weight", 6,
             events=FROM_DATA),
    Scenario("data_overflow_accumulated", "the same over two micro-batches", SGD, "one_weight", 6, 2,
             events=FROM_DATA, **ACCUMULATES),
]  # fmt: skip

ACCUMULATION = [
    *(Scenario(f"accumulate_{n}", f"{n} micro-batches to a step", SGD, accumulation=n, **ACCUMULATES)
      for n in (2, 3, 4)),
    Scenario("accumulate_adam", "4 micro-batches under Adam on a real model", ADAM, "mlp", 3, 4, **ACCUMULATES),
    *(
        Scenario(f"accumulate_{n}_overflow_{where}", f"the {where} of {n} micro-batches overflows", SGD, steps=3,
                 accumulation=n, events=(Event(2, "inf", micro),), wide=n != 3, **ACCUMULATES)
        for n in (2, 3, 4)
        for where, micro in (("first", 0), ("middle", 1), ("last", -1))
        if (n, where) != (2, "middle")
    ),
    Scenario("accumulate_element", "one element overflows in the first micro-batch", SGD, steps=3, accumulation=2,
             events=(Event(2, "element", 0),), **ACCUMULATES),
]  # fmt: skip

CLIPPING = [
    Scenario("clip_active", "clipping by norm", SGD, "mlp", clip_norm=TIGHT),
    Scenario("clip_inactive", "a norm limit that is never reached", SGD, clip_norm=LOOSE),
    Scenario("clip_groups", "one norm over two parameter groups", replace(SGD, groups=BIASES_APART), clip_norm=TIGHT),
    Scenario("clip_accumulated", "clipping after accumulation", SGD, accumulation=2, clip_norm=TIGHT, **ACCUMULATES),
    Scenario("clip_growth_overflow", "clipping by norm on growth and overflow steps", SGD, steps=6, scaling=GROWING,
             clip_norm=TIGHT, events=inf(4)),
    Scenario("clip_value", "clipping by value", SGD, clip_value=TIGHT_VALUE),
    Scenario("clip_value_growth_overflow", "clipping by value must not hide an overflow", SGD, steps=6,
             scaling=GROWING, clip_value=TIGHT_VALUE, events=(Event(4, "element"),)),
]  # fmt: skip

SCHEDULERS = [
    Scenario("scheduler", "a decaying learning rate, with accumulation", SGD, accumulation=2, schedule=DECAY),
    Scenario("scheduler_skip", "a scheduler across a skipped step", ADAM, schedule=DECAY, events=inf(2)),
    Scenario("scheduler_skip_fused", "the same with fused AdamW, which skips inside its kernel",
             replace(ADAMW, kernel="fused"), schedule=DECAY, events=inf(2)),
]  # fmt: skip

RESUME = [
    Scenario("resume_adam", "resume with Adam's state and a scheduler", ADAMW, schedule=DECAY, save_after=2),
    Scenario("resume_mid_window", "resume between two growths", MOMENTUM, steps=7, scaling=Scaling(interval=3),
             save_after=5, **SCALER),
    Scenario("resume_after_overflow", "resume just after an overflow", ADAM, steps=6, scaling=GROWING, events=inf(2),
             save_after=2),
    Scenario("resume_hysteresis", "resume with half of the hysteresis used", SGD, steps=5,
             scaling=Scaling(hysteresis=2), events=inf(2, 4), save_after=3, **SCALER),
]  # fmt: skip

MODEL_SHAPES = [
    Scenario("batchnorm", "a convolution with BatchNorm", MOMENTUM, "convolution", 3),
    Scenario("transformer", "a small transformer with embeddings", ADAMW, "transformer", 3),
    Scenario("llama", "a Llama-style decoder with rotary positions", ADAMW, "llama", 2),
    Scenario("llama_long", "the same with two blocks, at 1,024 tokens", ADAMW, "long_llama", 2, wide=True),
    Scenario("experts", "a mixture of experts, routed by top-k", ADAMW, "experts", 2),
    Scenario("dropout", "dropout, with other masks for each micro-batch", SGD, "dropout", 2, 2),
    Scenario("tied_weights", "an output layer that shares the embedding", SGD, "tied", 3, 2),
    Scenario("reused_module", "a module that runs twice", SGD, "reused", 3),
    Scenario("frozen", "frozen parameters, under weight decay", ADAMW, "frozen", 3),
    Scenario("unused", "parameters that get no gradient", MOMENTUM, "unused", 3, unused_parameters=True),
    Scenario("recompute", "activation checkpointing", SGD, "recomputed", 3, 2),
    Scenario("recompute_reentrant", "reentrant activation checkpointing", SGD, "recomputed_reentrant", 3, 2),
    Scenario("buffers", "integer and fp32 buffers", SGD, "buffered", 3),
    Scenario("small_buckets", "tensors larger than a communication bucket", SGD, "wide", 3, 2, bucket=500),
]

OWN_KERNEL = [
    Scenario("own_adam", "the framework's own Adam kernel", replace(OWN_ADAM, groups=BIASES_APART), "mlp"),
    Scenario("own_adam_coupled", "the same with Adam's coupled decay", replace(OWN_ADAM, kind="adam")),
    Scenario("own_adam_overflow", "the same through overflows and growth", OWN_ADAM, steps=7, scaling=GROWING,
             events=(Event(1, "inf"), Event(3, "element"))),
    Scenario("own_adam_clip", "the same with accumulation and clipping", OWN_ADAM, accumulation=4, clip_norm=TIGHT),
    Scenario("own_adam_resume", "the same across a checkpoint", OWN_ADAM, steps=5, scaling=GROWING, save_after=2),
]  # fmt: skip

FP8: dict[str, Any] = {"requires": ("fp8",)}
IN_FP8 = [
    Scenario("fp8_sgd", "plain training in fp8", SGD, "aligned_mlp", **FP8),
    Scenario("fp8_adam", "fp8 under Adam, on a model with ReLUs", ADAM, "aligned_relu", **FP8),
    Scenario("fp8_small_gradients", "gradients that fp8 would flush to zero without their scale",
             replace(SGD, lr=2.0**17), "aligned_mlp", 2, gain=2.0**-20, **FP8),
    Scenario("fp8_ranges", "inputs whose size jumps up, and then down", MOMENTUM, "aligned_swinging", 3, **FP8),
    Scenario("fp8_accumulate", "fp8 over 4 micro-batches", SGD, "aligned_mlp", 3, 4, **ACCUMULATES, **FP8),
    Scenario("fp8_clip", "fp8 with clipping by norm", SGD, "aligned_mlp", 2, clip_norm=TIGHT, **FP8),
    Scenario("fp8_decoder", "a decoder whose last layer stays out of fp8", ADAMW, "aligned_decoder", 2, **FP8),
    Scenario("fp8_recompute", "the same under activation checkpointing", ADAMW, "aligned_recomputed", 2, 2, **FP8),
    Scenario("fp8_resume", "fp8 across a checkpoint", ADAMW, "aligned_mlp", schedule=DECAY, save_after=2, **FP8),
    Scenario("fp8_drift", "a free run in fp8", MOMENTUM, "aligned_mlp", 200, free_after=2, **FP8),
]  # fmt: skip


def _optimizer_grid() -> list[Scenario]:
    """Return the set-up of PyTorch's test_grad_scaling_autocast, for each optimizer setting and kernel."""
    sgd, adam = Optim(kind="sgd", lr=2**-5), Optim(kind="adam", lr=2**-5)
    decay = {"weight_decay": 0.1}
    rows: dict[str, Optim] = {
        "sgd": sgd,
        "sgd_momentum": replace(sgd, momentum=0.9),
        "sgd_dampened": replace(sgd, momentum=0.9, dampening=0.5),
        "sgd_nesterov": replace(sgd, momentum=0.9, nesterov=True, weight_decay=0.1),
        "sgd_maximize": replace(sgd, maximize=True, weight_decay=0.1),
    }
    for name, base in (("adam", adam), ("adamw", replace(adam, kind="adamw"))):
        variants: dict[str, dict[str, Any]] = {
            "": {},
            "_decay": decay,
            "_maximize": {"maximize": True, **decay},
            "_amsgrad": {"amsgrad": True, "betas": (0.9, 0.5), **decay},
        }
        rows |= {name + suffix: replace(base, **settings) for suffix, settings in variants.items()}
    quick = {
        "sgd_maximize_fused",
        "adam_amsgrad_foreach",
        "adamw_decay_fused_pickled",
        "adam_maximize_default",
    }
    grid = []
    for (row, optimizer), kernel, pickled in product(rows.items(), ("default", "foreach", "fused"), (False, True)):
        name = f"{row}_{kernel}{'_pickled' if pickled else ''}"
        grid.append(
            Scenario(
                f"optim_{name}",
                "two linear layers, growth on every clean step, an inf at the third",
                replace(optimizer, kernel=kernel),  # type: ignore[arg-type]
                "two_linears",
                scaling=Scaling(initial=128.0, interval=1, pickled=pickled),
                events=inf(3),
                requires=("scaler",) if pickled else (),
                wide=name not in quick,
                subject="optimizer",
            )
        )
    return grid


SCENARIOS = (
    *TRAINING,
    *SCALER_LIFE,
    *ACCUMULATION,
    *CLIPPING,
    *SCHEDULERS,
    *RESUME,
    *MODEL_SHAPES,
    *OWN_KERNEL,
    *IN_FP8,
    *PRACTICES,
    *_optimizer_grid(),
)

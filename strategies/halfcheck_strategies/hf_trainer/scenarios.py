"""The Trainer's own scenarios: models of transformers that compute their loss themselves, and its settings."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from halfcheck import FactorValue, Group, Optim, Scenario
from halfcheck_strategies.common import offers, scaled
from halfcheck_strategies.common.offers import SGD

# The Trainer's own AdamW has the weights that decay in its first group.
DECAYED = Group(("*proj.weight", "*embed_tokens.weight", "lm_head.weight"), (("weight_decay", 0.1),))
ADAMW = Optim(kind="adamw", lr=2**-7, groups=(DECAYED,))
CAUSAL = (
    *("mistral", "qwen2", "gemma", "gemma2", "phi", "phi3", "starcoder2", "olmo", "granite", "mixtral"),
    *("gpt_neox", "gpt2", "gptj", "bloom", "falcon", "opt"),
)
OTHER_HEADS = (
    *("t5_seq2seq", "bart_seq2seq", "bert_masked"),
    *("bert_classification", "llama_classification", "t5_classification", "vit_classification"),
    *("bert_tagging", "llama_tagging", "bert_answering", "bert_choice"),
)
QUICK_HEADS = ("gpt_neox", "bert_classification")
SETTINGS: dict[str, dict[str, Any]] = {
    "tokens_across_devices": {"average_tokens_across_devices": True},
    "tokens_by_device": {"average_tokens_across_devices": False},
    "find_unused": {"ddp_find_unused_parameters": True},
    "sync_each_batch": {"accelerator_config": "sync_each_batch"},
    "tokens_seen": {"include_num_input_tokens_seen": True},
}

# For each shared model that has one, a model of transformers with the same trait, and the options that it needs.
ALIKE: dict[str, tuple[str, dict[str, Any]]] = {
    "ledger": ("hf_padded", {}),
    "frozen": ("hf_frozen_embedding", {}),
    "recomputed_reentrant": ("hf_padded", {"reentrant": True}),
    "tied": ("hf_gemma", {}),
    "lora": ("hf_lora", {"reentrant": False}),
}
LOSSES: dict[str, dict[str, Any]] = {
    "model_loss": {},
    "model_loss.function": {"loss": "function"},
    "model_loss.subclass": {"loss": "subclass", "counts_targets": False},
}


def own_values(under_ddp: bool) -> Iterator[FactorValue]:
    """Yield the Trainer's own losses, schedule and settings as values of factors."""
    for name, options in LOSSES.items():
        yield FactorValue("loss", name, partial(_with_model_loss, options))
    yield offers.own_schedule()
    for value in offers.setting_values(SETTINGS):
        if value.name != "find_unused":
            yield value
        elif under_ddp:
            yield offers.unless(value, scaled.hides_weights_from_ddp)


def _with_model_loss(options: dict[str, Any], scenario: Scenario) -> Scenario | None:
    if scenario.workload not in ALIKE:
        return None
    workload, more = ALIKE[scenario.workload]
    return replace(scenario, workload=workload, model_loss=True).with_options(**options, **more)


def _scenario(
    name: str, about: str, workload: str, *, optimizer: Optim = SGD, wide: bool = False, **options: Any
) -> Scenario:
    """Return a scenario of two steps on the workload `hf_<workload>`, whose model computes its own loss."""
    return Scenario(
        name,
        about,
        optimizer,
        workload=f"hf_{workload}",
        steps=2,
        accumulation=4,
        model_loss=True,
        wide=wide,
        options=tuple(options.items()),
    )


def offered() -> Iterator[Scenario]:
    yield from _counting_targets()
    yield from _practices()
    yield from _heads()
    yield from offers.schedulers()
    yield from _settings()


def _counting_targets() -> Iterator[Scenario]:
    padded = _scenario("trainer_tokens", "a Llama whose micro-batches have different numbers of targets", "padded")
    yield padded
    yield replace(padded, name="trainer_tokens_short_window", about="the same, with a short last window", epoch=6)
    yield replace(
        padded, name="trainer_tokens_evaluation", about="the same, with evaluation", needs=("evaluation",), wide=True
    )
    yield replace(padded, name="trainer_tokens_single", about="the same, without accumulation", accumulation=1)
    yield _scenario("trainer_tokens_unmasked", "labels that are the inputs, so that the first is no target", "unmasked")
    about = "the same for GPT-2, whose class is not named like the other causal models"
    yield _scenario("trainer_tokens_unmasked_gpt2", about, "unmasked_gpt2")
    yield _scenario(
        "trainer_own_loss",
        "a subclass whose compute_loss returns a mean",
        "llama",
        loss="subclass",
        counts_targets=False,
    )
    yield _scenario("trainer_loss_function", "a compute_loss_func that divides by the count", "padded", loss="function")


def _practices() -> Iterator[Scenario]:
    yield _scenario(
        "trainer_optimizer",
        "the Trainer's own AdamW, with its two groups",
        "padded",
        optimizer=ADAMW,
        own_optimizer=True,
    )
    yield _scenario(
        "trainer_frozen_embedding",
        "reentrant checkpointing behind a frozen embedding",
        "frozen_embedding",
        reentrant=True,
    )
    balanced = _scenario("trainer_router_loss", "a Mixtral that adds its routers' balancing loss", "balanced")
    yield replace(balanced, accumulation=2, unused_parameters=True)
    adamw = replace(ADAMW, groups=())
    yield _scenario(
        "trainer_lora",
        "PEFT's LoRA on a frozen half model, with checkpointing",
        "lora",
        optimizer=adamw,
        reentrant=False,
    )
    yield _scenario(
        "trainer_lora_reentrant",
        "the same with reentrant checkpointing",
        "lora",
        optimizer=adamw,
        wide=True,
        reentrant=True,
    )


def _heads() -> Iterator[Scenario]:
    for head in (*CAUSAL, *OTHER_HEADS):
        about = f"a tiny {head.replace('_', ' ')} model"
        scenario = _scenario(f"head_{head}", about, head, wide=head not in QUICK_HEADS, non_causal=head in OTHER_HEADS)
        yield replace(scenario, unused_parameters=True)


def _settings() -> Iterator[Scenario]:
    for name, row in SETTINGS.items():
        yield _scenario(f"setting_{name}", str(row), "padded", wide=True, settings=tuple(row.items()))
    smoothing = (("label_smoothing_factor", 0.25),)
    yield _scenario("setting_label_smoothing", "label_smoothing_factor", "smoothed", wide=True, settings=smoothing)

"""Tiny models of transformers' own classes, with each kind of head. They compute their loss themselves."""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from typing import Any

import torch

from halfcheck.errors import Unavailable
from halfcheck.spec.case import Case
from halfcheck.suite.adapter.task import Workload
from halfcheck.suite.catalog.workloads.language import IGNORED, uneven_lengths
from halfcheck.suite.old_transformers import hide_unsupported_kernels

Batch = dict[str, torch.Tensor]
VOCABULARY, ROWS, LENGTH, CLASSES = 37, 2, 12, 2
PAD, END, FIRST_WORD = 0, 1, 3
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": END, "bos_token_id": 2, "use_cache": False}
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
GROUPED = SIZES | {"num_key_value_heads": 1, "head_dim": 8}
GPT = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": LENGTH}
BART = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")}
# A GPU draws this dropout inside its attention kernel, where it cannot be taped.
ATTENTION_DROPOUT = ("attention_dropout", "attention_probs_dropout_prob", "attn_pdrop", "dropout_rate")
FAMILIES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "gemma", "gemma2", "phi3", "starcoder2", "olmo", "granite"), GROUPED),
    **dict.fromkeys(("bert", "phi"), SIZES),
    "gpt_neox": SIZES | {"rotary_pct": 0.5},
    "gpt2": GPT,
    "gptj": GPT | {"rotary_dim": 4},
    "bloom": {"hidden_size": 16, "n_layer": 1, "n_head": 2},
    "falcon": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    "opt": SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 16, "max_position_embeddings": LENGTH},
    "mixtral": GROUPED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": PAD},
    "bart": BART | {"d_model": 16, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "max_position_embeddings": LENGTH},
    "vit": SIZES | {"image_size": 4, "patch_size": 2, "num_channels": 1},
}


def _text(*shape: int) -> torch.Tensor:
    tokens = torch.randint(FIRST_WORD, VOCABULARY, (ROWS, *shape, LENGTH))
    tokens[..., -1] = END  # encoder-decoders classify at this token
    return tokens


def _padded(length: int) -> Batch:
    """Return a padded batch. Its first token is no target, so that shifting the labels keeps their count."""
    tokens, mask = _text(), (torch.arange(LENGTH) < length).repeat(ROWS, 1)
    labels = tokens.masked_fill(~mask, IGNORED)
    labels[:, 0] = IGNORED
    return {"input_ids": tokens.masked_fill(~mask, PAD), "attention_mask": mask.long(), "labels": labels}


def _unmasked(_: int) -> Batch:
    tokens = _text()
    return {"input_ids": tokens, "labels": tokens.clone()}


def _labelled(classes: int, *shape: int) -> Callable[[int], Batch]:
    return lambda _: {"input_ids": _text(), "labels": torch.randint(classes, (ROWS, *shape))}


def _spans(_: int) -> Batch:
    starts, ends = torch.randint(LENGTH, (2, ROWS))
    return {"input_ids": _text(), "start_positions": starts, "end_positions": ends}


def _choices(_: int) -> Batch:
    return {"input_ids": _text(CLASSES), "labels": torch.randint(CLASSES, (ROWS,))}


def _images(_: int) -> Batch:
    return {"pixel_values": torch.randn(ROWS, 1, 4, 4), "labels": torch.randint(CLASSES, (ROWS,))}


def _freeze_embedding(model: Any, _: Case) -> Any:
    model.get_input_embeddings().requires_grad_(False)
    return model


def _balance_experts(model: Any, _: Case) -> Any:
    """Turn on the balancing loss, and add an expert: that loss is constant while every token goes to all."""
    model.config.update({"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5})
    return type(model)(model.config)


def _add_lora(model: Any, case: Case) -> Any:
    import peft
    import torch.distributed.tensor  # noqa: F401  # PEFT counts on transformers to have, and older ones have not

    for weight in model.parameters():  # as from_pretrained does with a dtype, which leaves the buffers alone
        weight.data = weight.data.to(case.dtype)
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


@dataclass(frozen=True)
class Tiny:
    """The recipe for a workload with a tiny model of transformers."""

    family: str
    head: str
    """The part of its class's name that follows AutoModelFor."""
    batch: Callable[[int], Batch]
    """Makes a micro-batch, with this many tokens in a row if it pads."""
    change: Callable[[Any, Case], Any] = lambda model, _: model
    smoothing: float = 0.0
    sizes: tuple[tuple[str, int], ...] = ()
    """Those that differ from the family's."""

    def __call__(self, case: Case) -> Workload:
        def batches() -> Iterator[Batch]:
            return map(self.batch, cycle(uneven_lengths(LENGTH)))

        return Workload(self.change(self.model(), case), batches(), self._loss)

    def model(self) -> Any:
        hide_unsupported_kernels()
        import transformers

        transformers.logging.set_verbosity_error()
        sizes = FAMILIES[self.family] | dict(self.sizes)
        config = transformers.AutoConfig.for_model(self.family, **TOKENS, **sizes, num_labels=CLASSES)
        config.update({key: 0.0 for key in ATTENTION_DROPOUT if hasattr(config, key)})
        return getattr(transformers, f"AutoModelFor{self.head}").from_config(config).train()

    def _loss(self, model: Any, batch: Batch) -> torch.Tensor:
        output = model(**batch)
        if not self.smoothing:
            return output.loss
        logits, labels = output.logits[:, :-1].flatten(0, 1).float(), batch["labels"][:, 1:].flatten()
        return torch.nn.functional.cross_entropy(logits, labels, label_smoothing=self.smoothing)


def _full(_: int) -> Batch:
    return _padded(LENGTH)


CAUSAL = [family for family in FAMILIES if family not in ("bert", "t5", "bart", "vit")]
WORKLOADS = {
    "hf_padded": Tiny("llama", "CausalLM", _padded),
    "hf_unmasked": Tiny("llama", "CausalLM", _unmasked),
    "hf_unmasked_gpt2": Tiny("gpt2", "CausalLM", _unmasked),
    "hf_smoothed": Tiny("llama", "CausalLM", _full, smoothing=0.25),
    "hf_frozen_embedding": Tiny("llama", "CausalLM", _full, _freeze_embedding),
    "hf_balanced": Tiny("mixtral", "CausalLM", _padded, _balance_experts),
    "hf_two_heads": Tiny("llama", "CausalLM", _full, sizes=(("num_key_value_heads", 2),)),
    "hf_lora": Tiny("llama", "CausalLM", _full, _add_lora),
    # Equal counts of targets make all objectives the same, whichever a head takes part in.
    **{f"hf_{family}": Tiny(family, "CausalLM", _full) for family in CAUSAL},
    **{
        f"hf_{x}_classification": Tiny(x, "SequenceClassification", _labelled(CLASSES)) for x in ("bert", "llama", "t5")
    },
    **{f"hf_{x}_tagging": Tiny(x, "TokenClassification", _labelled(CLASSES, LENGTH)) for x in ("bert", "llama")},
    **{f"hf_{x}_seq2seq": Tiny(x, "Seq2SeqLM", _labelled(VOCABULARY, LENGTH)) for x in ("t5", "bart")},
    "hf_bert_masked": Tiny("bert", "MaskedLM", _labelled(VOCABULARY, LENGTH)),
    "hf_bert_answering": Tiny("bert", "QuestionAnswering", _spans),
    "hf_bert_choice": Tiny("bert", "MultipleChoice", _choices),
    "hf_vit_classification": Tiny("vit", "ImageClassification", _images),
}


@cache
def prepare(name: str) -> None:
    """Import a model's code, which takes seconds."""
    if WORKLOADS[name].change is _add_lora:
        if not importlib.util.find_spec("peft"):
            raise Unavailable("LoRA on a transformers model needs PEFT: pip install peft")
        importlib.import_module("peft")
    with torch.device("meta"):
        WORKLOADS[name].model()

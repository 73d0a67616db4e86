"""Counts the memory of halfcheck's own replay for large Llamas, on the meta device, where tensors take none.

A count leaves out the allocator's waste, the kernels' workspaces and the CUDA context.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.loss.loss_utils import ForCausalLMLoss

from halfcheck.replay import logits, segments
from halfcheck.replay.noise import Noise, Rounding
from halfcheck.replay.replay import Replay
from halfcheck.replay.weights import ReplayWeights
from halfcheck.tape.recorder import Recorder
from halfcheck.tape.tape import Tape, needed

sys.path.append(str(Path(__file__).parents[2]))
from tests.support.peak import PeakMemory

GIB = 2**30
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
RANKS = 8


def attention_as_on_a_gpu(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, **_):
    """Choose a kernel as CUDA does. In fp32 only the memory-efficient one is fused."""
    aten = torch.ops.aten
    if query.dtype == torch.float32:
        return aten._scaled_dot_product_efficient_attention(query, key, value, None, True, 0, is_causal, scale=scale)[0]
    return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)[0]


class Pass:
    """One forward pass of a bf16 Llama."""

    def __init__(self, shape: dict, rows: int, length: int) -> None:
        config = LlamaConfig(vocab_size=128_256, num_attention_heads=32, num_key_value_heads=8, **shape)
        with torch.device("meta"):
            self.model = LlamaForCausalLM(config).bfloat16()
            self.tokens = torch.zeros(rows, length, dtype=torch.long)
            self.angles = (torch.empty(1, length, config.head_dim, dtype=torch.bfloat16),) * 2
        self.weights = dict(self.model.named_parameters())

    def loss(self, call: Callable = lambda layer, x: layer(x)) -> torch.Tensor:
        x = self.model.model.embed_tokens(self.tokens)
        for layer in self.model.model.layers:
            x = call(partial(layer, attention_mask=None, position_embeddings=self.angles), x)
        scores = self.model.lm_head(self.model.model.norm(x))
        return ForCausalLMLoss(scores, self.tokens, self.model.vocab_size)

    def own_peak(self) -> float:
        """Return the GiB of the script's own pass with activation checkpointing, without weights and gradients."""
        for weight in self.weights.values():
            weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
        with PeakMemory() as peak:
            self.loss(partial(checkpoint, use_reentrant=False, preserve_rng_state=False)).backward()
        return peak.most / GIB

    def tape(self) -> Tape:
        recorder = Recorder()
        names = {recorder.new_value(weight): name for name, weight in self.weights.items()}
        with recorder:
            result = self.loss()
        loss = recorder.values[id(result)]
        return logits.in_chunks(Tape(needed(recorder.operators, [loss]), names, {}, loss, {}, {}, {}, 0, False, False))

    def replay_peak(self) -> float:
        """Return the GiB of the largest kind of replay, with the weights that it widens and their gradients."""
        tape, peaks = self.tape(), []
        print(f"  the estimate before a replay: {sum(segments.least_memory(tape)) / GIB:.1f} GiB")
        for noise in (None, Noise("plain"), Noise("last", real_kernels=True)):
            weights = ReplayWeights(self.weights, self.weights, lambda *_: None)
            with PeakMemory() as peak:
                Replay(tape, weights, noise and Rounding(noise, torch.bfloat16)).backward(1.0)
            peaks.append(peak.most / GIB)
        print("  the exact replay and two kinds of noise sample:", ", ".join(f"{peak:.1f} GiB" for peak in peaks))
        return max(peaks)


def one_gpu() -> None:
    print("A 1B Llama on 8 x 2,048 tokens")
    run = Pass(LLAMA_1B, 8, 2048)
    replay, own = run.replay_peak(), run.own_peak()
    print(f"  the script's own pass: {own:.1f} GiB; the replay takes {replay / own:.2f}x that")


def sharded() -> None:
    print(f"An 8B Llama under FSDP2 on {RANKS} ranks, with 1 x 4,096 tokens each")
    run = Pass(LLAMA_8B, 1, 4096)
    count = sum(weight.numel() for weight in run.weights.values())
    outside_layers = count - sum(weight.numel() for weight in run.model.model.layers.parameters())
    layer = (count - outside_layers) // len(run.model.model.layers)
    state = 16 * count / RANKS / GIB  # masters, gradients and Adam's two moments, in fp32
    # The root and two layers are gathered in bf16, and the root's gradient is reduced in fp32.
    gathered = (2 * (outside_layers + 2 * layer) + (2 + 4) * outside_layers) / GIB
    copy = 2 * count / RANKS / GIB  # this rank's slice of each gathered weight
    largest = 2 * max(weight.numel() for weight in run.weights.values()) / GIB  # the replay gathers one at a time
    replay, own = run.replay_peak(), run.own_peak()
    print(f"  training: {state:.1f} GiB of state, {copy:.1f} copied, {gathered:.1f} gathered, {own:.1f} for the pass")
    print(f"  judging: {state:.1f} GiB of state, {copy:.1f} copied, {largest:.1f} gathered, {replay:.1f} to replay")
    print(f"  the peak of a rank: {state + copy + max(gathered + own, largest + replay):.1f} GiB")


F.scaled_dot_product_attention = attention_as_on_a_gpu
one_gpu()
sharded()

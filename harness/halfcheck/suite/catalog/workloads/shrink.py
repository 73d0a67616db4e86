"""Makes the config of a transformers model small, and keeps its architecture."""

import math
import re
from collections.abc import Callable
from typing import Any

from torch import nn

Settings = dict[str, Any]
VOCABULARY, HEAD, WIDTH, NARROWEST = 512, 32, 128, 16
MANY = 16  # of experts or heads: all that stay of more than these are made narrower still
WINDOW = 16  # tokens: fewer than a row has, so that a sliding window takes effect
INNER_WIDTHS = re.compile(
    r"intermediate_size|ffn_dim|ffn_hidden_size|n_inner|d_inner|d_ff|ff_dim|dff|lora_rank|embed_proj_dim|lru_width"
    r"|time_step_rank|dt_rank|moe_latent_size|attention_hidden_size"
)
KEY_VALUE_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "kv_n_heads")
# The heads of a state-space layer, which together have to be as wide as that layer.
SCAN_HEADS = ("mamba_n_heads", "n_mamba_heads", "mamba_num_heads", "mamba_d_ssm")
SECTIONS = ("attn_config", "ffn_config")  # where some families keep a part of their settings
LAYER_NUMBERS = re.compile(r"(layers|layer_indices|layer_ids|_idxs)$")


def shrunk(config: Any, on_meta: Callable[[Any], nn.Module], narrow: bool) -> Any:
    """Return a config with few layers and a small vocabulary. If `narrow`, the hidden size and the heads shrink too."""
    whole = config.to_dict()
    own = _flat(whole)
    layers = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    hidden = config.attribute_map.get("hidden_size", "hidden_size")
    heads = config.attribute_map.get("num_attention_heads", "num_attention_heads")
    small = own | _vocabulary(own) | _fewer_layers(own, layers, on_meta(config))
    if narrow:
        small |= _fewer_heads(own, hidden, heads)
    factor = min(small[hidden], 2 * WIDTH) / own[hidden]
    crowded = any(type(x) is int and x > MANY for key, x in own.items() if key.endswith("experts"))
    small |= {key: _scaled(x, 0 if crowded else factor) for key, x in small.items() if INNER_WIDTHS.search(key)}
    small |= {key: WINDOW for key in ("sliding_window", "window_size") if (own.get(key) or 0) > WINDOW}
    changed = {key: x for key, x in small.items() if x != own.get(key)}
    sections = {name: {key: changed.get(key, x) for key, x in each.items()} for name, each in _sections(whole).items()}
    kept = {key: x for key, x in small.items() if key in whole or key not in own}
    kept.pop("quantization_config", None)
    return type(config).from_dict(kept | sections)


def changes(config: Any, small: Any) -> list[str]:
    """Return a phrase for each size that differs."""
    old, new = _flat(config.to_dict()), _flat(small.to_dict())
    sizes = (key for key, x in old.items() if type(x) is int and new.get(key, x) != x and not key.endswith("_id"))
    return [f"{key} {old[key]} to {new[key]}" for key in sizes]


def _sections(whole: Settings) -> dict[str, Settings]:
    return {name: whole[name] for name in SECTIONS if isinstance(whole.get(name), dict)}


def _flat(whole: Settings) -> Settings:
    return {key: x for section in _sections(whole).values() for key, x in section.items()} | whole


def _vocabulary(own: Settings) -> Settings:
    sizes = {key: min(x, VOCABULARY) for key, x in own.items() if "vocab_size" in key and type(x) is int}

    def within(token: Any) -> Any:
        if isinstance(token, list):
            return [within(each) for each in token]
        return min(token, VOCABULARY - 1) if token else token

    return sizes | {key: within(x) for key, x in own.items() if key.endswith("_token_id")}


def _fewer_layers(own: Settings, key: str, model: nn.Module) -> Settings:
    """Keep the first layers, up to the last that is of a new kind, and at least two."""
    count = next(len(x) for x in model.modules() if isinstance(x, nn.ModuleList)) if key not in own else own[key]
    each_layer = {name: x for name, x in own.items() if isinstance(x, list | tuple | str) and len(x) == count}
    each_layer = {name: x for name, x in each_layer.items() if not isinstance(x, str) or name.endswith("pattern")}
    numbers = {name: x for name, x in own.items() if LAYER_NUMBERS.search(name) and isinstance(x, list)}
    numbers = {name: x for name, x in numbers.items() if len(set(x)) == len(x) and all(type(at) is int for at in x)}
    each_layer = {name: x for name, x in each_layer.items() if name not in numbers}
    stacks = [x for x in model.modules() if isinstance(x, nn.ModuleList) and len(x) == count][:1]
    kinds = [
        repr([[x[at] for x in each_layer.values()], [_parts(stack[at]) for stack in stacks]]) for at in range(count)
    ]
    kept = min(count, max(2, 1 + max(map(kinds.index, kinds))))
    small: Settings = {name: x[:kept] for name, x in each_layer.items()}
    small |= {name: [at for at in x if at < kept] for name, x in numbers.items()}
    if own.get("per_layer_config"):
        small["per_layer_config"] = {at: x for at, x in own["per_layer_config"].items() if int(at) < kept}
    if key in own:
        small[key] = kept
    return small


def _parts(layer: nn.Module) -> list[tuple[str, str]]:
    return [(name, type(module).__name__) for name, module in layer.named_modules()]


def _fewer_heads(own: Settings, hidden: str, heads: str) -> Settings:
    if not own.get(heads):  # no attention
        small = {hidden: min(own[hidden], WIDTH)}
        if "num_heads" in own:
            small |= {"num_heads": own["num_heads"] * small[hidden] // own[hidden], "n_groups": 1}
        return small
    shared = [key for key in KEY_VALUE_HEADS if own.get(key)]
    group = own[heads] // own[shared[0]] if shared else 1
    count = min(own[heads], group * max(1, 4 // group))
    old_head = own.get("head_dim") or own[hidden] // own[heads]
    head = min(old_head, HEAD if count <= MANY else HEAD // 4)
    head = head if _rotary_allows(own, head) else old_head
    # Unless a config states the size of a head, that is the hidden size over the heads.
    share = 8 * max(1, WIDTH // 8 // count) if own.get("head_dim") or own.get("qk_rope_head_dim") else head
    small = {heads: count, hidden: min(own[hidden], count * share)}
    small |= dict.fromkeys(shared, count // group)
    if own.get("head_dim"):
        small["head_dim"] = head
    small |= {key: own[key] * head // old_head for key in ("rotary_dim", "query_pre_attn_scalar") if own.get(key)}
    scans = [key for key in SCAN_HEADS if own.get(key)]
    small |= {key: 1 for key in ("n_groups", "mamba_n_groups") if scans and key in own}
    return small | {key: max(1, own[key] * small[hidden] // own[hidden]) for key in scans}


def _rotary_allows(own: Settings, head: int) -> bool:
    """Tell whether the rotary settings also hold for heads of this size."""
    rotary = own.get("rope_parameters") or own.get("rope_scaling") or {}
    share = rotary.get("partial_rotary_factor") or own.get("partial_rotary_factor") or own.get("rotary_pct") or 1
    each_frequency = any(isinstance(x, list) for x in rotary.values())
    return not (each_frequency or int(head * share) % 2 or own.get("qk_rope_head_dim"))


def _scaled(width: Any, factor: float) -> Any:
    if isinstance(width, list):
        return [_scaled(each, factor) for each in width]
    if type(width) is not int or width <= 0:
        return width
    return min(width, max(1, math.ceil(width * factor / NARROWEST)) * NARROWEST)

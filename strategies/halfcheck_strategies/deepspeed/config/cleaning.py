"""Brings a config to one spelling, and takes out whatever would write to a path or a service."""

import difflib
import json
from contextlib import suppress
from typing import Any

from halfcheck import BadInput
from halfcheck_strategies.deepspeed.config.reading import Flat, section, show, without

ZERO = "zero_optimization"
OUTPUTS = (
    "tensorboard",
    "wandb",
    "comet",
    "csv_monitor",
    "monitor_config",
    "flops_profiler",
    "autotuning",
    "nebula",
    "datastates_ckpt",
    "checkpoint.writer",
    f"{ZERO}.offload_optimizer.nvme_path",
    f"{ZERO}.offload_param.nvme_path",
)
# Both keys work only in a set-up that a case does not have. Neither bears on what a step computes.
OUT_OF_REACH = {
    "deterministic_mode": "it needs an NVIDIA GPU and a cuBLAS setting",
    "checkpoint.load_universal": "the resume scenarios load DeepSpeed's ordinary checkpoints",
}
OLD_OFFLOAD = {
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
    "cpu_offload_params": "offload_param",
}
SECTIONS = ("fp16", "bf16", ZERO, "optimizer", "scheduler", "torch_autocast", "data_types")
SCALARS = (
    "gradient_clipping",
    "gradient_accumulation_steps",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "communication_data_type",
)
LENIENT = ("fp16.", "bf16.", f"{ZERO}.")
"""In these sections DeepSpeed converts "16" and "true", and takes "auto" for its default."""


def clean(flat: Flat) -> tuple[Flat, Flat, list[str]]:
    """Return the cleaned config, the entries that were taken out of it, and a line for each kind of change."""
    flat, renamed = _modernize(flat)
    for name in (*SECTIONS, "optimizer.params", "scheduler.params"):
        if flat.get(name, {}) != {}:
            raise BadInput(f"{name} is {show(flat[name])}; it must be a section in braces")
    flat = {key: _unquote(value) if key.startswith(LENIENT) else value for key, value in flat.items()}
    off = [name for name in OUTPUTS if without(flat, name) != flat]
    untried = {key: why for key, why in OUT_OF_REACH.items() if flat.get(key)}
    kept = flat
    for name in (*off, *untried):
        kept = without(kept, name)
    notes = []
    if renamed:
        notes.append(f"older names: {', '.join(renamed)}")
    if off:
        notes.append(f"switched off, so that nothing is written there: {', '.join(off)}")
    notes += [f"switched off, and so not tested: {key}, since {why}" for key, why in untried.items()]
    taken_out = {key: flat[key] for key in flat.keys() - kept.keys()}
    return kept, taken_out, notes + _misspelt(kept)


def _modernize(flat: Flat) -> tuple[Flat, list[str]]:
    """Return the config with older keys under their present names, and a line for each."""
    flat = dict(flat)
    renamed = []
    if old := section(flat, "bfloat16"):
        if section(flat, "bf16"):
            raise BadInput("bfloat16 is the older name of bf16, and both are there; keep bf16")
        flat = without(without(flat, "bfloat16"), "bf16") | {f"bf16.{key}": old[key] for key in old}
        renamed.append("bfloat16 is read as bf16")
    if isinstance(flat.get(ZERO), bool):
        stage = int(flat.pop(ZERO))
        flat[f"{ZERO}.stage"] = stage
        if stage and "allgather_size" in flat:
            flat[f"{ZERO}.allgather_bucket_size"] = flat.pop("allgather_size")
        renamed.append(f"{ZERO}: {show(bool(stage))} is read as stage {stage}")
    for key, new in OLD_OFFLOAD.items():
        value = _unquote(flat.pop(f"{ZERO}.{key}", None))
        if value is None:
            continue
        if value not in (True, False):
            raise BadInput(f"{ZERO}.{key} is {show(value)}; it must be true or false")
        if section(flat, f"{ZERO}.{new}"):
            raise BadInput(f"{ZERO}.{key} is the older form of {new}, and both are there; keep {new}")
        if value:
            flat = without(flat, f"{ZERO}.{new}") | {f"{ZERO}.{new}.device": "cpu"}
        renamed.append(f"{key} is read as {new}")
    return flat, renamed


def _unquote(value: Any) -> Any:
    """Turn a string such as "16" or "true" into its value, as DeepSpeed does."""
    if isinstance(value, str):
        with suppress(ValueError):
            parsed = json.loads(value.lower())
            if isinstance(parsed, int | float):
                return int(parsed) if isinstance(parsed, float) and parsed.is_integer() else parsed
    return value


def _misspelt(flat: Flat) -> list[str]:
    """Return a note for each unknown top-level key that is close to a known one."""
    known = (*SECTIONS, *SCALARS)
    names = dict.fromkeys(key.partition(".")[0] for key in flat)
    notes = []
    for name in names:
        if name not in known and (near := difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.85)):
            notes.append(f'DeepSpeed ignores the key "{name}"; did you mean {near[0]}?')
    return notes

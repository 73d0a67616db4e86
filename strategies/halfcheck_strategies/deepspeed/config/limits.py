"""Refuses a config with a DeepSpeed feature that the judge cannot model."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from halfcheck import BadInput
from halfcheck_strategies.deepspeed.config.cleaning import ZERO
from halfcheck_strategies.deepspeed.config.reading import Flat, show


def _on(value: Any) -> bool:
    return bool(value) and value != "auto"


def _several(value: Any) -> bool:
    return value not in (None, "auto", -1, 0, 1, "0", "1")


def _present(value: Any) -> bool:
    return value is not None


# Each row has a pattern for keys, a test of whether their value turns the feature on, and the feature's name.
UNSUPPORTED: list[tuple[str, Callable[[Any], bool], str]] = [
    ("tensor_parallel.*tp_size", _several, "tensor parallelism"),
    ("pipeline.stages", _several, "pipeline parallelism"),
    ("*pipeline_parallel_size", _several, "pipeline parallelism"),
    ("sequence_parallel_size", _several, "sequence parallelism"),
    ("expert_parallel.enabled", _on, "expert parallelism"),
    (f"{ZERO}.offload_*.device", lambda value: value == "nvme", "offload to NVMe"),
    (f"{ZERO}.offload_optimizer.ratio", lambda value: value not in (1, "auto"), "partial offload"),
    (f"{ZERO}.offload_optimizer.super_offload", _on, "SuperOffload"),
    (f"{ZERO}.zero_quantized_*", _on, "quantized communication"),
    (f"{ZERO}.zero_hpz_partition_size", _several, "hierarchical partitioning"),
    (f"{ZERO}.mics_shard_size", _several, "MiCS"),
    (f"{ZERO}.zenflow*", _present, "ZenFlow"),
    (f"{ZERO}.reflow*", _present, "Reflow"),
    ("*16_master_weights_and_grads", _on, "training without fp32 masters"),
    ("bf16.bf16_optimizer_states", _on, "optimizer state in half precision"),
    ("data_types.keep_in_fp32_modules", _on, "keeping chosen modules in fp32"),
    ("gradient_allreduce_op", lambda value: str(value).lower() == "sum", "summing gradients over ranks"),
    ("managed_gradient_accumulation", lambda value: not value, "accumulation that the caller manages"),
    ("amp.enabled", _on, "Apex AMP"),
    ("compile.deepcompile", _on, "DeepCompile"),
    ("hybrid_engine.enabled", _on, "the hybrid engine"),
    ("elasticity.enabled", _on, "elastic training"),
    ("data_efficiency.enabled", _on, "data sampling and routing"),
    ("curriculum_learning.enabled", _on, "curriculum learning"),
    ("progressive_layer_drop.enabled", _on, "layer dropping"),
    ("compression_training.*enabled", _on, "compression"),
    ("quantize_training.enabled", _on, "quantization"),
    ("quantization.*enabled", _on, "FP8 or INT8 quantization"),
    ("weight_quantization.*", _on, "quantization"),
]


def require_supported(flat: Flat) -> None:
    for pattern, applies, feature in UNSUPPORTED:
        for key, value in flat.items():
            if fnmatchcase(key, pattern) and applies(value):
                raise BadInput(
                    f"{key} is {show(value)}, and halfcheck cannot judge {feature}. "
                    "Take it out of a copy of the file to check the rest"
                )

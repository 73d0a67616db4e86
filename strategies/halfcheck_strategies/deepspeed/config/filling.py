"""Writes the config that one case runs: the file, with "auto" filled and the scenario's overrides in."""

from typing import Any

from torch import nn

from halfcheck import BadInput, Optim, Scaling, Scenario
from halfcheck_strategies.deepspeed.config.cleaning import LENIENT, ZERO
from halfcheck_strategies.deepspeed.config.fitting import is_users
from halfcheck_strategies.deepspeed.config.reading import Flat, without
from halfcheck_strategies.deepspeed.config.settings import ACCUMULATION, AUTO, MICRO, TOTAL, Settings

BUILT_IN_HIDDEN = 8  # small enough for stage 3 to release the matrices of the built-in models
BY_HIDDEN = {
    f"{ZERO}.reduce_bucket_size": "hidden size^2",
    f"{ZERO}.stage3_prefetch_bucket_size": "0.9 x hidden size^2",
    f"{ZERO}.stage3_param_persistence_threshold": "10 x hidden size",
}
CYCLES_MOMENTUM = ("OneCycle", "OneCycleLR", "CyclicLR")


def hidden_size(scenario: Scenario, model: nn.Module) -> int:
    """Return the hidden size from which the Trainer derives bucket sizes, or a guess for a model without one."""
    if not is_users(scenario):
        return BUILT_IN_HIDDEN
    outer = next((module.config for module in model.modules() if hasattr(module, "config")), None)
    for config in (outer, getattr(outer, "text_config", None)):
        if size := getattr(config, "hidden_size", None) or max(getattr(config, "hidden_sizes", ()), default=0):
            return size
    largest = max(model.parameters(), key=lambda weight: weight.numel())
    return min(largest.shape[:2], default=1)


def fill(settings: Settings, scenario: Scenario, precision: str, ranks: int, hidden: int) -> Flat:
    """Return the config to run, for a scenario that was fitted to these settings."""
    trainer = _trainer_values(settings, scenario, precision, hidden)
    flat = settings.flat | _batch_sizes(settings, scenario, ranks) | _overrides(settings, scenario, precision)
    if settings.scheduler and not scenario.schedule:
        flat = without(flat, "scheduler")
    for key in [key for key, value in flat.items() if value == AUTO]:
        if key in trainer:
            flat[key] = trainer[key]
        elif key.startswith(LENIENT):
            del flat[key]
        elif key.startswith(("optimizer.", "scheduler.", "torch_autocast.")) or "." not in key:
            raise BadInput(f'{key} is "auto", which Hugging Face\'s Trainer does not fill; give it a value')
    return flat


def _trainer_values(settings: Settings, scenario: Scenario, precision: str, hidden: int) -> Flat:
    """Return the value that Hugging Face's Trainer gives each key that may be "auto"."""
    optimizer = scenario.optimizer
    values: Flat = {
        "fp16.enabled": precision == "fp16" and not settings.autocast,
        "bf16.enabled": precision == "bf16" and not settings.autocast,
        "amp.enabled": False,
        "gradient_clipping": scenario.clip_norm or 0.0,
        "optimizer.params.lr": optimizer.lr,
        "optimizer.params.betas": list(optimizer.betas),
        "optimizer.params.eps": optimizer.eps,
        "optimizer.params.weight_decay": optimizer.weight_decay,
        "scheduler.params.warmup_min_lr": 0,
        "scheduler.params.warmup_max_lr": optimizer.lr,
        "scheduler.params.warmup_num_steps": 1,
        "scheduler.params.total_num_steps": scenario.steps,
        f"{ZERO}.reduce_bucket_size": hidden**2,
    }
    if settings.stage == 3:
        values[f"{ZERO}.stage3_prefetch_bucket_size"] = int(0.9 * hidden**2)
        values[f"{ZERO}.stage3_param_persistence_threshold"] = 10 * hidden
    return values


def _batch_sizes(settings: Settings, scenario: Scenario, ranks: int) -> Flat:
    """Return batch sizes that agree with the scenario's accumulation and the number of ranks."""
    batches = scenario.accumulation * ranks
    micro = settings.micro or max(1, (settings.total or 0) // batches)
    sizes = {TOTAL: micro * batches, MICRO: micro, ACCUMULATION: scenario.accumulation}
    found = {key: size for key, size in sizes.items() if key in settings.flat}
    if scenario.accumulation != settings.accumulation_on(ranks):  # DeepSpeed would derive another number
        found[ACCUMULATION] = scenario.accumulation
    return found


def _overrides(settings: Settings, scenario: Scenario, precision: str) -> Flat:
    """Return the keys that must differ from the file for the scenario to run as it is defined."""
    found: Flat = {}
    if settings.clipping not in (None, scenario.clip_norm or 0):
        found["gradient_clipping"] = scenario.clip_norm or 0.0
    if precision == "fp16" and not settings.autocast:
        found |= _changed("fp16", _scaler_keys(settings.scaling), _scaler_keys(scenario.scaling))
    if settings.optimizer:
        ours = scenario.optimizer.arguments()
        written = Optim(**{"lr": scenario.optimizer.lr, **settings.optimizer}).arguments()
        autos = {key: ours[key] for key in ours if settings.flat.get(f"optimizer.params.{key}") == AUTO}
        found |= _changed("optimizer.params", written | autos, ours)
    elif settings.stage:
        found["zero_allow_untested_optimizer"] = True  # as the Trainer does when it brings the optimizer
    if settings.scheduler in CYCLES_MOMENTUM:  # the judge holds the betas fixed
        found["scheduler.params.cycle_momentum"] = False
    if scenario.workload == "convolution" and precision != "fp32" and not settings.autocast:
        # Newer releases leave buffers in fp32 unless told, and BatchNorm rejects those beside half weights.
        found["data_types.buffer_dtype"] = precision
    if scenario.bucket:
        gather_key = "stage3_prefetch_bucket_size" if settings.stage == 3 else "allgather_bucket_size"
        found[f"{ZERO}.reduce_bucket_size"] = scenario.bucket
        found[f"{ZERO}.{gather_key}"] = scenario.bucket
    return found


def _scaler_keys(scaling: Scaling) -> dict[str, Any]:
    if scaling.mode == "static":
        return {"loss_scale": scaling.initial}
    return {
        "initial_scale_power": int(scaling.initial).bit_length() - 1,
        "loss_scale_window": scaling.interval,
        "hysteresis": scaling.hysteresis,
        "consecutive_hysteresis": scaling.refill_hysteresis,
        "min_loss_scale": int(scaling.floor or 1),
    }


def _changed(name: str, before: dict[str, Any], after: dict[str, Any]) -> Flat:
    return {f"{name}.{key}": value for key, value in after.items() if value != before[key]}

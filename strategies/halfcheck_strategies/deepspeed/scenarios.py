"""DeepSpeed's own scenarios: its other ways to be called, its Muon and schedulers, and its settings."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from packaging.version import Version

from halfcheck import Optim, Scenario
from halfcheck_strategies.common import offers
from halfcheck_strategies.common.offers import SGD, TWO_GROUPS
from halfcheck_strategies.deepspeed.startup import VERSION, deepspeed

ZERO = "zero_optimization"
MUON = Optim(kind="muon", kernel="own", lr=2**-3, momentum=0.95, nesterov=True)
CALLS = {
    "several_backwards": "three backward calls for one step, with no accumulation in the config",
    "accumulate_by_hand": "accumulation by set_gradient_accumulation_boundary",
    "plain_backward": "loss.backward() in place of engine.backward(loss), under accumulation",
}
# Each key, with the value that is not its default and the stages that read it.
SETTINGS: dict[str, tuple[Any, tuple[int, ...]]] = {
    "prescale_gradients": (True, (0,)),
    "gradient_predivide_factor": (4.0, (0, 1, 2, 3)),
    "communication_data_type": ("fp32", (0, 1, 2, 3)),
    "data_types.grad_accum_dtype": ("fp32", (2, 3)),
    f"{ZERO}.overlap_comm": (True, (1, 2)),
    f"{ZERO}.reduce_scatter": (False, (1, 2, 3)),
    f"{ZERO}.contiguous_gradients": (False, (1, 2, 3)),
    f"{ZERO}.allgather_partitions": (False, (1, 2)),
    f"{ZERO}.use_multi_rank_bucket_allreduce": (False, (1, 2)),
    f"{ZERO}.round_robin_gradients": (True, (1, 2)),
    f"{ZERO}.ignore_unused_parameters": (False, (1, 2)),
    f"{ZERO}.sub_group_size": (1000, (3,)),
    f"{ZERO}.stage3_max_live_parameters": (1, (3,)),
    f"{ZERO}.stage3_max_reuse_distance": (1, (3,)),
    f"{ZERO}.stage3_param_persistence_threshold": (100_000, (3,)),
    f"{ZERO}.stage3_use_all_reduce_for_fetch_params": (True, (3,)),
}


def offered(stage: int, has_muon: bool) -> Iterator[Scenario]:
    for name, about in CALLS.items():
        if name != "plain_backward" or (stage and Version("0.18.3") <= VERSION):
            yield Scenario(name, about, SGD, steps=2, accumulation=3, options=(("calling", name),))
    yield Scenario(
        "load_module",
        "new processes load with load_module_only",
        replace(TWO_GROUPS, groups=()),
        workload="mlp",
        save_after=2,
        load="weights",
        options=(("module_only", True),),
    )
    yield from offers.schedulers(lag=1)  # their first step takes them to position 0
    if has_muon and Version("0.18.9" if stage == 3 else "0.17.6") <= VERSION:
        muon = Scenario("own_muon", "DeepSpeed's Muon", MUON, workload="matrices", steps=3, accumulation=2)
        yield muon
        yield replace(muon, name="own_muon_clip", about="the same, with a limit that no gradient reaches", clip_norm=1)
    for scenario in offers.settings(_setting_rows(stage)):
        # overlap_comm stays out of the wide grid, since on a GPU it is what puts a second stream to work.
        yield replace(scenario, wide=scenario.name != "setting_overlap_comm")


def _setting_rows(stage: int) -> dict[str, dict[str, Any]]:
    """Return, under a short name, the config keys to set for each setting that this stage reads."""
    rows = {}
    for key, (value, stages) in SETTINGS.items():
        if stage in stages:
            rows[key.rpartition(".")[2]] = {key: value}
    if stage == 3:  # the only stage that overlaps by default
        rows["overlap_comm"] = {f"{ZERO}.overlap_comm": False}
    if stage > 1:  # DeepSpeed refuses to predivide together with reduce_scatter
        rows["gradient_predivide_factor"][f"{ZERO}.reduce_scatter"] = False
    return rows


def with_own(scenario: Scenario, config: dict[str, Any]) -> dict[str, Any]:
    """Write into the config what one of DeepSpeed's own scenarios sets, and return the config."""
    settings = offers.chosen(scenario)
    optimizer = scenario.optimizer
    if scenario.option("calling") in ("several_backwards", "accumulate_by_hand"):
        settings["gradient_accumulation_steps"] = 1
    if optimizer.kind == "muon" and optimizer.kernel == "own":
        settings["optimizer"] = {"type": "Muon", "params": {"lr": optimizer.lr, "momentum": optimizer.momentum}}
        settings[f"{ZERO}.reduce_scatter"] = False  # which its documentation asks for
    if kind := scenario.option("scheduler"):
        settings["scheduler"] = _scheduler(kind, optimizer)
    for key, value in settings.items():
        section, _, last = key.rpartition(".")
        target = config.setdefault(section, {}) if section else config
        target[last] = value
    return config


def _scheduler(kind: str, optimizer: Optim) -> dict[str, Any]:
    params: dict[str, Any] = {"warmup_num_steps": offers.WARMUP_STEPS, "warmup_type": "linear"}
    peaks = {"warmup_max_lr": [settings.lr for settings, _ in optimizer.split(["bias", "weight"])]}
    if kind == "decay":
        return {"type": "WarmupDecayLR", "params": params | peaks | {"total_num_steps": offers.TOTAL_STEPS}}
    return {"type": "WarmupLR", "params": params if _takes_the_optimizers_rates() else params | peaks}


def _takes_the_optimizers_rates() -> bool:
    """Tell whether WarmupLR warms up to the optimizer's rates. Older releases warm up to a fixed default."""
    return inspect.signature(deepspeed.runtime.lr_schedules.WarmupLR).parameters["warmup_max_lr"].default is None

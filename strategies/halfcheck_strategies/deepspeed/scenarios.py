"""DeepSpeed's own scenarios: its other ways to be called, its Muon and schedulers, and its settings."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from packaging.version import Version

from halfcheck import FactorValue, Optim, Scenario
from halfcheck.suite.catalog import factors
from halfcheck_strategies.common import offers
from halfcheck_strategies.common.offers import SGD, TWO_GROUPS
from halfcheck_strategies.deepspeed.startup import VERSION, deepspeed

ZERO = "zero_optimization"
UNDER = "deepspeed"  # the option that holds settings for the config, apart from those of a framework around it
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
    for name in _ways_to_call(stage):
        yield Scenario(name, CALLS[name], SGD, steps=2, accumulation=3, options=(("calling", name),))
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
    if has_muon and _release_has_muon(stage):
        muon = Scenario("own_muon", "DeepSpeed's Muon", MUON, workload="matrices", steps=3, accumulation=2)
        yield muon
        yield replace(muon, name="own_muon_clip", about="the same, with a limit that no gradient reaches", clip_norm=1)
    for scenario in offers.settings(_setting_rows(stage), UNDER):
        # overlap_comm stays out of the wide grid, since on a GPU it is what puts a second stream to work.
        yield replace(scenario, wide=scenario.name != "setting_overlap_comm")


def own_values(stage: int, has_muon: bool) -> Iterator[FactorValue]:
    """Yield the values of factors that only an adapter which drives the engine itself can carry out."""
    yield from map(offers.calling, _ways_to_call(stage))
    yield offers.own_schedule(lag=1)
    yield FactorValue("checkpoint", "resume.weights.module", _loading_the_module)
    if has_muon and _release_has_muon(stage):
        yield FactorValue("optimizer", "own_muon", _with_muon)


def setting_values(stage: int) -> list[FactorValue]:
    return offers.setting_values(_setting_rows(stage), UNDER)


def refuses(scenario: Scenario, offloads: bool) -> str | None:
    optimizer = scenario.optimizer
    if optimizer.is_own_muon and (optimizer.groups or (scenario.schedule and not scenario.option("scheduler"))):
        return "DeepSpeed makes its Muon from the config, with groups and a scheduler of its own"
    if scenario.load == "other_ranks" and optimizer.kind not in ("adam", "adamw"):
        return "a universal checkpoint takes only Adam's state"
    if offloads and scenario.unused_parameters and f"{ZERO}.ignore_unused_parameters" in offers.chosen(scenario, UNDER):
        return "offload without ignore_unused_parameters is meant to raise for an unused weight"
    return None


def _ways_to_call(stage: int) -> list[str]:
    return [name for name in CALLS if name != "plain_backward" or (stage and Version("0.18.3") <= VERSION)]


def _release_has_muon(stage: int) -> bool:
    return Version("0.18.9" if stage == 3 else "0.17.6") <= VERSION


def _loading_the_module(scenario: Scenario) -> Scenario | None:
    loading = factors.loading_weights(scenario)
    return loading and loading.with_options(module_only=True)


def _with_muon(scenario: Scenario) -> Scenario | None:
    return replace(scenario, optimizer=MUON, workload="matrices") if scenario.workload == "ledger" else None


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
    settings = offers.chosen(scenario, UNDER)
    optimizer = scenario.optimizer
    if scenario.option("calling") in ("several_backwards", "accumulate_by_hand"):
        settings["gradient_accumulation_steps"] = 1
    if optimizer.is_own_muon:
        params = {"lr": optimizer.lr, "momentum": optimizer.momentum, "weight_decay": optimizer.weight_decay}
        settings["optimizer"] = {"type": "Muon", "params": params}
        settings[f"{ZERO}.reduce_scatter"] = False  # which its documentation asks for
    if kind := scenario.option("scheduler"):
        settings["scheduler"] = _scheduler(kind, optimizer)
    return with_settings(settings, config)


def with_settings(settings: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Write settings with dotted keys into the config, and return it."""
    for key, value in settings.items():
        section, _, last = key.rpartition(".")
        target = config.setdefault(section, {}) if section else config
        target[last] = value
    return config


def _scheduler(kind: str, optimizer: Optim) -> dict[str, Any]:
    params: dict[str, Any] = {"warmup_num_steps": offers.WARMUP_STEPS, "warmup_type": "linear"}
    peaks = {"warmup_max_lr": [*(dict(group.settings)["lr"] for group in optimizer.groups), optimizer.lr]}
    if kind == "decay":
        return {"type": "WarmupDecayLR", "params": params | peaks | {"total_num_steps": offers.TOTAL_STEPS}}
    return {"type": "WarmupLR", "params": params if _takes_the_optimizers_rates() else params | peaks}


def _takes_the_optimizers_rates() -> bool:
    """Tell whether WarmupLR warms up to the optimizer's rates. Older releases warm up to a fixed default."""
    return inspect.signature(deepspeed.runtime.lr_schedules.WarmupLR).parameters["warmup_max_lr"].default is None

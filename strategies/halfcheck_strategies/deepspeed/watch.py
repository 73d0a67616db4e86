"""What `halfcheck run` knows about DeepSpeed."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.runtime.lr_schedules import WarmupLR
from packaging.version import Version

from halfcheck import Engine, Framework, Optim, Promise, Watch
from halfcheck_strategies.deepspeed import state


class DeepSpeedWatcher(Framework):
    """DeepSpeed's engine holds the gradients itself, and promises the mean over the accumulation steps."""

    packages = ("deepspeed",)
    plumbing = (
        "deepspeed.utils",
        "deepspeed.runtime.base_optimizer",
        "deepspeed.runtime.bf16_optimizer",
        "deepspeed.runtime.engine",
        "deepspeed.runtime.fp16",
        "deepspeed.runtime.pipe",
        "deepspeed.runtime.utils",
        "deepspeed.runtime.zero",
    )

    def attach(self, watch: Watch, module: Any) -> None:
        self._watch = watch
        self._engines: dict[Any, state.Fp16Scaler | None] = {}
        self._loaded: dict[Any, list[str]] = {}  # for each engine with a checkpoint, the weights that differ from it
        self._wrapped: set[type] = set()
        self._peak_rates: weakref.WeakKeyDictionary[Any, list[float]] = weakref.WeakKeyDictionary()

        def backward(original: Callable[..., Any], engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
            divides = args[1] if len(args) > 1 else kwargs.get("scale_wrt_gas", True)
            with watch.promising(_promise_of_mean(engine) if divides else Promise(by="DeepSpeed", weight=1)):
                return original(engine, loss, *args, **kwargs)

        def step(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
            with watch.stepping(state.inner_optimizer(engine), lambda: not engine.was_step_applied()):
                return original(engine, *args, **kwargs)

        watch.wrap(module.DeepSpeedEngine, "load_checkpoint", self._load_checkpoint)
        watch.wrap(module.DeepSpeedEngine, "__init__", self._init_engine)
        watch.wrap(module.DeepSpeedEngine, "backward", backward)
        watch.wrap(module.DeepSpeedEngine, "_take_model_step", step)
        watch.wrap(WarmupLR, "__init__", self._init_warmup)

    def is_transient(self, weight: torch.Tensor) -> bool:
        return hasattr(weight, "ds_id")

    def engine(self, optimizer: torch.optim.Optimizer) -> Engine | None:
        engine = next((each for each in self._engines if state.inner_optimizer(each) is optimizer), None)
        if engine is None:
            return None
        scaler = self._engines[engine]
        clip_norm = engine.gradient_clipping() or None
        if scaler and scaler.is_forcing_growth:
            clip_norm = None
        return Engine(
            masters=state.masters(engine),
            promise=replace(
                _promise_of_mean(engine),
                hint="The backward pass was not started by engine.backward",
                tags=("direct_backward",),
            ),
            scaler=state.grad_scaler(engine) or scaler,
            clip_norm=clip_norm,
            grad_norm=lambda: _grad_norm(engine),
            loaded=engine in self._loaded,
            not_loaded=self._loaded.get(engine, []),
            peak_rates=self._peak_rates.get(optimizer, []),
        )

    def settings(self, optimizer: Any, group: dict[str, Any]) -> Optim | None:
        if type(optimizer) not in (FusedAdam, DeepSpeedCPUAdam) or not group["bias_correction"]:
            return None
        kind: Any = "adamw" if optimizer.adam_w_mode else "adam"
        return Optim(kind=kind, kernel="own", **{key: group[key] for key in ("lr", "betas", "eps", "weight_decay")})

    def state(self, optimizer: torch.optim.Optimizer, master: torch.Tensor) -> Mapping[str, Any] | None:
        return state.optimizer_state(optimizer, master) if isinstance(optimizer, FusedAdam) else None

    def gradient_factor(self, optimizer: torch.optim.Optimizer, kwargs: dict[str, Any]) -> float | None:
        return kwargs.get("grad_scale") if isinstance(optimizer, DeepSpeedCPUAdam) else None

    def orthogonalizes(self, optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
        return type(optimizer).__module__.startswith("deepspeed.") and bool(group.get("use_muon"))

    def _init_engine(self, original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> None:
        watch = self._watch
        model = kwargs["model"] if "model" in kwargs else args[1]
        buffers = {name: x for name, x in model.named_buffers() if x.dtype == torch.float32}
        original(engine, *args, **kwargs)
        if engine.optimizer is None or not isinstance(state.inner_optimizer(engine), torch.optim.Optimizer):
            return  # the engine trains nothing, as with a frozen teacher model
        if beyond := next(_beyond_following(engine), None):
            watch.cannot_follow(f"DeepSpeed is set up for {beyond}, which halfcheck cannot follow")
        watch.saw(*_names(engine))
        for name, now in model.named_buffers():
            if name in buffers and not torch.equal(buffers[name].to(now.device), now.float()):
                watch.rounded(name, now)
        self._engines[engine] = state.Fp16Scaler(engine) if engine.fp16_enabled() else None
        # Fabric steps the wrapper without the engine.
        if engine.optimizer is not state.inner_optimizer(engine) and type(engine.optimizer) not in self._wrapped:
            self._wrapped.add(type(engine.optimizer))
            watch.wrap(type(engine.optimizer), "step", self._step_wrapper)

    def _load_checkpoint(self, original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(engine, *args, **kwargs)
        path = result[0]
        if not path:  # there was no checkpoint, as on the first run of a script that resumes if it can
            return result
        self._loaded[engine] = []
        # ZeRO-3 has no working weights of its own, from which a load that did nothing would show.
        if engine in self._engines and engine.zero_optimization_stage() == 3:
            self._loaded[engine] = list(state.not_loaded(engine, Path(path).parent))
        return result

    def _step_wrapper(self, original: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        with self._watch.stepping(wrapper.optimizer):
            return original(wrapper, *args, **kwargs)

    def _init_warmup(
        self, original: Callable[..., Any], scheduler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        rates = [group["lr"] for group in optimizer.param_groups]
        original(scheduler, optimizer, *args, **kwargs)
        # Given no peak, WarmupLR is to take each group's rate from the optimizer. Older releases had a default.
        given = len(args) > 1 or kwargs.get("warmup_max_lr") is not None
        if not given and not any(scheduler.min_lrs) and scheduler.max_lrs[0] == rates[0]:
            self._peak_rates[scheduler.optimizer] = rates


def _grad_norm(engine: Any) -> float | None:
    norm = engine.get_global_grad_norm()
    return None if norm is None else float(norm)


def _promise_of_mean(engine: Any) -> Promise:
    return Promise(by="DeepSpeed", weight=1 / engine.gradient_accumulation_steps())


def _names(engine: Any) -> tuple[str, str, str | None]:
    """Return the name that the suite has for such an engine, the words for it, and its half precision."""
    stage = int(engine.zero_optimization_stage())
    name = state.strategy_name(stage, autocast=False)
    words = f"DeepSpeed ZeRO-{stage}" if stage else "DeepSpeed at stage 0"
    if engine.zero_use_cpu_optimizer():
        name += "_offload"
        words += " with offload"
    if _uses_torch_autocast(engine):
        return state.strategy_name(stage, autocast=True), f"{words} in torch_autocast mode", None
    if engine.fp16_enabled():
        return name, words, "fp16"
    return name, words, "bf16" if engine.bfloat16_enabled() else None


def _uses_torch_autocast(engine: Any) -> bool:
    if Version(deepspeed.__version__).release < (0, 18) and not hasattr(engine, "torch_autocast_enabled"):
        return False  # the release is older than that mode
    return engine.torch_autocast_enabled()


def _beyond_following(engine: Any) -> Iterator[str]:
    """Yield the features of an engine that halfcheck cannot follow."""
    # These are the documented keys of the config file. A release that lacks a key lacks its feature.
    zero = dict(engine._config.zero_config)
    features = {
        "NVMe offload": engine.zero_optimization_stage() == 3 and engine.optimizer.swap_optimizer,
        "ZenFlow": zero.get("zenflow") is not None,
        "MiCS": zero.get("mics_shard_size", -1) > 0,
        "quantized communication": zero["zero_quantized_weights"] or zero["zero_quantized_gradients"],
    }
    return (name for name, is_on in features.items() if is_on)

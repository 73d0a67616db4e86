"""What `halfcheck run` knows about Megatron-Core's optimizers. Its layers and schedules need no plug-in."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch

from halfcheck import Engine, Framework, Promise, Shard, Watch


class MegatronWatcher(Framework):
    """Megatron moves each gradient out of `.grad` at once, and its wrapper of the optimizer clips and keeps masters."""

    packages = ("megatron-core",)

    def attach(self, watch: Watch, module: Any) -> None:
        self._watch = watch
        self._wrappers: dict[torch.optim.Optimizer, Any] = {}
        self._norms: dict[Any, float] = {}
        watch.wrap(module.MegatronOptimizer, "__init__", self._init)
        for wrapper in (module.MixedPrecisionOptimizer, module.FP32Optimizer, module.ChainedOptimizer):
            watch.wrap(wrapper, "step", self._step)

    def engine(self, optimizer: torch.optim.Optimizer) -> Engine | None:
        if (wrapper := self._wrappers.get(optimizer)) is None:
            return None
        return Engine(
            masters={master: [shard] for master, shard in _masters(wrapper)},
            promise=Promise(by="Megatron-Core", weight=1.0),  # its schedules divide each loss, which the tape shows
            clip_norm=wrapper.config.clip_grad or None,
            grad_norm=lambda: self._norms.get(wrapper),
        )

    def _init(self, original: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        config = wrapper.config
        if config.fp16 or getattr(config, "use_precision_aware_optimizer", False):
            self._watch.cannot_follow("Megatron-Core is set up for fp16 or for its precision-aware optimizer")
        self._watch.saw("megatron", "Megatron-Core", "bf16" if config.bf16 else None)
        if wrapper.optimizer is not None:
            self._wrappers[wrapper.optimizer] = wrapper

    def _step(self, original: Callable[..., Any], outer: Any, *args: Any, **kwargs: Any) -> Any:
        wrapper, *others = getattr(outer, "chained_optimizers", [outer])
        if others:
            self._watch.cannot_follow("Megatron-Core clips several optimizers by one norm, as it does for experts")
        with self._watch.stepping(wrapper.optimizer):
            result = original(outer, *args, **kwargs)
            if norm := result[1]:
                self._norms[wrapper] = float(norm)
        return result


def _masters(wrapper: Any) -> Iterator[tuple[torch.Tensor, Shard]]:
    """Yield each tensor that the optimizer updates on this rank, with the part of a weight that it is."""
    if hasattr(wrapper, "shard_fp32_groups"):  # the distributed optimizer
        masters = chain(*wrapper.shard_fp32_from_float16_groups, *wrapper.shard_fp32_groups)
        for master, weight in zip(
            masters, chain(*wrapper.model_float16_groups, *wrapper.model_fp32_groups), strict=True
        ):
            own = wrapper._get_model_param_range_map(weight)["param"]
            yield master, Shard(weight, weight.shape, start=own.start, offset=0, length=own.size)
        return
    copies = chain(*getattr(wrapper, "fp32_from_float16_groups", ()))
    halves = dict(zip(copies, chain(*getattr(wrapper, "float16_groups", ())), strict=True))
    for master in chain.from_iterable(group["params"] for group in wrapper.optimizer.param_groups):
        yield master, Shard.whole(halves.get(master, master), master.shape)

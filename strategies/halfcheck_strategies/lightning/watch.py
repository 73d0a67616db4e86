"""What `halfcheck run` knows about Lightning's Trainer, under either of its package names."""

import importlib
from collections.abc import Callable
from typing import Any

from halfcheck import Framework, Promise, Watch
from halfcheck_strategies.fabric.watch import PACKAGES, half_precision


class LightningWatcher(Framework):
    """Under automatic optimization, the Trainer promises to divide each loss by `accumulate_grad_batches`."""

    packages = PACKAGES
    plumbing = tuple(
        f"{package}.{part}"
        for package in ("lightning.pytorch", "pytorch_lightning")
        for part in ("core", "loops", "overrides", "plugins", "strategies")
    )

    def attach(self, watch: Watch, module: Any) -> None:
        loops = importlib.import_module(f"{module.__name__}.loops")

        # Not Trainer.fit, which ranks that are spawned never call.
        def run(original: Callable[..., Any], trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            name = "lightning" if model.automatic_optimization else "lightning_manual"
            watch.saw(name, "Lightning's Trainer", half_precision(trainer.precision_plugin))
            # A model may switch to manual optimization as late as in its `setup`, so this is read at each step.
            with watch.expecting_promise(
                "Lightning", lambda: trainer.optimizers if model.automatic_optimization else []
            ):
                return original(trainer, model, *args, **kwargs)

        def optimize(original: Callable[..., Any], loop: Any, *args: Any, **kwargs: Any) -> Any:
            # Lightning documents that an epoch's short last window is divided by the full count too.
            with watch.promising(Promise(by="Lightning", weight=1 / loop.trainer.accumulate_grad_batches)):
                return original(loop, *args, **kwargs)

        watch.wrap(module.Trainer, "_run", run)
        watch.wrap(loops._AutomaticOptimization, "run", optimize)

"""What `halfcheck run` knows about Hugging Face's Trainer."""

from collections.abc import Callable
from typing import Any

from halfcheck import Framework, Watch
from halfcheck_strategies.hf_trainer.promises import promise_for

# A subclass that overrides one of these may never come to the Trainer's own `training_step`.
LOOP_METHODS = ("training_step", "_inner_training_loop", "_run_epoch")


class ModelsWatcher(Framework):
    """Lists the versions of transformers and PEFT, which decide how a model computes, also without the Trainer."""

    packages = ("transformers", "peft")


class HfTrainerWatcher(Framework):
    """The Trainer promises the mean over a step's targets where it counts them, else over its micro-batches."""

    plumbing = ("transformers.trainer",)

    def attach(self, watch: Watch, module: Any) -> None:
        def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
            watch.saw("hf_trainer", "Hugging Face's Trainer", _precision(trainer.args))
            if any(_overrides(trainer, module.Trainer, name) for name in LOOP_METHODS):
                return original(trainer, *args, **kwargs)
            with watch.expecting_promise("the Trainer", lambda: [trainer.optimizer]):
                return original(trainer, *args, **kwargs)

        def step(original: Callable[..., Any], trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            count = args[0] if args else kwargs.get("num_items_in_batch")
            with watch.promising(promise_for(module.Trainer, trainer, inputs, count)):
                return original(trainer, model, inputs, *args, **kwargs)

        watch.wrap(module.Trainer, "train", train)
        watch.wrap(module.Trainer, "training_step", step)


def _precision(arguments: Any) -> str | None:
    if arguments.fp16:
        return "fp16"
    return "bf16" if arguments.bf16 else None


def _overrides(trainer: Any, stock: type, name: str) -> bool:
    """Tell whether a trainer has another method of this name than the stock Trainer."""
    return name in vars(trainer) or getattr(type(trainer), name, None) is not getattr(stock, name, None)

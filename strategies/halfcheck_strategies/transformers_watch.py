"""What `halfcheck run` knows about Hugging Face's Trainer."""

from collections.abc import Callable, Sized
from typing import Any

import transformers
from packaging.version import Version

from halfcheck import Framework, Promise, Watch

RELEASE = Version(transformers.__version__).release
# A subclass that overrides one of these may never come to the Trainer's own `training_step`.
LOOP_METHODS = ("training_step", "_inner_training_loop", "_run_epoch")
COUNT_IGNORED = "The Trainer leaves the dividing to the model, which ignores num_items_in_batch"
OWN_LOSS = "The Trainer leaves the dividing to your own loss function, which ignores num_items_in_batch"


class Models(Framework):
    """Lists the versions of transformers and PEFT, which decide how a model computes, also without the Trainer."""

    packages = ("transformers", "peft")


class Trainer(Framework):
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
            with watch.promising(_promise(module.Trainer, trainer, inputs, count)):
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


def _promise(stock: Any, trainer: Any, inputs: Any, count: Any) -> Promise:
    """Return the promise for one micro-batch. `count` is the number of targets in its step, if they were counted."""
    counts_targets = RELEASE >= (4, 46)
    has_loss_function = counts_targets and bool(trainer.compute_loss_func)
    has_own_loss = has_loss_function or type(trainer).compute_loss is not stock.compute_loss
    model = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
    has_stock_loss = not has_own_loss and type(model).__module__.startswith("transformers.")
    # A release that counts targets documents that it takes the mean of micro-batches where it hands on no count.
    hands_on_count = count is not None and (trainer.model_accepts_loss_kwargs or has_loss_function)
    labels = inputs.get("labels") if hasattr(inputs, "get") else None
    hint = ""
    tags: tuple[str, ...] = ()
    if hands_on_count:
        hint = OWN_LOSS if has_own_loss else COUNT_IGNORED
        tags = ("own_loss",) if has_own_loss else ("count_ignored",)
    return Promise(
        by="the Trainer",
        over_tokens=has_stock_loss and (hands_on_count or not counts_targets),
        count=None if count is None else float(count.flatten()[0] if hasattr(count, "flatten") else count),
        rows=len(labels) if isinstance(labels, Sized) else 0,
        across_ranks=count is not None and _counts_across_ranks(trainer.args),
        hint=hint,
        tags=tags,
    )


def _counts_across_ranks(arguments: Any) -> bool:
    if RELEASE < (4, 47):  # the setting may not exist yet
        return getattr(arguments, "average_tokens_across_devices", False)
    return arguments.average_tokens_across_devices

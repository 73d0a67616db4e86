"""What `halfcheck run` knows about Hugging Face's Trainer."""

from collections.abc import Callable, Sized
from typing import Any

from halfcheck import Framework, Promise, Watch

COUNT_IGNORED = "The Trainer leaves the dividing to the model, which ignores num_items_in_batch"
OWN_LOSS = "The Trainer leaves the dividing to your own loss function, which ignores num_items_in_batch"


class Models(Framework):
    """These packages decide how a model computes and which dtype its adapters have, also without the Trainer."""

    packages = ("transformers", "peft")


class Trainer(Framework):
    plumbing = ("transformers.trainer",)

    def attach(self, watch: Watch, module: Any) -> None:
        def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
            precision = "fp16" if trainer.args.fp16 else "bf16" if trainer.args.bf16 else None
            watch.saw("hf_trainer", "Hugging Face's Trainer", precision)
            return original(trainer, *args, **kwargs)

        def step(original: Callable[..., Any], trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            count = args[0] if args else kwargs.get("num_items_in_batch")
            with watch.promising(_promise(module.Trainer, trainer, inputs, count)):
                return original(trainer, model, inputs, *args, **kwargs)

        watch.wrap(module.Trainer, "train", train)
        watch.wrap(module.Trainer, "training_step", step)


def _promise(stock: Any, trainer: Any, inputs: Any, count: Any) -> Promise:
    own_loss = type(trainer).compute_loss is not stock.compute_loss or getattr(trainer, "compute_loss_func", None)
    model = getattr(trainer.model, "get_base_model", lambda: trainer.model)()
    # A release that counts targets documents that it takes the mean of micro-batches where it hands on no count.
    counts = hasattr(stock, "get_batch_samples")
    handed = count is not None and bool(trainer.model_accepts_loss_kwargs or trainer.compute_loss_func)
    labels = inputs.get("labels") if hasattr(inputs, "get") else None
    return Promise(
        by="the Trainer",
        over_tokens=not own_loss and type(model).__module__.startswith("transformers.") and (handed or not counts),
        count=None if count is None else float(count.flatten()[0] if hasattr(count, "flatten") else count),
        rows=len(labels) if isinstance(labels, Sized) else 0,
        across_ranks=count is not None and getattr(trainer.args, "average_tokens_across_devices", False),
        hint=(OWN_LOSS if own_loss else COUNT_IGNORED) if handed else "",
        tags=("own_loss" if own_loss else "count_ignored",) if handed else (),
    )

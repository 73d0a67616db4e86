"""What Hugging Face's Trainer promises about the weight of each loss. The adapters and the watcher both ask here."""

from collections.abc import Mapping, Sized
from typing import Any

import transformers
from packaging.version import Version

from halfcheck import Promise

RELEASE = Version(transformers.__version__).release
ACROSS_DEVICES = "average_tokens_across_devices"
COUNT_IGNORED = "The Trainer leaves the dividing to the model, which ignores num_items_in_batch"
OWN_LOSS = "The Trainer leaves the dividing to your own loss function, which ignores num_items_in_batch"

SAID_TO_BE_SCALED = "The Trainer leaves the dividing to the loss, since loss_is_scaled_for_ga is True"


def counts_across_ranks(settings: Mapping[str, Any]) -> bool:
    """Tell whether a Trainer counts the targets of all ranks. `settings` has some or all of its TrainingArguments."""
    if ACROSS_DEVICES in settings:
        return settings[ACROSS_DEVICES]
    if RELEASE < (4, 47):  # the setting may not exist yet
        return getattr(transformers.TrainingArguments, ACROSS_DEVICES, False)
    return getattr(transformers.TrainingArguments, ACROSS_DEVICES)


def promise_for(stock: Any, trainer: Any, inputs: Any, count: Any) -> Promise:
    """Return the promise for one micro-batch. `count` is the number of targets in its step, if they were counted."""
    counts_targets = RELEASE >= (4, 46)
    has_loss_function = counts_targets and bool(trainer.compute_loss_func)
    has_own_loss = has_loss_function or type(trainer).compute_loss is not stock.compute_loss
    model = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
    has_stock_loss = not has_own_loss and type(model).__module__.startswith("transformers.")
    # A release that counts targets documents that it takes the mean of micro-batches where it hands on no count.
    hands_on_count = count is not None and (trainer.model_accepts_loss_kwargs or has_loss_function)
    is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)  # where it is set, it alone decides who divides
    if is_scaled is False:  # the script says that each loss is the mean of its micro-batch
        hands_on_count = False
    labels = inputs.get("labels") if hasattr(inputs, "get") else None
    hint = ""
    tags: tuple[str, ...] = ()
    if hands_on_count:
        hint = OWN_LOSS if has_own_loss else COUNT_IGNORED
        tags = ("own_loss",) if has_own_loss else ("count_ignored",)
    elif is_scaled:
        hint = SAID_TO_BE_SCALED
    return Promise(
        by="the Trainer",
        over_tokens=has_stock_loss and (hands_on_count or not counts_targets),
        count=_as_number(count),
        rows=len(labels) if isinstance(labels, Sized) else 0,
        across_ranks=count is not None and counts_across_ranks(vars(trainer.args)),
        hint=hint,
        tags=tags,
    )


def _as_number(count: Any) -> float | None:
    if count is None:
        return None
    return float(count.flatten()[0] if hasattr(count, "flatten") else count)

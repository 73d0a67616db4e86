"""A Hugging Face causal language model as a workload."""

import importlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch

from halfcheck.errors import BadInput
from halfcheck.suite.adapter.task import Workload
from halfcheck.suite.catalog.workloads import hf_config, shrink
from halfcheck.suite.old_transformers import hide_unsupported_kernels
from halfcheck.tape import randomness

PREFIX = "hf:"
SHRUNK = "shrunk:"  # follows the prefix under --shrink
ROWS, LENGTH = 1, 32  # few tokens, since most CPUs multiply fp16 matrices slowly
# A pretrained model meets random tokens with gradients unlike any in training, so it gets prose.
TEXT = """
The ferry left the harbour before sunrise, carrying a dozen passengers and a load of timber for the island.
By noon the wind had turned, and the captain decided to wait in the shelter of the cliffs. Nobody complained.
A teacher on board used the time to mark her pupils' essays, most of which were about the long dry summer.
Rain had been scarce for three years, and the farmers had begun to plant barley where wheat used to grow.
The council discussed a new reservoir, but could not agree on who should pay for it or where it should be.
In the evening the sea grew calm again. The cook made soup from what was left, and someone found a guitar.
When they finally arrived, the lamps along the quay were lit, and the baker was already at work on the bread.
Scientists who study the region say that the climate has changed faster there than on the mainland nearby.
They measure the temperature of the water every week, count the birds in spring, and publish what they find.
"""


def causal_lm(name: str) -> Workload:
    with _loading(name) as transformers:
        if name.startswith(SHRUNK):
            model = transformers.AutoModelForCausalLM.from_config(_config(name)).float()
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, config=_config(name)).float()
    vocabulary = model.get_input_embeddings().num_embeddings
    return Workload(model, _batches(_tokens(transformers, name) % vocabulary), _loss)


def prepare() -> None:
    """Import what all models share, which takes seconds."""
    with _loading(""):
        importlib.import_module("transformers.modeling_utils")
        importlib.import_module("transformers.models.auto.modeling_auto")


def on_meta(name: str) -> Workload:
    """Return the workload without any values, so that a model that will not fit is never downloaded."""
    with _loading(name) as transformers:
        model = _on_meta(transformers, _config(name))
    return Workload(model.float(), _batches(torch.zeros(2 * LENGTH, dtype=torch.long, device="meta")), _loss)


def what_was_shrunk(name: str) -> str:
    with _loading(name) as transformers:
        config = _text_config(transformers, name.removeprefix(SHRUNK))
        count = _on_meta(transformers, config).num_parameters()
        changes = shrink.changes(config, _config(name))
    if not changes:
        return f"{config.model_type}, with random weights: it was small already"
    return f"{config.model_type}, shrunk from {count:,} parameters and with random weights: {', '.join(changes)}"


@cache
def _config(name: str) -> Any:
    with _loading(name) as transformers:
        if not name.startswith(SHRUNK):
            return hf_config.read(transformers, name)
        config = _text_config(transformers, name.removeprefix(SHRUNK))
        smaller = partial(shrink.shrunk, config, partial(_on_meta, transformers))
        # Some architectures tie their widths together in ways of their own. Those keep their hidden size.
        with suppress(Exception), randomness.seeded(0):
            model = transformers.AutoModelForCausalLM.from_config(narrow := smaller(narrow=True)).float()
            _loss(model, next(_batches(torch.arange(2 * LENGTH))))
            return narrow
        return smaller(narrow=False)


def _text_config(transformers: Any, name: str) -> Any:
    """Return the config of the language model alone, also where the whole model takes images or sound."""
    return hf_config.read(transformers, name).get_text_config()


def _on_meta(transformers: Any, config: Any) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def stored_dtype(name: str) -> torch.dtype | None:
    """Return the dtype of the checkpoint, if its config names one."""
    settings = {} if name.startswith(SHRUNK) else _config(name).to_dict()
    return getattr(torch, str(settings.get("dtype") or settings.get("torch_dtype")), None)


def listed_for_fp32(model: torch.nn.Module, half: torch.dtype) -> frozenset[str]:
    """Return the weights that the model asks to have in fp32 beside those in `half`, in transformers' two lists."""
    lists = ["_keep_in_fp32_modules_strict"]
    if half == torch.float16:
        lists.append("_keep_in_fp32_modules")
    return frozenset(
        name
        for prefix, module in model.named_modules()
        for attribute in lists
        for pattern in getattr(module, attribute, None) or ()
        for name, _ in module.named_parameters(prefix)
        if re.search(pattern.replace("*", ".*"), name.removeprefix(prefix))
    )


def computes_loss(model: Any, batch: Any, loss: Callable[[Any], torch.Tensor]) -> bool:
    """Tell whether the model is one of transformers' or PEFT's, and `model(**batch).loss` is this loss."""
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if not (isinstance(batch, Mapping) and packages & {"transformers", "peft"}):
        return False
    with torch.no_grad(), suppress(Exception):  # the batch may not be meant for the model as it is
        with randomness.seeded(0):
            own = model(**batch).loss
        with randomness.seeded(0):
            return torch.equal(own.float(), loss(batch).float())
    return False


def traits(model: Any, batch: Mapping[str, Any]) -> dict[str, bool]:
    """Tell whether the Trainer promises this model the mean over all targets of a step, and what head it has."""
    base = getattr(model, "get_base_model", lambda: model)()
    takes_count = any(each.kind == each.VAR_KEYWORD for each in inspect.signature(base.forward).parameters.values())
    causal = any(kind.__name__.endswith(("ForCausalLM", "LMHeadModel")) for kind in type(base).__mro__)
    counts = "labels" in batch and bool(getattr(base, "accepts_loss_kwargs", takes_count or causal))
    return {"counts_targets": counts, "non_causal": counts and not causal}


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    name = name.removeprefix(SHRUNK)
    hide_unsupported_kernels()
    try:
        import transformers
    except ImportError:
        raise BadInput(f"--workload {PREFIX}{name} needs transformers: pip install transformers") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except BadInput:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise BadInput(f"cannot load {name!r} as a causal language model: {reason}\n{hf_config.GIVE}") from None


def absolute(reference: str, shrunk: bool) -> str:
    prefix = PREFIX + SHRUNK if shrunk else PREFIX
    return prefix + hf_config.locate(reference.removeprefix(PREFIX))


def _tokens(transformers: Any, name: str) -> torch.Tensor:
    tokens = []
    if not name.startswith(SHRUNK):
        with suppress(Exception):  # a folder with weights and no tokenizer: the text's bytes serve as tokens
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, config=_config(name))
            tokens = tokenizer(" ".join(TEXT.split()))["input_ids"]
    return torch.tensor(tokens if len(tokens) > LENGTH else list(TEXT.encode()))


def _batches(tokens: torch.Tensor) -> Iterator[dict[str, torch.Tensor]]:
    while True:
        starts = torch.randint(len(tokens) - LENGTH, (ROWS,)).tolist()
        rows = torch.stack([tokens[start : start + LENGTH] for start in starts])
        yield {"input_ids": rows, "labels": rows}


def _loss(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return model(**batch, use_cache=False).loss

"""Chooses the modules that FSDP shards on their own, as its users would. The root holds the rest."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from halfcheck import Job

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def units(job: Job) -> list[nn.Module]:
    """Return the units of the job's model, each before any that holds it."""
    task = job.model()
    named = {name for module in task.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    found = list(_blocks(task, named))
    if not found and ":" not in job.scenario.workload:
        # So that small built-in models have nested units too. A user's model may index a Sequential, and never call it.
        found = [module for module in task.modules() if isinstance(module, nn.Sequential)]
    uses = Counter(id(weight) for _, weight in task.named_parameters(remove_duplicate=False))

    def shares_weights(module: nn.Module) -> bool:
        inside = Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))
        return any(count < uses[key] for key, count in inside.items())

    return [module for module in reversed(found) if not shares_weights(module)]


def units_of_one_dtype(job: Job) -> set[nn.Module]:
    """Return units for FSDP1, which flattens each into one tensor. As in PEFT, fp32 adapters are wrapped apart."""
    found = set(units(job))
    if mixes_dtypes(job):
        for module in job.model().modules():
            if any(weight.requires_grad for weight in module.parameters(recurse=False)):
                found.add(module)
    return found


def mixes_dtypes(job: Job) -> bool:
    return len({weight.dtype for weight in job.model().parameters()}) > 1


def _blocks(module: nn.Module, named: set[str]) -> Iterator[nn.Module]:
    """Yield the outermost blocks: the classes that the model names, or else the repeated layers that have a norm."""
    for child in module.children():
        if named:
            is_block = type(child).__name__ in named
        else:
            is_block = isinstance(module, CONTAINERS) and _looks_like_a_block(child)
        if is_block:
            yield child
        else:
            yield from _blocks(child, named)


def _looks_like_a_block(module: nn.Module) -> bool:
    # The norm tells a transformer block from an expert, which not every rank calls.
    has_norm = any(map(_is_a_norm, module.children()))
    return has_norm and not isinstance(module, CONTAINERS) and type(module).forward is not nn.Module.forward


def _is_a_norm(module: nn.Module) -> bool:
    """Tell whether a module is a norm, by its name or else by having only vectors for weights."""
    vectors = {weight.dim() for weight in module.parameters()} == {1} and not isinstance(module, nn.PReLU)
    return vectors or "Norm" in type(module).__name__

"""These stand-ins use the random numbers that the taped pass drew."""

from typing import Any

import torch

from halfcheck.tape import randomness
from halfcheck.tape.tape import Operator, flat


def dropout(operator: Operator, given: dict[str, Any]) -> Any:
    scale = 1.0 if given["train"] is False else 0.0 if given["p"] == 1 else 1 / (1 - given["p"])
    mask = operator.kept_at(1)
    return given["input"] * mask * scale, mask


def random_slopes(operator: Operator, given: dict[str, Any]) -> Any:
    if not given.get("training"):
        return operator.function(**given)
    return (
        given["self"].mul_(operator.kept_at(0))
        if operator.function.__name__.endswith("_.default")
        else given["self"] * operator.kept_at(0)
    )


def drawn(operator: Operator, given: dict[str, Any]) -> Any:
    """Run a random operator for the sake of its derivative, and put the taped draws in its result."""
    if "generator" in given:  # the global one may be in use by another thread of a script
        device = next(x.device for x in given.values() if torch.is_tensor(x))
        result = operator.function(**given | {"generator": torch.Generator(device)})
    else:
        with randomness.restored({randomness.TORCH: randomness.snapshot()[randomness.TORCH]}):
            result = operator.function(**given)
    for position, output in enumerate(flat([result])):
        output.data.copy_(operator.kept_at(position))
    return result

"""These stand-ins make the choices that the taped pass made: an element's side of a kink, or its rank."""

from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.tape.schemas import name_of_operator
from halfcheck.tape.tape import Operator


def rectified(operator: Operator, given: dict[str, Any]) -> Any:
    leaky = "leaky" in name_of_operator(operator.function)
    slopes = torch.where(operator.kept_at(0), 1.0, given.get("negative_slope", 0.01) if leaky else 0.0)
    result = given["self"].mul_(slopes) if operator.written else given["self"] * slopes
    if not leaky:
        result.data.abs_()  # what follows may rely on its sign, as a root does
    return result


def jumped(operator: Operator, given: dict[str, Any]) -> Any:
    result = operator.function(**given)
    result.data.copy_(operator.kept_at(0))
    return result


def pooled(operator: Operator, given: dict[str, Any]) -> Any:
    indices, start = operator.kept_at(1), -2 if "2d" in name_of_operator(operator.function) else -3
    return given["self"].flatten(start).gather(-1, indices.flatten(start)).view(indices.shape), indices


def chosen(operator: Operator, given: dict[str, Any]) -> Any:
    """Stand in for top-k, sort and their like, by taking the elements that the taped pass chose."""
    x, indices = given["self"], operator.kept_at(1)
    default = next(
        each.default_value
        for each in torch_internals.operator_schema(operator.function).arguments
        if each.name == "dim"
    )
    dim = given.get("dim", default)
    if indices.dim() == x.dim():
        return x.gather(dim, indices), indices
    return x.gather(dim, indices.unsqueeze(dim)).squeeze(dim), indices

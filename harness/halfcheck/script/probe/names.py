"""Names a script's weights as its author would write them, such as `model.layers.0.weight`."""

import gc
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from halfcheck import torch_internals
from halfcheck.script.probe import callers
from halfcheck.script.probe.dataflow import is_plain
from halfcheck.script.probe.shards import Weight

# Wrappers keep the user's module under these attributes, which are left out of names.
WRAPPER_ATTRIBUTES = {"module", "_forward_module", "_original_module", *torch_internals.WRAPPED_MODULE_ATTRIBUTES}


@dataclass(frozen=True)
class WeightOwner:
    """The modules that hold a weight."""

    model: nn.Module
    """The outermost module."""
    layer: nn.Module


class WeightNames:
    """Gives each weight a name that no other has. `learn` must see a weight before it is looked up."""

    def __init__(self) -> None:
        self.owners: dict[Weight, WeightOwner] = {}
        """A weight that no module holds has no entry."""
        self._names: dict[Weight, str] = {}
        self._model_names: dict[nn.Module, str] = {}
        self._taken: set[str] = set()

    def __getitem__(self, weight: Weight) -> str:
        return self._names[weight]

    def __contains__(self, weight: Weight) -> bool:
        return weight in self._names

    def learn(self, weights: Iterable[Weight]) -> None:
        """Find the names and the owners of those weights that have none yet."""
        unknown = dict.fromkeys(weight for weight in weights if weight not in self._names)
        if not unknown:
            return
        variables = _variable_names()
        paths: dict[Weight, str] = {}
        for model in _models():
            for weight, layer, path in _weights_in(model, unknown):
                if weight not in paths:
                    self._model_names[model] = _model_name(model, variables)
                    paths[weight] = f"{self._model_names[model]}.{path}"
                    self.owners[weight] = WeightOwner(model, layer)
        for weight in unknown:
            by_shape = f"the weight of shape {list(getattr(weight, 'shape', ()))}"
            self._names[weight] = self._make_unique(paths.get(weight) or variables.get(id(weight)) or by_shape)

    def of_module(self, module: nn.Module) -> str:
        """Return words such as `model.layers.0.norm (LayerNorm)`, or the class alone for a module of no known model."""
        for model, name in self._model_names.items():
            for prefix, layer in model.named_modules():
                if layer is module:
                    return f"{'.'.join([name, *_parts_of(prefix)])} ({type(module).__name__})"
        return type(module).__name__

    def of_models(self, thread: int | None = None) -> dict[nn.Module, str]:
        """Return the name of each model of the process, also of those that do not train."""
        variables = _variable_names(thread)
        return {model: self._model_names.get(model) or _model_name(model, variables) for model in _models()}

    def of_modules(self, thread: int) -> dict[int, str]:
        """Return a name such as `model.layers.0.norm` for each module, by its id. `thread` is the script's."""
        names: dict[int, str] = {}
        for model, name in self.of_models(thread).items():
            for prefix, layer in model.named_modules():
                names.setdefault(id(layer), ".".join([name, *_parts_of(prefix)]))
        return names

    def _make_unique(self, name: str) -> str:
        unique = name
        number = 1
        while unique in self._taken:
            number += 1
            unique = f"{name} ({number})"
        self._taken.add(unique)
        return unique


def names_by_storage() -> dict[int, str]:
    """Return a name for the weights and buffers of all models, by the id of their storage."""
    names = {}
    for model, name in WeightNames().of_models().items():
        for path, tensor in (*model.named_parameters(), *model.named_buffers()):
            if is_plain(tensor) and tensor.layout == torch.strided:
                names[id(tensor.untyped_storage())] = ".".join([name, *_parts_of(path)])
    return names


def _models() -> list[nn.Module]:
    """Return every module of the process that no other module holds, largest first."""
    # A script never says where its models are, so they are looked up among all objects.
    modules = [x for x in gc.get_objects() if issubclass(type(x), nn.Module) and torch_internals.is_initialized(x)]
    children = {id(child) for module in modules for child in torch_internals.child_modules(module).values()}
    models = [module for module in modules if id(module) not in children]
    return sorted(models, key=lambda model: (-len(list(model.modules())), type(model).__name__))


def _weights_in(model: nn.Module, wanted: Collection[Weight]) -> Iterator[tuple[Weight, nn.Module, str]]:
    """Yield each wanted weight of a model, with its layer and its dotted path."""
    # A weight that a framework has removed from its layer is given as the pair of that layer and its attribute.
    removed: dict[int, list[tuple[str, Weight]]] = defaultdict(list)
    for weight in wanted:
        if isinstance(weight, tuple):
            removed[id(weight[0])].append((weight[1], weight))
    for prefix, layer in model.named_modules():
        for attribute, weight in [*torch_internals.direct_parameters(layer).items(), *removed[id(layer)]]:
            if weight in wanted:
                yield weight, layer, ".".join([*_parts_of(prefix), attribute])


def _parts_of(path: str) -> list[str]:
    return [part for part in path.split(".") if part and part not in WRAPPER_ATTRIBUTES]


def _model_name(model: nn.Module, variables: dict[int, str]) -> str:
    """Return the script's variable for a model or for a wrapper around it, or else the name of its class."""
    name = variables.get(id(model))
    while (inner := _wrapped_by(model)) is not None:
        model = inner
        name = variables.get(id(model), name)
    return name or type(model).__name__


def _wrapped_by(module: nn.Module) -> nn.Module | None:
    for attribute, child in torch_internals.child_modules(module).items():
        if attribute in WRAPPER_ATTRIBUTES and child is not None:
            return child
    return None


def _variable_names(thread: int | None = None) -> dict[int, str]:
    """Return a name that the user's running code has for each object, by id. The outermost call's name wins."""
    names: dict[int, str] = {}
    for frame in reversed(list(callers.user_frames(thread))):
        for name, value in [*frame.f_globals.items(), *frame.f_locals.items()]:
            if name not in ("self", "_"):
                names.setdefault(id(value), name)
    return names

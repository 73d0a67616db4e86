"""Names a script's weights as its author would write them, such as `model.layers.0.weight`."""

import gc
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from torch import nn

from halfcheck.script.probe import places

# The attributes under which wrappers keep the user's module.
WRAPPED = {
    *("module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"),
    *("_orig_mod", "_forward_module", "_original_module"),
}


@dataclass(frozen=True)
class Home:
    root: int
    """The id of the outermost module that holds the weight."""
    layer: nn.Module


class Names:
    def __init__(self) -> None:
        self.homes: dict[Hashable, Home] = {}
        """A weight that no module holds has no entry."""
        self._names: dict[Hashable, str] = {}
        self._taken: set[str] = set()

    def __getitem__(self, weight: Hashable) -> str:
        return self._names[weight]

    def learn(self, weights: Iterable[Hashable]) -> None:
        unknown = dict.fromkeys(weight for weight in weights if weight not in self._names)
        if not unknown:
            return
        # A script never says where its models are, so they are looked up among all objects.
        modules = [x for x in gc.get_objects() if issubclass(type(x), nn.Module) and "_modules" in vars(x)]
        children = {id(child) for module in modules for child in module._modules.values()}
        roots = [module for module in modules if id(module) not in children]
        variables = _variables()
        found: dict[Hashable, tuple[str, Home]] = {}
        for root in sorted(roots, key=lambda root: (-len(list(root.modules())), type(root).__name__)):
            for weight, layer, path in _weights(root, unknown):
                found.setdefault(weight, (f"{_label(root, variables)}.{path}", Home(id(root), layer)))
        for weight in unknown:
            name = variables.get(id(weight)) or f"the weight of shape {list(getattr(weight, 'shape', ()))}"
            if weight in found:
                name, self.homes[weight] = found[weight]
            candidates = (f"{name} ({number})" if number > 1 else name for number in count(1))
            self._names[weight] = next(each for each in candidates if each not in self._taken)
            self._taken.add(self._names[weight])


def _weights(root: nn.Module, wanted: dict[Hashable, None]) -> Iterator[tuple[Hashable, nn.Module, str]]:
    slots: dict[int, list[tuple[nn.Module, str]]] = {}
    for weight in wanted:
        if isinstance(weight, tuple):
            slots.setdefault(id(weight[0]), []).append(weight)
    for prefix, layer in root.named_modules():
        path = [part for part in prefix.split(".") if part and part not in WRAPPED]
        own: list[tuple[Hashable, str]] = [(weight, key) for key, weight in layer._parameters.items()]
        for weight, key in [*own, *((slot, slot[1]) for slot in slots.get(id(layer), ()))]:
            if weight in wanted:
                yield weight, layer, ".".join([*path, key])


def _label(root: nn.Module, variables: dict[int, str]) -> str:
    chain = [root]
    while inner := [child for key, child in chain[-1]._modules.items() if key in WRAPPED and child is not None]:
        chain.append(inner[0])
    return next((variables[id(each)] for each in reversed(chain) if id(each) in variables), type(chain[-1]).__name__)


def _variables() -> dict[int, str]:
    """Return the first name that the user's running code has for each object, from the outermost call inwards."""
    frames = list(places.user_frames())[::-1]
    pairs = [pair for frame in frames for scope in (frame.f_globals, frame.f_locals) for pair in scope.items()]
    return {id(value): name for name, value in reversed(pairs) if name not in ("self", "_")}

"""Finds strategies by name. Only a template process ever imports one."""

import importlib.util
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from halfcheck import loading
from halfcheck.errors import BadInput
from halfcheck.suite.adapter.strategy import Strategy
from halfcheck.suite.old_transformers import hide_unsupported_kernels
from halfcheck.words import did_you_mean

DEFAULTS = ("native_amp", "apex_o2", "deepspeed_zero2", "deepspeed_zero3", "lightning_amp")


@dataclass(frozen=True)
class Source:
    """A strategy's name, and how to import it."""

    name: str
    reference: str
    needs: tuple[str, ...] = ()
    """Packages to look for before importing it."""
    arguments: tuple[str, ...] = ()
    given: str | None = None
    """The text that the user gave, where that was not a registered name."""

    @property
    def template(self) -> str:
        """The key of the template process, which strategies from one module share."""
        return self.reference.rpartition(":")[0]

    @property
    def is_built_in(self) -> bool:
        return self.reference.startswith("halfcheck_strategies.") and not self.arguments

    @property
    def missing(self) -> list[str]:
        return [package for package in self.needs if importlib.util.find_spec(package) is None]

    def require_installed(self) -> "Source":
        if self.missing:
            raise BadInput(f"strategy {self.name} is not installed: pip install {' '.join(self.missing)}")
        return self

    def load(self) -> Strategy:
        return _load(self)


@cache
def _load(source: Source) -> Strategy:
    hide_unsupported_kernels()  # DeepSpeed, Lightning and Accelerate import transformers too
    found = loading.load(source.reference)
    if inspect.isclass(found) and issubclass(found, Strategy):
        if inspect.isabstract(found):
            raise BadInput(f"strategy {source.name} must define {', '.join(sorted(found.__abstractmethods__))}")
        with loading.blaming(f"creating strategy {source.name}"):
            found = found(*source.arguments)
    if not isinstance(found, Strategy):
        raise BadInput(f"{source.reference} is not a strategy: subclass halfcheck.Strategy or halfcheck.StepStrategy")
    return found


def _source(point: EntryPoint, *arguments: str) -> Source:
    return Source(point.name, f"{point.module}:{point.attr}", tuple(point.extras), arguments)


def registered() -> dict[str, Source]:
    return {point.name: _source(point) for point in sorted(entry_points(group="halfcheck.strategies"))}


def configured(name: str, path: str) -> Source:
    """Return the source of a strategy that is made from a user's file."""
    if not Path(path).expanduser().is_file():
        raise BadInput(f"there is no file {path}")
    point = entry_points(group="halfcheck.configured")[name]
    return _source(point, str(Path(path).expanduser().resolve())).require_installed()


def select(requests: Sequence[str]) -> tuple[list[Source], list[Source]]:
    """Return the strategies to run, and those left out of `all` or the default because they are not installed."""
    known = registered()
    names = [name.strip() for request in requests for name in request.split(",") if name.strip()]
    if requests and not names:
        raise BadInput(f"--strategy is empty; the known strategies are: {', '.join(known)}")
    offered = [] if names else [known[name] for name in DEFAULTS]
    for name in names:
        if name == "all":
            offered += known.values()
        elif name in known:
            offered.append(known[name].require_installed())
        elif ":" in name or name.endswith(".py"):
            offered.append(Source(name.rpartition(":")[2], loading.absolute(name), given=name))
        else:
            guess = did_you_mean(name, known)
            raise BadInput(f"unknown strategy {name!r}{guess}. Give file.py:Class, all, or one of: {', '.join(known)}")
    chosen: dict[str, Source] = {}
    for source in offered:
        if chosen.setdefault(source.name, source) != source:
            raise BadInput(f"two strategies are both named {source.name}; rename one of them")
    installed = [each for each in chosen.values() if not each.missing]
    not_installed = [each for each in chosen.values() if each.missing]
    return installed, not_installed

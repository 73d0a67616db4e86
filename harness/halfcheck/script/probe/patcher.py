"""Puts wrappers around functions, and keeps the probe's own work out of those wrappers' sight."""

import functools
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.errors import BadInput, NoReference
from halfcheck.script.probe import callers
from halfcheck.script.probe.link import Link
from halfcheck.tensors import room

Call = Callable[..., Any]


class Patcher:
    """Installs the probe's wrappers, and bypasses all of them while the probe itself uses torch."""

    def __init__(self, link: Link) -> None:
        self.is_unobserved = False
        self._link = link
        self._entry_points: list[Call] = []  # through which a script's code reaches the probe's
        self._is_hidden = False

    def wrap(self, owner: Any, name: str, wrapper: Call, compilable: bool = False) -> None:
        """Replace a function or method. The wrapper is called as `wrapper(original, *args, **kwargs)`.

        A `compilable` call may become a part of a compiled graph, where it needs no wrapper.
        """
        original = getattr(owner, name)

        # A plain function can be pickled, as when a script hands it to a spawned rank. wrapt's proxies cannot.
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                if not compilable:
                    torch_internals.break_graph()
                return original(*args, **kwargs)
            if self.is_unobserved:
                return original(*args, **kwargs)
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)
        self.add_entry_point(wrapped)

    def add_entry_point(self, function: Call) -> None:
        """Note a function of the probe that compiled code may call, and that Dynamo must not compile in turn."""
        self._entry_points.append(function)
        if self._is_hidden:
            torch_internals.never_compile(function)

    def hide_from_dynamo(self) -> None:
        """This is left until a script compiles, since importing Dynamo takes seconds."""
        self._is_hidden = True
        for function in self._entry_points:
            torch_internals.never_compile(function)

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """Call no wrapper in this context."""
        was_unobserved, self.is_unobserved = self.is_unobserved, True
        try:
            yield
        finally:
            self.is_unobserved = was_unobserved

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """Run the probe's own work, without the wrappers, the recorder, autograd or the script's autocast.

        An error in this context is not the script's fault, so it ends the run without a verdict.
        """
        try:
            with (
                self.bypassed(),
                torch_internals.disable_dispatch_modes(),
                torch_internals.disable_subclasses(),
                torch_internals.disable_autocast(),
                torch.no_grad(),
                room.needed_for("its measurements"),
            ):
                yield
        except (BadInput, NoReference) as error:
            self._link.cannot_follow(str(error))
        except Exception:
            line = callers.source_line()
            self._link.cannot_follow(f"halfcheck failed at {line}; please report this\n{traceback.format_exc()}")

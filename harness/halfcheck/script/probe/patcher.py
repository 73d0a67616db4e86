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

Call = Callable[..., Any]


class Patcher:
    """Installs the probe's wrappers, and bypasses all of them while the probe itself uses torch."""

    def __init__(self, link: Link) -> None:
        self.is_unobserved = False
        self._link = link

    def wrap(self, owner: Any, name: str, wrapper: Call) -> None:
        """Replace a function or method. The wrapper is called as `wrapper(original, *args, **kwargs)`."""
        original = getattr(owner, name)

        # A plain function can be pickled, as when a script hands it to a spawned rank. wrapt's proxies cannot.
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if self.is_unobserved:
                return original(*args, **kwargs)
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """Run the probe's own work, without the wrappers, the recorder, autograd or the script's autocast.

        An error in this context is not the script's fault, so it ends the run without a verdict.
        """
        was_unobserved = self.is_unobserved
        self.is_unobserved = True
        try:
            with (
                torch_internals.disable_dispatch_modes(),
                torch_internals.disable_subclasses(),
                torch_internals.disable_autocast(),
                torch.no_grad(),
            ):
                yield
        except (BadInput, NoReference) as error:
            self._link.cannot_follow(str(error))
        except Exception:
            line = callers.source_line()
            self._link.cannot_follow(f"halfcheck failed at {line}; please report this\n{traceback.format_exc()}")
        finally:
            self.is_unobserved = was_unobserved

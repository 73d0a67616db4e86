"""Wraps the calls that tell how a script is set up: autocast and DDP."""

from dataclasses import dataclass
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.record.loop import Setup
from halfcheck.script.probe import callers
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.patcher import Call
from halfcheck.spec.precision import HALF, name_of


@dataclass(kw_only=True)
class SetupWrappers:
    """The wrappers that only add to `Setup`, the part of the report that belongs to no one step."""

    setup: Setup
    frameworks: Frameworks

    def ddp(self, original: Call, *args: Any, **kwargs: Any) -> None:
        self.setup.frameworks["ddp"] = "DDP"
        original(*args, **kwargs)

    def autocast(self, original: Call, context: torch.autocast, *args: Any, **kwargs: Any) -> None:
        """Note an autocast context that the script asked for and torch turned off, as it does without a GPU."""
        original(context, *args, **kwargs)
        was_asked_for = args[2] if len(args) > 2 else kwargs.get("enabled", True)
        was_turned_off = was_asked_for and not torch_internals.autocast_is_enabled(context)
        if (
            was_turned_off
            and context.fast_dtype in HALF
            and torch.is_grad_enabled()
            and not self.frameworks.made_this_call()
        ):
            asker = f"{context.device} autocast at {callers.source_line()}"
            if context.device == "cuda" and not torch.cuda.is_available():
                self.setup.needs_gpu.add(asker)
            else:
                self.setup.asked.setdefault(name_of(context.fast_dtype), asker)

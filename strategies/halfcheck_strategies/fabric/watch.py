"""What `halfcheck run` knows about Lightning Fabric, under either of its package names."""

from collections.abc import Callable
from typing import Any

from halfcheck import Framework, Watch

PACKAGES = ("lightning", "pytorch-lightning")
PRECISIONS = {"16": "fp16", "bf16": "bf16"}


class FabricWatcher(Framework):
    """Fabric leaves the loop to the script, and so promises nothing about the weight of a loss."""

    packages = PACKAGES
    plumbing = ("lightning.fabric", "lightning_fabric")

    def attach(self, watch: Watch, module: Any) -> None:
        def setup(original: Callable[..., Any], fabric: Any, *args: Any, **kwargs: Any) -> Any:
            watch.saw("fabric", "Fabric", half_precision(fabric.strategy.precision))
            return original(fabric, *args, **kwargs)

        watch.wrap(module.Fabric, "setup", setup)
        watch.wrap(module.Fabric, "setup_module", setup)


def half_precision(plugin: Any) -> str | None:
    """Return "fp16" or "bf16" for a precision plugin such as that of "16-mixed", and None for full precision."""
    return PRECISIONS.get(str(plugin.precision).partition("-")[0])

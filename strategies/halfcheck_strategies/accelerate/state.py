"""Reads what Accelerate reports about a step."""

from typing import Any


def reported(accelerator: Any) -> dict[str, Any]:
    """Return the loss scale and whether the last step was skipped, as keyword arguments for `State`."""
    scale = accelerator.scaler.get_scale() if accelerator.scaler else None
    return {"scale": scale, "skipped": accelerator.optimizer_step_was_skipped}

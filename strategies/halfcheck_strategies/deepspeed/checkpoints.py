"""What DeepSpeed's tools make of a checkpoint: an fp32 model, and one for another number of ranks."""

import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from halfcheck_strategies.deepspeed.startup import deepspeed

UNIVERSAL = "universal"
# The converter asks the caller for this entry.
CLIENT_STATE = {"universal_checkpoint_info": {"universal_checkpoint_version": 0.2}}


def exported(folder: Path) -> dict[str, torch.Tensor]:
    """Return what zero_to_fp32.py makes of the one ZeRO checkpoint under this folder."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    saved = _saved(folder)
    return get_fp32_state_dict_from_zero_checkpoint(str(saved.parent), saved.name)


def load_universal(engine: Any, folder: Path) -> None:
    """Convert the checkpoint under this folder to a universal one, and load that."""
    from deepspeed.checkpoint import ds_to_universal

    arguments = [
        f"--input_folder={_saved(folder)}",
        f"--output_folder={folder / UNIVERSAL}",
        "--num_extract_workers=1",
        "--num_merge_workers=1",
    ]
    with mock.patch.object(sys, "argv", ["ds_to_universal", *arguments]):  # the converter has no other interface
        ds_to_universal.main(ds_to_universal.parse_arguments())
    engine.load_checkpoint(str(folder), UNIVERSAL)


def read_by_helper(parameters: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the masters as DeepSpeed's documentation tells users to read them."""
    return {name: deepspeed.utils.safe_get_full_fp32_param(weight) for name, weight in parameters.items()}


def _saved(folder: Path) -> Path:
    return next(folder.rglob("*_optim_states.pt")).parent

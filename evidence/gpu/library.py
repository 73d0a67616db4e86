"""Runs a script of evidence/libraries on a GPU. With --halve, the last weight of each group gets half its gradient."""

import argparse
import os
import runpy
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import models
import torch

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = ROOT / "evidence" / "libraries" / "scripts"
add_group = torch.optim.Optimizer.add_param_group
faults = []


def add_group_with_a_fault(optimizer: torch.optim.Optimizer, group: dict) -> None:
    add_group(optimizer, group)
    faults.extend(map(models.halve_gradient, optimizer.param_groups[-1]["params"][-1:]))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("script", choices=sorted(path.stem for path in SCRIPTS.glob("*.py")))
parser.add_argument("--halve", action="store_true")
options = parser.parse_args()

if not torch.cuda.is_available():
    sys.exit("there is no GPU, and the script would take the CPU")
# On a GPU, transformers would fetch kernels from the Hub, and this check is to need no network.
os.environ |= {"USE_HUB_KERNELS": "0", "HF_HUB_OFFLINE": "1"}
if not torch.version.cuda:  # the emulator cannot load bitsandbytes' extension, which leaves its kernels in plain torch
    sys.modules["bitsandbytes.backends.cuda.ops"] = ModuleType("ops")
if options.halve:
    torch.optim.Optimizer.add_param_group = add_group_with_a_fault
sys.path.insert(0, str(SCRIPTS))
with tempfile.TemporaryDirectory() as folder:  # a script may save a model
    os.chdir(folder)
    runpy.run_path(str(SCRIPTS / f"{options.script}.py"), run_name="__main__")

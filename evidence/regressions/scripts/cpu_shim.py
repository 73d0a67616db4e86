"""What DeepSpeed needs to train on a CPU without a compiler. Import this before deepspeed."""

import os
import sys

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")

import deepspeed  # noqa: F401

# gloo does the work of the shared-memory collectives, which take over a minute to compile.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None

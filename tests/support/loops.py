"""Writes a small training loop with a test's own lines in it."""

import os
import textwrap

import psutil

from tests.support.paths import SCRIPTS

DETACHED_CHILD = 'os.system("setsid sleep 600 >/dev/null 2>&1 &")'
ENV = {"PYTHONPATH": os.pathsep.join(filter(None, [str(SCRIPTS), os.environ.get("PYTHONPATH")]))}
LOOP = """\
import atexit, os, signal, subprocess, sys, time, torch
from common import batches, loss_of, network
model = network()
{before}
optimizer = torch.optim.AdamW(model.parameters())
for step, batch in enumerate(batches(12), 1):
    loss = {loss}
    loss.backward()
    {inside}
    optimizer.step()
    optimizer.zero_grad()
open("saved", "w").close()
"""


def write(folder, before="", loss="loss_of(model, batch)", inside="pass"):
    script = folder / "train.py"
    script.write_text(LOOP.format(before=textwrap.dedent(before), loss=loss, inside=inside))
    return script


def left_behind(folder):
    return [each for each in psutil.process_iter(["cwd", "status"]) if each.info["cwd"] == str(folder)]

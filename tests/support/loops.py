"""Writes the files that script tests run: a small training loop with a test's own lines in it, and known issues."""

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
KNOWN_ISSUE = """
[[issue]]
id = "{id}"
description = "We have reviewed this."
workaround = "None is needed."
package = "torch"
signatures = ["{signature}"]
"""


def write(folder, before="", loss="loss_of(model, batch)", inside="pass"):
    script = folder / "train.py"
    script.write_text(LOOP.format(before=textwrap.dedent(before), loss=loss, inside=inside))
    return script


def script_in(folder, text):
    """Write a script that does not import torch, and so starts at once in a real process."""
    folder.mkdir(exist_ok=True)
    script = folder / "train.py"
    script.write_text(f"import os, pathlib, signal, sys, time\n{text}\n")
    return script


def known_issue_file(folder, name, signature):
    file = folder / f"{name}.toml"
    file.write_text(KNOWN_ISSUE.format(id=name, signature=signature))
    return file


def left_behind(folder):
    """Return the processes, other than this one, that work in a folder."""
    others = (each for each in psutil.process_iter(["cwd"]) if each.pid != os.getpid())
    return [each for each in others if each.info["cwd"] == str(folder)]


PRELUDE = """\
import copy, math, os, subprocess, sys, threading, time, torch
import torch.nn.functional as F
from torch import nn
from common import RANK, RANKS, batches, join_ranks, loss_of, network, parallel
model = network()
weights = list(model.parameters())
scaler = torch.amp.GradScaler("cpu", init_scale=4096)
clip = nn.utils.clip_grad_norm_
half_loss = lambda batch: loss_of(model, batch, torch.float16)
"""
ADAM = "optimizer = torch.optim.AdamW(weights)"
STEP = "optimizer.step(); optimizer.zero_grad()"
SCALED_STEP = "scaler.step(optimizer); scaler.update(); optimizer.zero_grad()"


def write_loop(folder, body, before=ADAM, after=""):
    """Write a script whose loop over `step` and `batch` has this body. Parts are lists of lines, or one line."""

    def lines(part):
        return "\n".join([part] if isinstance(part, str) else part)

    script = folder / "train.py"
    loop = f"for step, batch in enumerate(batches(), 1):\n{textwrap.indent(lines(body), '    ')}"
    script.write_text(f"{PRELUDE}{lines(before)}\n{loop}\n{lines(after)}\n")
    return script


def line_of(script, words="# here"):
    """Return the place of the line that has these words, as messages give it."""
    number = next(number for number, line in enumerate(script.read_text().splitlines(), 1) if words in line)
    return f"{script.name}:{number}"

"""Judges scripts through `check_script` in the test's own process, with ranks that are forked from a warm template.

Importing torch and a framework takes far longer than judging a small script. A test of how a script starts or ends
needs real processes instead: `launch.run_script`, or `check_script` itself.
"""

import atexit
import contextlib
import functools
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import halfcheck
from halfcheck.processes.devices import NO_CUDA_INIT
from halfcheck.script import command as run_command
from halfcheck.script import processes, supervisor
from tests.support.launch import EMULATED, Result
from tests.support.paths import SCRIPTS

TORCH = ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor")
# A script whose unindented lines match a pattern gets a template with these modules. Others it imports by itself.
FRAMEWORKS = {
    r"(import|from) transformers": (
        "transformers.trainer",
        "transformers.models.llama.modeling_llama",
        "peft",
        "deepspeed",  # Accelerate imports it wherever it is installed
    ),
    r"(import|from) lightning": ("lightning",),
    r"(import|from) accelerate": ("accelerate", "deepspeed"),
    r"(import|from) deepspeed|deepspeed = ": ("deepspeed", "deepspeed.runtime.zero.stage3"),
}


# On emulated GPUs, all scripts share one template.
ON_GPUS = ("transformers.trainer", "transformers.models.llama.modeling_llama")


@functools.cache
def emulators_variables():
    names = ["CUDA_EMULATOR_LIBRARY", "PYTHONPATH"]
    values = subprocess.check_output([*EMULATED, "printenv", *names], text=True).splitlines()
    # transformers imports torchao, which asks for a GPU. The template must not start the driver for that.
    return dict(zip(names, values, strict=True)) | NO_CUDA_INIT


class WarmTemplate:
    def __init__(self, modules, variables):
        self.socket, theirs = socket.socketpair()
        # A process cannot be forked once it has a pool of threads.
        environment = processes.with_probe(os.environ | variables) | {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
        command = [sys.executable, "-P", Path(__file__).with_name("template.py"), str(theirs.fileno()), *modules]
        with theirs:
            self.process = subprocess.Popen(
                command, env=environment, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, start_new_session=True
            )
        atexit.register(self.close)
        self.wait()

    def start_reaper(self, connection, output):
        socket.send_fds(self.socket, [b"."], [connection.fileno(), output.fileno()])
        return self

    def wait(self):
        """Wait until the template is ready for the next script."""
        assert self.socket.recv(1), "the template process has ended"

    def close(self):
        self.socket.close()
        self.process.kill()
        self.process.wait()


@functools.cache
def template_with(modules, emulated=False):
    return WarmTemplate(TORCH + modules, emulators_variables() if emulated else {})


def template_for(script):
    source = script.read_text() if script.is_file() else ""
    for pattern, modules in FRAMEWORKS.items():
        if re.search(f"^({pattern})", source, re.MULTILINE):
            return template_with(modules)
    return template_with(())


def check_warm(folder, *command, emulated=False, **options):
    """Return what `check_script` returns in this folder, and the script's own output."""
    template = template_with(ON_GPUS, emulated=True) if emulated else template_for(folder / command[0])
    options.setdefault("env", {"PYTHONPATH": str(SCRIPTS)})
    with _forked_from(template) as output:
        result = halfcheck.check_script(command, cwd=folder, **options)
        output.seek(0)
        return result, output.read()


def judge_script(folder, *command, **options):
    """Judge a script with the options of `check_script`. The result is like that of `launch.run_script`."""
    result, output = check_warm(folder, *command, report=folder / "report", **options)
    (case,) = json.loads((folder / "report" / "report.json").read_text())["cases"]
    return Result(result.exit_code, " ".join(f"{output} {result.text}".split()), {"script": case})


def profile_warm(folder, *arguments, emulated=False):
    """Return the result of `halfcheck profile ARGUMENTS` in this folder, and the profile from its report."""
    parsed = run_command.parser(profile=True).parse_args(["--report", "report", *map(str, arguments)])
    template = template_with(ON_GPUS, emulated=True) if emulated else template_for(folder / parsed.command[0])
    with contextlib.chdir(folder), mock.patch.dict(os.environ, PYTHONPATH=str(SCRIPTS)), _forked_from(template):
        result = supervisor.supervise(run_command.options_of(parsed.command, parsed))
    return result, json.loads((folder / "report" / "report.json").read_text()).get("profile")


@contextlib.contextmanager
def _forked_from(template):
    """Have this template start the scripts, and yield the file that gets their output."""
    with (
        tempfile.TemporaryFile("a+", errors="replace") as output,
        mock.patch.object(processes, "start_reaper", functools.partial(template.start_reaper, output=output)),
    ):
        yield output

"""What a user asks of one run of a script, and the mistakes that the request can hold."""

import math
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from halfcheck.errors import BadInput
from halfcheck.user_files import StrPath, as_path, as_text

DEFAULT_STEPS = 4
DEFAULT_TIMEOUT = 600.0  # seconds
LARGEST_SEED = 2**32 - 1  # NumPy takes no larger one
PROGRAMS = ("python", "python3", "torchrun", "accelerate", "deepspeed")


@dataclass(frozen=True, kw_only=True)
class ScriptOptions:
    """The arguments of `check_script`, which describes them. A value that cannot work raises `BadInput`."""

    command: list[str]
    world_size: int | None
    steps: int
    skip: int
    strict: bool
    eager: bool
    provoke: bool
    seed: int | None
    dropout: bool
    timeout: float
    known_issues: list[Path]
    report: Path | None
    cwd: Path
    environment: Mapping[str, str]
    """The whole environment of the script."""
    profile: bool = False
    """The command is `halfcheck profile`."""
    as_format: str | None = None
    """The half precision that a profile is to be of, whichever the script uses."""

    def __post_init__(self) -> None:
        if not self.cwd.is_dir():
            raise BadInput(f"there is no folder {self.cwd}; give an existing one as cwd")
        self._check_command()
        if self.world_size is not None:
            _require_count("world_size", self.world_size)
        _require_count("steps", self.steps)
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout < math.inf:
            raise BadInput(f"timeout is {self.timeout!r}; give a number of seconds above 0")
        if not isinstance(self.skip, int) or isinstance(self.skip, bool) or self.skip < 0:
            raise BadInput(f"skip is {self.skip!r}; give a whole number of steps, or 0")
        if self.seed is not None and (type(self.seed) is not int or not 0 <= self.seed <= LARGEST_SEED):
            raise BadInput(f"seed is {self.seed!r}; give a whole number from 0 to {LARGEST_SEED}")
        flags = {"provoke": self.provoke, "strict": self.strict, "eager": self.eager, "dropout": self.dropout}
        for name, flag in flags.items():
            if not isinstance(flag, bool):
                raise BadInput(f"{name} is {flag!r}; give True or False")

    @property
    def target(self) -> str:
        """The script's file, or the module's name."""
        return self.command[1] if self.command[0] == "-m" else self.command[0]

    @property
    def command_line(self) -> str:
        """The shell command that repeats this run."""
        words = ["halfcheck", "profile" if self.profile else "run"]
        if self.as_format:
            words += ["--as", self.as_format]
        if self.world_size:
            words += ["--world-size", str(self.world_size)]
        if self.steps != DEFAULT_STEPS:
            words += ["--steps", str(self.steps)]
        if self.skip:
            words += ["--skip", str(self.skip)]
        if self.strict:
            words += ["--strict"]
        if self.eager:
            words += ["--eager"]
        if not self.provoke:
            words += ["--no-provoke"]
        if self.seed is not None:
            words += ["--seed", str(self.seed)]
        if not self.dropout:
            words += ["--no-dropout"]
        if self.timeout != DEFAULT_TIMEOUT:
            words += ["--timeout", f"{self.timeout:g}"]
        for file in self.known_issues:
            words += ["--known-issues", str(file)]
        return shlex.join(words + self.command)

    def _check_command(self) -> None:
        if self.command in ([], ["-m"]):
            raise BadInput("halfcheck needs a script to run; give a file such as train.py, or -m and a module")
        first = self.command[0]
        if first == "-m":
            return
        exists = os.path.exists(self.cwd / first)
        if first == sys.executable or (first in PROGRAMS and not exists):
            raise BadInput(f"{first} is a program that halfcheck stands in for; give only the script and its arguments")
        if not exists:
            raise BadInput(f"there is no file {first}; check the path")


def as_command(command: Sequence[StrPath]) -> list[str]:
    """Return a caller's command as a list of strings."""
    if isinstance(command, str | bytes) or not isinstance(command, Sequence):
        raise BadInput(f'the command is {command!r}; give a list, such as ["train.py", "--epochs", "1"]')
    return [as_text("the command", item) for item in command]


def as_paths(name: str, values: StrPath | Sequence[StrPath]) -> list[Path]:
    """Return the value of the argument `name` as a list of paths. A single path stands for a list of one."""
    if isinstance(values, str) or not isinstance(values, Sequence):
        return [as_path(name, values)]
    return [as_path(name, value) for value in values]


def as_variables(env: Mapping[str, str] | None) -> Mapping[str, str]:
    """Return the environment variables that a caller adds."""
    if env is None:
        return {}
    if not isinstance(env, Mapping):
        raise BadInput(f'env is {env!r}; give a dict, such as {{"SEED": "1"}}')
    for name, value in env.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise BadInput(f"env holds {name!r}: {value!r}; give both the name and the value as strings")
    return env


def _require_count(name: str, value: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise BadInput(f"{name} is {value!r}; give a whole number above 0")

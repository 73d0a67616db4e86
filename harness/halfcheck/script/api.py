"""The Python interface for judging a training script."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from halfcheck.script import launchers, supervisor
from halfcheck.script.options import (
    DEFAULT_STEPS,
    DEFAULT_TIMEOUT,
    ScriptOptions,
    as_command,
    as_paths,
    as_variables,
)
from halfcheck.script.result import ScriptResult
from halfcheck.user_files import StrPath, as_path


def check_script(
    command: Sequence[StrPath],
    *,
    world_size: int | None = None,
    steps: int = DEFAULT_STEPS,
    skip: int = 0,
    strict: bool = False,
    eager: bool = False,
    provoke: bool = True,
    seed: int | None = None,
    dropout: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    known_issues: StrPath | Sequence[StrPath] = (),
    report: StrPath | None = None,
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
) -> ScriptResult:
    """Run a training script unchanged, judge its first optimizer steps against fp32, and stop it.

        check_script(["train.py", "--batch-size", "8"], world_size=2).assert_ok()

    The script runs in processes of its own, and writes to the caller's standard output and error. What it does until
    it is stopped, such as writing files, does happen, but weights and checkpoints that were there before are kept.

    Args:
        command: What would follow `python`: a file, or "-m" and a module, and then the script's own arguments.
        world_size: Start this many ranks, as torchrun would. The default is one plain process.
        steps: Judge this many steps that change something.
        skip: First let this many optimizer steps go by unwatched, as those of a learning-rate finder.
        strict: Fail on a warning too.
        eager: Switch `torch.compile` off, and judge the code as it runs without it.
        provoke: After the judged steps, change the loss scale, have it grow, and bring on an overflow.
        seed: Seed torch, NumPy and Python before the script starts, alike on all ranks. Its own seeds come later.
        dropout: With False, switch torch's dropout off, so that two runs need not draw the same masks.
        timeout: The time limit for each step, in seconds.
        known_issues: Files of known issues. Findings that they explain are accepted.
        report: Write report.json and report.html into this folder. It has the fingerprint that `diff_runs` reads.
        cwd: Run the script in this folder. The paths in `known_issues` and `report` stay relative to the caller's.
        env: Variables to add to the script's environment. The script inherits the caller's, except those that a
            launcher sets, such as RANK and WORLD_SIZE.

    Raises:
        BadInput: An argument cannot work. A script that fails or crashes gives a result instead.
    """
    options = ScriptOptions(
        command=as_command(command),
        world_size=world_size,
        steps=steps,
        skip=skip,
        strict=strict,
        eager=eager,
        provoke=provoke,
        seed=seed,
        dropout=dropout,
        timeout=timeout,
        known_issues=as_paths("known_issues", known_issues),
        report=None if report is None else as_path("report", report),
        cwd=Path.cwd() if cwd is None else as_path("cwd", cwd).absolute(),
        environment={**launchers.without_launcher_variables(os.environ), **as_variables(env)},
    )
    return supervisor.supervise(options)

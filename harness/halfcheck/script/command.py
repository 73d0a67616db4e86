"""The command lines of `halfcheck run` and `halfcheck profile`."""

import argparse
import os
import signal
import sys
import traceback
from dataclasses import replace
from pathlib import Path

from halfcheck.errors import BadInput
from halfcheck.script import launchers, supervisor
from halfcheck.script.launchers import LauncherRank
from halfcheck.script.nodes import joining, roles
from halfcheck.script.options import DEFAULT_STEPS, DEFAULT_TIMEOUT, ScriptOptions
from halfcheck.script.result import ScriptResult

INTERRUPTED = 2
INTERNAL_ERROR = 3
USAGE = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS...]"
ABOUT = """Run a training script unchanged, judge its first optimizer steps against fp32, and stop it.
What the script does until then, such as writing files, does happen, but earlier weights and checkpoints are kept.
The exit code is 0 if it is right, 1 for a fault, and any other if there is no verdict."""
ABOUT_PROFILE = """Do what `halfcheck run` does, and tell what half precision costs the script: how far its gradient is
from that of fp32, the lines that are to blame, the state that loses its updates, and how it fits the range of fp16."""


def parser(profile: bool = False) -> argparse.ArgumentParser:
    name, about = ("halfcheck profile", ABOUT_PROFILE) if profile else ("halfcheck run", ABOUT)
    parser = argparse.ArgumentParser(prog=name, usage=USAGE, description=about, allow_abbrev=False)
    parser.set_defaults(profile=profile, as_format=None)
    if profile:
        parser.add_argument(
            "--as", dest="as_format", choices=("fp16", "bf16"), help="tell what this format would cost the script"
        )
    parser.add_argument(
        "--world-size", type=int, metavar="N", help="start N ranks, as torchrun would (default: one plain process)"
    )
    parser.add_argument(
        "--steps",
        type=int,
        default=DEFAULT_STEPS,
        metavar="N",
        help="judge N steps that change something (default: %(default)s)",
    )
    parser.add_argument(
        "--skip",
        type=int,
        default=0,
        metavar="N",
        help="first let N optimizer steps go by unwatched, as those of a learning-rate finder",
    )
    parser.add_argument("--strict", action="store_true", help="exit with 1 on a warning too")
    parser.add_argument("--eager", action="store_true", help="switch torch.compile off")
    parser.add_argument(
        "--known-issues",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="accept the findings that this file of known issues explains; may be repeated",
    )
    parser.add_argument(
        "--report",
        type=Path,
        metavar="DIR",
        help="write report.json and report.html into this folder, with the fingerprint that `halfcheck diff` reads",
    )
    parser.add_argument("--seed", type=int, metavar="N", help="seed torch, NumPy and Python before the script starts")
    parser.add_argument("--no-dropout", dest="dropout", action="store_false", help="switch torch's dropout off")
    parser.add_argument(
        "--no-provoke",
        dest="provoke",
        action="store_false",
        help="do not change the loss scale, have it grow, or bring on an overflow",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="the time limit for each step, which grows if steps are slow (default: %(default)g)",
    )
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m would")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]")
    return parser


def main(arguments: list[str], launcher_arguments: list[str], profile: bool = False) -> int:
    """Return the exit code. `launcher_arguments` are those that a launcher wants in front of the script's own."""
    parsed = _parse(arguments, profile)
    command = _script_command(parsed, launcher_arguments)
    launcher = launchers.find_rank()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # and not ignored, as under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        if launcher and launcher.spans_nodes:
            return _run_across_nodes(command, parsed, launcher)
        if launcher:
            result = _run_under_launcher(command, parsed, launcher)
        else:
            result = supervisor.supervise(options_of(command, parsed))
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # an impatient second Ctrl-C would give a traceback
        print(f"\nNo verdict: interrupted. The script was stopped. {supervisor.SIDE_EFFECTS}", file=sys.stderr)
        return INTERRUPTED
    except (BadInput, BrokenPipeError):
        raise
    except Exception:  # Python's own exit code for this is the one for a fault
        print(f"{traceback.format_exc()}No verdict: halfcheck failed; please report this.", file=sys.stderr)
        return INTERNAL_ERROR
    if result is None:
        return 0  # with any other code, the launcher would end rank 0 before it has given the verdict
    print(result.text, flush=True)
    return result.exit_code


def _parse(arguments: list[str], profile: bool) -> argparse.Namespace:
    try:
        return parser(profile).parse_args(arguments)
    except SystemExit as ending:
        if ending.code and (launcher := launchers.find_rank()) and launcher.spans_nodes:
            joining.refuse(launcher, "it does not understand its options; see that node's output")
        raise


def _script_command(parsed: argparse.Namespace, launcher_arguments: list[str]) -> list[str]:
    """Return the arguments that `python` would get."""
    words = parsed.command
    if words[:1] == ["--"]:
        words = words[1:]
    if words:
        words = [words[0], *launcher_arguments, *words[1:]]
    return ["-m", *words] if parsed.module else words


def _run_under_launcher(command: list[str], parsed: argparse.Namespace, launcher: LauncherRank) -> ScriptResult | None:
    """Run this rank's part of the script. Only rank 0 gets a result."""
    options = _options_of_rank(command, parsed, launcher)
    if launcher.rank == 0:
        return supervisor.supervise(options, launcher)
    launchers.follow(options, launcher)
    return None


def _run_across_nodes(command: list[str], parsed: argparse.Namespace, launcher: LauncherRank) -> int:
    try:
        options = _options_of_rank(command, parsed, launcher)
    except BadInput as error:
        joining.refuse(launcher, str(error))
        raise
    return roles.run(options, launcher)


def _options_of_rank(command: list[str], parsed: argparse.Namespace, launcher: LauncherRank) -> ScriptOptions:
    if parsed.world_size not in (None, launcher.world_size):
        raise BadInput(f"the launcher has started {launcher.world_size} ranks; leave out --world-size")
    return replace(options_of(command, parsed), world_size=None)


def options_of(command: list[str], parsed: argparse.Namespace) -> ScriptOptions:
    return ScriptOptions(
        command=command,
        world_size=parsed.world_size,
        steps=parsed.steps,
        skip=parsed.skip,
        strict=parsed.strict,
        eager=parsed.eager,
        provoke=parsed.provoke,
        seed=parsed.seed,
        dropout=parsed.dropout,
        timeout=parsed.timeout,
        known_issues=parsed.known_issues,
        report=parsed.report,
        cwd=Path.cwd(),
        environment=os.environ,  # a launcher with a single rank means its variables for the script
        profile=parsed.profile,
        as_format=parsed.as_format,
    )

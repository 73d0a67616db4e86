"""The command line of `halfcheck run`."""

import argparse
import math
import os
import shlex
import shutil
import signal
import sys
import traceback
from contextlib import closing
from typing import Any

from halfcheck.errors import BadInput, NoReference
from halfcheck.judge.script.judge import Judge
from halfcheck.report import files, script
from halfcheck.script import launchers, outcome
from halfcheck.script.launchers import Seat
from halfcheck.script.progress import Progress
from halfcheck.script.ranks import Ranks
from halfcheck.script.stop_rule import StopRule

INTERRUPTED, INTERNAL_ERROR = 2, 3
SIDE_EFFECTS = "What it did until then, such as writing files, has happened."
ABOUT = """Run a training script unchanged, judge its first optimizer steps against fp32, and stop it.
What the script does until then, such as writing files, does happen.
The exit code is 0 if it is right, 1 for a fault, and any other if there is no verdict."""


def parser() -> argparse.ArgumentParser:
    usage = "halfcheck run [options] (SCRIPT | -m MODULE) [ARGS...]"
    parser = argparse.ArgumentParser("halfcheck run", usage, ABOUT, allow_abbrev=False)
    add = parser.add_argument
    add("--world-size", type=int, metavar="N", help="start N ranks, as torchrun would (default: one plain process)")
    add("--steps", type=int, default=4, metavar="N", help="judge N steps that change something (default: 4)")
    add("--report", metavar="DIR", help="write report.json and report.html into this folder")
    add("--no-provoke", action="store_true", help="do not bring on a growth of the loss scale and an overflow")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="the time limit for each step (default: 600)")
    add("-m", dest="module", action="store_true", help="run a module, as python -m would")
    add("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]")
    return parser


def main(arguments: list[str], first: list[str]) -> int:
    """`first` holds the arguments that a launcher wants in front of the script's own."""
    options, seat = parser().parse_args(arguments), Seat.find()
    target, *rest = _checked(options, seat)
    command = [*["-m"] * options.module, target, *first, *rest]
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # and not ignored, as under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        if seat.rank:
            launchers.follow(seat, command, options.timeout)
            return 0  # or else the launcher would end rank 0 before it has given the verdict
        return _lead(options, seat, command, target, f"halfcheck run {shlex.join(arguments)}")
    except KeyboardInterrupt:
        print(f"\nNo verdict: interrupted. The script was stopped. {SIDE_EFFECTS}", file=sys.stderr)
        return INTERRUPTED
    except (BadInput, BrokenPipeError):
        raise
    except Exception:  # Python's own exit code for this is the one for a fault
        print(f"{traceback.format_exc()}No verdict: halfcheck failed; please report this.", file=sys.stderr)
        return INTERNAL_ERROR


def _checked(options: Any, seat: Seat) -> list[str]:
    command = options.command[options.command[:1] == ["--"] :]
    if not command:
        raise BadInput("halfcheck run needs a script: halfcheck run train.py, or halfcheck run -m MODULE")
    if not options.module and not os.path.exists(command[0]):
        launcher = command[0] in ("python", "python3", "torchrun", "accelerate", "deepspeed")
        raise BadInput(f"there is no file {command[0]}; " + ("give only the script" if launcher else "check the path"))
    for name in ("world_size", "steps", "timeout"):
        if (value := getattr(options, name)) is not None and not 0 < value < math.inf:
            raise BadInput(f"--{name.replace('_', '-')} is {value:g}; give a number above 0")
    if seat.ranks > 1 and options.world_size not in (None, seat.ranks):
        raise BadInput(f"the launcher has started {seat.ranks} ranks; leave out --world-size")
    if options.report and not seat.rank:
        files.require_writable(options.report)
    return command


def _lead(options: Any, seat: Seat, command: list[str], target: str, typed: str) -> int:
    pace, progress, reason = StopRule(options.steps, not options.no_provoke), Progress(), None
    ending = f"The script was stopped there. {SIDE_EFFECTS}"
    with closing(Ranks(seat, command, options.world_size if seat.ranks == 1 else None, options.timeout)) as ranks:
        judge = Judge(ranks.ask, progress.show)
        try:
            while records := ranks.next_step():
                progress.step(len(judge.history), pace.left)
                judge.see(records)
                if judge.stopped or not (order := pace.after(records)):
                    break
                ranks.resume(order)
            else:
                ending = "The script ran to its own end, so all that it does has happened."
        except NoReference as error:
            reason, ending = str(error), f"The script did not finish. {SIDE_EFFECTS}"
            if any(records[0].provoked for records in judge.history[-2:]):
                ending += " If it cannot take a provoked step, pass --no-provoke."
    open_question = judge.conclude(not options.no_provoke)
    reason = reason or (None if judge.verdict.findings else open_question)
    report = outcome.report(judge, reason, ranks.crash, target, typed, options.world_size or seat.ranks)
    print(*script.lines(report, min(shutil.get_terminal_size((100, 24)).columns, 120), ending), sep="\n", flush=True)
    if options.report:
        print(f"report: {files.write(options.report, report)}")
    return report["exit_code"]

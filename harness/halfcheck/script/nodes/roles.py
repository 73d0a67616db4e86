"""What each rank's command does in a launch on several machines. All of them exit with rank 0's code."""

import signal
import sys
from multiprocessing.connection import Connection

from halfcheck.errors import NoReference
from halfcheck.processes import torchrun
from halfcheck.script import supervisor
from halfcheck.script.launchers import LauncherRank
from halfcheck.script.nodes import joining, relay
from halfcheck.script.nodes.followers import Followers
from halfcheck.script.options import ScriptOptions
from halfcheck.script.outcome import NO_VERDICT, RIGHT


def run(options: ScriptOptions, launcher: LauncherRank) -> int:
    """Do this rank's part, and return the exit code."""
    links = joining.join(launcher, options)
    if launcher.rank == 0:
        return _lead(options, launcher, links)
    return _follow(options, launcher, links[0])


def _lead(options: ScriptOptions, launcher: LauncherRank, links: dict[int, Connection]) -> int:
    followers = Followers(launcher, links)
    code = NO_VERDICT
    try:
        result = supervisor.supervise(options, launcher, followers)
        _ignore_launcher()
        print(result.text, flush=True)
        code = result.exit_code
    except KeyboardInterrupt:
        if followers.loss:  # torchrun may have noticed that too, and answered it with a signal
            print(f"halfcheck: {followers.loss}.", file=sys.stderr)
        raise
    finally:
        _ignore_launcher()
        torchrun.dismiss(links, code)
    return code


def _follow(options: ScriptOptions, launcher: LauncherRank, link: Connection) -> int:
    try:
        code = relay.follow(options, launcher, link)
    except NoReference as error:
        _ignore_launcher()
        print(f"No verdict: {error}. The script was stopped. {supervisor.SIDE_EFFECTS}", file=sys.stderr)
        return NO_VERDICT
    _ignore_launcher()
    if code != RIGHT and launcher.is_first_on_node:
        print("halfcheck: the run did not pass; the output of rank 0's node says why.", file=sys.stderr)
    return code


def _ignore_launcher() -> None:
    """Keep the last words and the exit code. torchrun sends SIGTERM to all its ranks once one has failed."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

"""Links the ranks of several machines, and makes sure that they can work together before any script starts."""

import hashlib
import os
import socket
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from halfcheck.errors import BadInput
from halfcheck.processes import torchrun
from halfcheck.report.document import own_versions
from halfcheck.script.launchers import LauncherRank
from halfcheck.script.options import ScriptOptions

PACKAGE = Path(__file__).parents[2]
REFUSAL = "refusal"
REFUSAL_WAIT = 30.0  # seconds for which a rank that cannot start waits to tell the others
SILENCE_SECONDS = 60  # after which a machine that does not answer counts as lost
KEEPALIVE_SECONDS = 10


def join(launcher: LauncherRank, options: ScriptOptions) -> dict[int, Connection]:
    """Return this process's links, by the rank at their far end. Raise `BadInput` if the ranks do not match."""
    links = _join(launcher, _facts(options), min(options.timeout, torchrun.JOIN_WAIT))
    for link in links.values():
        _limit_silence(link)
    return links


def refuse(launcher: LauncherRank, reason: str) -> None:
    """Tell the other ranks why this one cannot start, so that they do not wait for it."""
    with suppress(BadInput):
        _join(launcher, {REFUSAL: reason}, REFUSAL_WAIT)


def _join(launcher: LauncherRank, facts: dict[str, str], wait: float) -> dict[int, Connection]:
    def complaint(rank: int, theirs: dict[str, str]) -> str | None:
        if REFUSAL in facts:
            return f"rank 0 cannot start: {facts[REFUSAL]}"
        if REFUSAL in theirs:
            return f"rank {rank} cannot start: {theirs[REFUSAL]}"
        return torchrun.difference(facts, rank, theirs)

    links = torchrun.join(launcher.rank, launcher.world_size, wait)
    torchrun.agree(launcher.rank, links, facts, complaint)
    return links


def _facts(options: ScriptOptions) -> dict[str, str]:
    """Return what all ranks must share, as plain text that any release can read.

    The script's path and arguments may differ between machines, and only rank 0 writes a report or reads known issues.
    """
    return {
        "halfcheck": f"{own_versions()['halfcheck']} (source {_source_digest()})",
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "torch": str(torch.__version__),
        "the command": "profile" if options.profile else "run",
        "--as": options.as_format or "none",
        "--steps": str(options.steps),
        "--skip": str(options.skip),
        "--timeout": f"{options.timeout:g}",
        "--strict": _on_or_off(options.strict),
        "--eager": _on_or_off(options.eager),
        "--no-provoke": _on_or_off(not options.provoke),
        "--seed": "none" if options.seed is None else str(options.seed),
        "--no-dropout": _on_or_off(not options.dropout),
    }


def _on_or_off(is_given: bool) -> str:
    return "it on" if is_given else "it off"


def _source_digest() -> str:
    """Tell apart two checkouts that carry the same version number, whose records may differ all the same."""
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


def _limit_silence(link: Connection) -> None:
    """Have the system break the link to a machine that has lost its power or its network, and so cannot hang up."""
    with socket.socket(fileno=os.dup(link.fileno())) as end:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEPALIVE_SECONDS)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE_SECONDS * 1000)

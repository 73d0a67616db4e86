"""Notices and words the loss of a rank or of its launcher."""

import os

from halfcheck.errors import NoReference
from halfcheck.script.launchers import LauncherRank


def lost_rank(rank: int) -> str:
    return f"rank {rank} was lost: its halfcheck was ended, or its machine cannot be reached"


def require_launcher(launcher: LauncherRank) -> None:
    """Raise `NoReference` if torchrun is gone. Its ranks outlive a SIGKILL to it, and nothing else would end them."""
    if os.getppid() != launcher.parent:
        raise NoReference(f"rank {launcher.rank} was lost: the launcher on its node was ended")

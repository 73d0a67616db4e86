"""Where a script's ranks find the process that supervises them."""

import os
import secrets
import stat
import tempfile
from pathlib import Path

from halfcheck.errors import BadInput

POLL_SECONDS = 0.05
LONGEST_FOLDER = 60  # characters; the path of a socket has about 100 at most


def address(name: str) -> Path:
    """Return the path for a socket. What comes through it is unpickled, so no other user may reach its folder."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > LONGEST_FOLDER:
        parent = "/tmp"
    folder = Path(parent, f"halfcheck-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode != stat.S_IFDIR | 0o700:
        raise BadInput(f"{folder} is not a private folder of yours; remove it, or set TMPDIR")
    return folder / name


def new_address() -> Path:
    """Return a path that no other run uses, in this process or another."""
    return address(secrets.token_hex(8))

"""Writes and reads report folders."""

import json
import tempfile
from pathlib import Path

from halfcheck.errors import BadInput
from halfcheck.report.document import Report


def require_writable(folder: str) -> None:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BadInput(f"--report {folder}: {error.strerror}; give a folder that you can write to") from None


def write(folder: str, report: Report) -> Path:
    path = Path(folder) / "report.json"
    path.write_text(json.dumps(report, allow_nan=False, separators=(",", ":")))
    return path

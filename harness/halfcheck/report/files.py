"""Writes and reads report folders."""

import json
import os
import tempfile
import uuid
from pathlib import Path

import msgspec

from halfcheck import user_files
from halfcheck.errors import BadInput
from halfcheck.report import page, profile, profile_page, shape
from halfcheck.report.document import KIND, VERSION, Report
from halfcheck.report.profile import Profile

JSON, HTML = "report.json", "report.html"
MOST_MIB = 256  # some 200,000 cases
GIVE = "give the report.json that `{}` wrote, or its folder"
AGAIN = "copy it again, or write a new one with `{}`"


def require_writable(folder: str) -> None:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BadInput(f"--report {folder}: {error.strerror}; give a folder that you can write to") from None


def write(folder: str | Path, report: Report) -> Path:
    """Write the JSON and the page, and return the page's path."""
    texts = {JSON: json.dumps(report, allow_nan=False, separators=(",", ":")), HTML: page.render(report)}
    write_whole(Path(folder), texts)
    return Path(folder) / HTML


def write_of_script(folder: Path, report: Report, found: Profile | None) -> list[Path]:
    """Write a script's report and its profile, if it has one, and return the paths of the pages."""
    if found is None:
        return [write(folder, report)]
    # JSON has no infinity, and msgspec writes null in its place.
    pages = [write(folder, report | {profile.KEY: json.loads(msgspec.json.encode(found))}), folder / profile.PAGE]
    write_whole(folder, {profile.PAGE: profile_page.render(found, report["cases"][0]["command"])})
    return pages


def write_whole(folder: Path, texts: dict[str, str]) -> None:
    """Write each text to the file of its name. All are whole before any replaces an old file."""
    # Not from tempfile, whose files only their owner can read.
    drafts = {name: folder / f".{name}.{uuid.uuid4().hex}" for name in texts}
    folder.mkdir(parents=True, exist_ok=True)
    try:
        for name, draft in drafts.items():
            with draft.open("xb") as file:
                file.write(texts[name].encode())
                file.flush()
                os.fsync(file.fileno())
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def read(path: str | Path, command: str = "halfcheck --report DIR") -> Report:
    """Return a report. Messages name `command` as the way to make one."""
    give, again = GIVE.format(command), AGAIN.format(command)
    path = Path(path)
    path = path / JSON if os.path.isdir(path) else path
    try:
        report = user_files.load(path, json.loads, MOST_MIB)
    except BadInput as error:
        raise BadInput(f"{path}: {error}; {give}") from None
    except ValueError as error:
        raise BadInput(f"{path} {_why_unparsed(error, give, again)}") from None
    if not isinstance(report, dict) or report.get("format") != KIND:
        raise BadInput(f'{path} is not a halfcheck report: it lacks "format": "{KIND}"; {give}')
    version = report.get("version")
    if type(version) is int and version > VERSION:
        raise BadInput(
            f"{path} has report format {version}, and this halfcheck reads up to {VERSION}; upgrade halfcheck"
        )
    if problem := shape.first_problem(report):
        raise BadInput(f"{path} is malformed: {problem}; {again}")
    return report


def _why_unparsed(error: ValueError, give: str, again: str) -> str:
    text = getattr(error, "doc", "{").lstrip()
    if not text:
        return f"is empty; {again}"
    if text.startswith("{"):
        return f"is cut off or damaged ({error}); {again}"
    return f"is not a halfcheck report: it is not JSON; {give}"

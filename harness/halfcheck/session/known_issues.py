"""Known issues: faults that are expected, each matched by its measured signature and nothing wider."""

import difflib
import re
import tomllib
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from halfcheck.errors import BadInput
from halfcheck.judge.verdict import CHECKS, Finding
from halfcheck.spec.case import Case

FORMAT = 1
BUILT_IN = Path(__file__).with_name("known_issues.toml")


@dataclass(frozen=True)
class Issue:
    id: str
    description: str
    package: str
    signatures: tuple[str, ...]
    """Each of these is written as check:signature."""
    versions: str = ""
    strategies: tuple[str, ...] = ("*",)
    scenarios: tuple[str, ...] = ("*",)
    precisions: tuple[str, ...] = ("*",)
    ratio: tuple[float, ...] = ()
    message: str = ""
    shown_by: tuple[str, ...] = ()
    """These test ids should show the issue, so its absence from them is reported."""
    confirmed: tuple[str, ...] = ()
    """Each is written as "VERSION on DEVICE". On those, a test that should show the issue fails if it does not."""
    world_sizes: tuple[float, ...] = ()

    def applies(self, case: Case, versions: dict[str, str]) -> bool:
        version = versions.get(self.package)
        return (
            version is not None
            and SpecifierSet(self.versions).contains(version, prereleases=True)
            and case.ranks in (self.world_sizes or [case.ranks])
            and any(_matches(name, self.strategies) for name in (case.strategy, case.same_as) if name)
            and _matches(case.scenario.name, self.scenarios)
            and _matches(case.precision, self.precisions)
        )

    def covers(self, finding: Finding, signature: str) -> bool:
        in_range = not self.ratio or (finding.ratio is not None and self.ratio[0] <= finding.ratio <= self.ratio[1])
        return (
            f"{finding.check}:{signature}" in self.signatures
            and in_range
            and bool(re.search(self.message, str(finding)))
        )

    def is_due(self, case: Case) -> bool:
        return _matches(case.id, self.shown_by)

    def is_confirmed(self, versions: dict[str, str], device: str) -> bool:
        return f"{Version(versions[self.package]).public} on {device}" in self.confirmed


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def explain(finding: Finding, issues: list[Issue]) -> list[Issue]:
    """Return the issues that account for the finding, or none unless every part of its signature has one."""
    found = [next((issue for issue in issues if issue.covers(finding, part)), None) for part in finding.signature]
    return [] if None in found else [issue for issue in found if issue]


def load(path: Path) -> list[Issue]:
    try:
        raw = path.read_bytes()
        document = tomllib.loads(raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise BadInput(f"cannot read the known issues in {path}: {error.strerror}") from None
    except ValueError as error:
        raise BadInput(f"{path} is not valid TOML in UTF-8: {error}") from None
    if (version := document.pop("format", FORMAT)) != FORMAT:
        raise BadInput(f"{path} has format {version!r}, and this halfcheck reads format {FORMAT}; upgrade halfcheck")
    entries = document.pop("issue", [])
    if document or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise BadInput(f"{path}: each entry must begin with [[issue]]; found {next(iter(document), 'issue')!r}")
    issues = []
    for number, entry in enumerate(entries, 1):
        try:
            issues.append(_parse(entry))
        except (ValueError, msgspec.ValidationError, InvalidSpecifier, InvalidVersion, re.error) as error:
            raise BadInput(f"{path}, issue {entry.get('id', number)}: {error}") from None
    return issues


def _parse(entry: dict[str, Any]) -> Issue:
    kinds = {field.name: field.type for field in fields(Issue)}
    for key in entry.keys() - kinds.keys():
        guess = "".join(f" (did you mean {near}?)" for near in difflib.get_close_matches(key, kinds, 1))
        raise ValueError(f"unknown key {key!r}{guess}; the keys are {', '.join(kinds)}")
    if missing := [key for key in ("id", "description", "package", "signatures") if not entry.get(key)]:
        raise ValueError(f"{missing[0]} is missing")
    # A single value stands for a list of one.
    lists = {key: [value] for key, value in entry.items() if kinds[key] is not str and not isinstance(value, list)}
    issue = msgspec.convert(entry | lists, Issue)
    SpecifierSet(issue.versions)
    re.compile(issue.message)
    if issue.ratio and (len(issue.ratio) != 2 or issue.ratio[0] > issue.ratio[1]):
        raise ValueError("ratio must be [lowest, highest]")
    for place in issue.confirmed:
        if not re.fullmatch(r"\S+ on (cpu|cuda)", place):
            raise ValueError(f'confirmed holds {place!r}; write it like "1.2.3 on cpu"')
    for signature in issue.signatures:
        check, _, name = signature.partition(":")
        if check not in CHECKS or not name:
            raise ValueError(f"write {signature!r} as check:signature, with a check out of {', '.join(CHECKS)}")
        if check == "run" and not (name == "raised" and issue.message):
            raise ValueError("of failed runs only run:raised can be known, and it needs a message to match")
        if name == "unexplained" and not issue.ratio:
            raise ValueError(f"{signature} would match any wrong gradient; add ratio = [lowest, highest]")
    return issue

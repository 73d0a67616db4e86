"""Known issues: faults that are expected, each matched by its measured signature and nothing wider."""

import difflib
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from halfcheck import user_files
from halfcheck.errors import BadInput
from halfcheck.judge.verdict import AS_IF, CHECKS, SIGNATURES, Finding
from halfcheck.spec.case import Case
from halfcheck.spec.scenario import Scenario

FORMAT = 1
BUILT_IN = Path(__file__).with_name("known_issues.toml")
CONTENTS = (
    *("sgd", "adam", "adamw", "momentum", "weight_decay", "groups", "default", "foreach", "fused", "own"),
    *(
        "accumulation",
        "clip_norm",
        "clip_value",
        "scheduler",
        "resume",
        "inf",
        "nan",
        "element",
        "huge",
        "tiny",
        "zero",
    ),
)
# tomllib's time and memory grow with the square of a dotted key's length.
KEY = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
LONG_KEY = re.compile(rf"(?<![\w\\-])(?:{KEY}[ \t]*+\.[ \t]*+){{{user_files.MOST_LEVELS}}}")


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
    contains: tuple[str, ...] = ()
    """The scenario must have all of these, out of `CONTENTS`."""
    as_if: str = ""
    """The finding must be just what this mistake, a key of `AS_IF`, predicts."""
    workaround: str = ""
    free_in: tuple[str, ...] = ()
    """The releases of the package that were measured, and do not have the fault."""

    def applies(self, case: Case, versions: dict[str, str]) -> bool:
        version = versions.get(self.package)
        return (
            version is not None
            and SpecifierSet(self.versions).contains(version, prereleases=True)
            and case.ranks in (self.world_sizes or [case.ranks])
            and any(_matches(name, self.strategies) for name in (case.strategy, case.same_as) if name)
            and _matches(case.scenario.name, self.scenarios)
            and contents(case.scenario).issuperset(self.contains)
            and _matches(case.precision, self.precisions)
        )

    def covers(self, finding: Finding, signature: str) -> bool:
        return (
            f"{finding.check}:{signature}" in self.signatures
            and (not self.ratio or self._in_range(finding))
            and self.as_if in ("", finding.as_if)
            and bool(re.search(self.message, str(finding)))
        )

    def _in_range(self, finding: Finding) -> bool:
        """A range without 1 stands for a wrong factor, from which no tensor may stray by more than its width."""
        low, high = self.ratio
        within = finding.ratio is not None and low <= finding.ratio <= high
        return within and (low <= 1 <= high or finding.stray <= high - low)

    def is_due(self, case: Case) -> bool:
        return _matches(case.id, self.shown_by)

    def is_confirmed(self, versions: dict[str, str], device: str) -> bool:
        return f"{Version(versions[self.package]).public} on {device}" in self.confirmed


def contents(scenario: Scenario) -> set[str]:
    optimizer = scenario.optimizer
    groups = [optimizer, *(replace(optimizer, **dict(group.settings)) for group in optimizer.groups)]
    settings = {
        "momentum": any(group.momentum for group in groups),
        "weight_decay": any(group.weight_decay for group in groups),
        "groups": optimizer.groups,
        "accumulation": scenario.accumulation > 1,
        "clip_norm": scenario.clip_norm,
        "clip_value": scenario.clip_value,
        "scheduler": scenario.schedule,
        "resume": scenario.save_after is not None,
    }
    found = {word for word, present in settings.items() if present} | {event.kind for event in scenario.events}
    return found | {word for group in groups for word in (group.kind, group.kernel)}


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def explain(finding: Finding, issues: list[Issue]) -> list[Issue]:
    """Return the issues that account for the finding, or none unless every part of its signature has one."""
    found = [next((issue for issue in issues if issue.covers(finding, part)), None) for part in finding.signature]
    return [] if None in found else [issue for issue in found if issue]


def why_unmatched(issue: Issue, packages: Collection[str]) -> str:
    """Say what to do about an entry that matched nothing in a run of these packages."""
    if issue.package not in packages:
        return f"its package is {issue.package}, and this run has {', '.join(packages)}"
    for check, _, name in (signature.partition(":") for signature in issue.signatures):
        if name not in SIGNATURES[check]:
            return f"{check} has no signature {name}; it has {', '.join(SIGNATURES[check])}"
    return "if it is fixed, remove it"


def load(path: Path) -> list[Issue]:
    try:
        document = user_files.load(path, _toml)
    except BadInput as error:
        raise BadInput(f"the known issues in {path}: {error}") from None
    except ValueError as error:
        raise BadInput(f"{path} is not valid TOML: {error}") from None
    version = document.pop("format", FORMAT)
    if type(version) is int and version > FORMAT:
        raise BadInput(f"{path} has format {version}, and this halfcheck reads format {FORMAT}; upgrade halfcheck")
    if version != FORMAT:
        raise BadInput(f"{path} has format {version!r}; write format = {FORMAT}, a number without quotes")
    entries = document.pop("issue", [])
    if document or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        found = f"; found {next(iter(document))!r}" if document else ""
        raise BadInput(f"{path}: each entry must begin with [[issue]], in double brackets{found}")
    issues = []
    for number, entry in enumerate(entries, 1):
        try:
            issues.append(_parse(entry))
        except (ValueError, msgspec.ValidationError) as error:
            raise BadInput(f"{path}, issue {entry.get('id', number)}: {error}") from None
    return issues


def _toml(text: str) -> dict[str, Any]:
    if LONG_KEY.search(text):
        raise BadInput(user_files.TOO_DEEP)
    return tomllib.loads(text)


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
    try:
        SpecifierSet(issue.versions)
        re.compile(issue.message)
    except InvalidSpecifier:
        raise ValueError(f'versions is {issue.versions!r}; write a range such as "==1.2.*" or ">=1.2,<2"') from None
    except (re.error, OverflowError) as error:
        raise ValueError(f"message is not a regular expression ({error}); escape its brackets") from None
    except RecursionError:
        raise ValueError("the brackets of message are nested too deeply") from None
    for key, words, allowed in (("contains", issue.contains, CONTENTS), ("as_if", filter(None, [issue.as_if]), AS_IF)):
        if unknown := [word for word in words if word not in allowed]:
            raise ValueError(f"{key} holds {unknown[0]!r}; it takes {', '.join(allowed)}")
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

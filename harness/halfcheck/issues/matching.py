"""Known issues: faults that are expected, each matched by its measured signature and nothing wider."""

import fnmatch
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from halfcheck.issues.traits import RunTraits
from halfcheck.judge.checks import SIGNATURES
from halfcheck.judge.verdict import Finding
from halfcheck.spec.factors import with_simpler
from halfcheck.words import did_you_mean


@dataclass(frozen=True)
class Issue:
    """One entry of a known-issues file. docs/known-issues.md explains the keys."""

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
    """The run must have all of these, out of `CONTENTS`."""
    as_if: str = ""
    """The finding must be just what this mistake, a key of `AS_IF`, predicts."""
    workaround: str = ""
    free_in: tuple[str, ...] = ()
    """The releases of the package that were measured, and do not have the fault."""
    tags: tuple[str, ...] = ()
    """The finding must have all of these tags."""
    parameters: tuple[str, ...] = ()
    """The weight that the finding names must match one of these patterns."""
    factors: tuple[str, ...] = ()
    """The run must be a combination that has a value for each of these patterns, or a special case of one."""

    def applies(self, run: RunTraits) -> bool:
        version = run.versions.get(self.package)
        return (
            version is not None
            and SpecifierSet(self.versions).contains(version, prereleases=True)
            and run.ranks in (self.world_sizes or [run.ranks])
            and any(_matches(name, self.strategies) for name in (run.strategy, *run.other_strategies))
            and _matches(run.scenario, self.scenarios)
            and run.contents.issuperset(self.contains)
            and self.has_its_factors_in(run.factors or ())
            and _matches(run.precision, self.precisions)
        )

    def has_its_factors_in(self, values: Iterable[str]) -> bool:
        return not self.factors_lacking_in(values)

    def factors_lacking_in(self, values: Iterable[str]) -> list[str]:
        held = with_simpler(values)
        return [pattern for pattern in self.factors if not fnmatch.filter(held, pattern)]

    def covers(self, finding: Finding, signature: str) -> bool:
        return (
            f"{finding.check}:{signature}" in self.signatures
            and (not self.ratio or self._in_range(finding))
            and self.as_if in ("", finding.as_if)
            and set(finding.tags).issuperset(self.tags)
            and (not self.parameters or _matches(finding.parameter or "", self.parameters))
            and bool(re.search(self.message, str(finding)))
        )

    def _in_range(self, finding: Finding) -> bool:
        """A range without 1 stands for a wrong factor, from which no tensor may stray by more than its width."""
        low, high = self.ratio
        within = finding.ratio is not None and low <= finding.ratio <= high
        return within and (low <= 1 <= high or finding.stray <= high - low)

    @property
    def excuses_any_gradient(self) -> bool:
        """Whether this entry accepts a gradient however wrong it is. Such a gradient counts as not tested."""
        return self.ratio == (-math.inf, math.inf)

    def is_due(self, run: RunTraits) -> bool:
        return _matches(run.id, self.shown_by)

    def is_confirmed(self, versions: dict[str, str], device: str) -> bool:
        return f"{Version(versions[self.package]).public} on {device}" in self.confirmed


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def explain(finding: Finding, issues: list[Issue]) -> list[Issue]:
    """Return the issues that account for the finding, or none unless every part of its signature has one."""
    found = [next((issue for issue in issues if issue.covers(finding, part)), None) for part in finding.signature]
    return [] if None in found else [issue for issue in found if issue]


def warnings(
    own: list[Issue],
    matched: Collection[str],
    packages: Collection[str],
    strategies: Collection[str],
    values: Collection[str] = (),
) -> list[str]:
    """Return a warning for each of a user's issues whose id is not among those that `matched` in a run."""
    unmatched = {issue.id: issue for issue in own if issue.id not in matched}
    reasons = {name: why_unmatched(issue, packages, strategies, values) for name, issue in unmatched.items()}
    return [f"warning: your known issue {name} matched nothing in this run; {why}" for name, why in reasons.items()]


def why_unmatched(
    issue: Issue, packages: Collection[str], strategies: Collection[str], values: Collection[str] = ()
) -> str:
    """Say what to do about an entry that matched nothing in a run of these packages, strategies and values."""
    if issue.package not in packages:
        return f"its package is {issue.package}, and this run has {', '.join(packages)}"
    if not any(_matches(name, issue.strategies) for name in strategies):
        return f"its strategies are {', '.join(issue.strategies)}, and this run has {', '.join(strategies)}"
    for check, _, name in (signature.partition(":") for signature in issue.signatures):
        if name not in SIGNATURES[check]:
            return f"{check} has no signature {name}; it has {', '.join(SIGNATURES[check])}"
    if lacking := issue.factors_lacking_in(values):
        guess = did_you_mean(lacking[0], with_simpler(values))
        return f"no case has the value {lacking[0]}{guess} that its factors ask for"
    return "if it is fixed, remove it; if not, one of its keys differs from the finding"

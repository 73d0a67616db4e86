"""Known issues: faults that are expected, each matched by its measured signature and nothing wider."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from halfcheck.judge.verdict import SIGNATURES, Finding
from halfcheck.spec.case import Case
from halfcheck.spec.policy import PRACTICES
from halfcheck.spec.scenario import Scenario

CONTENTS = (
    *("sgd", "adam", "adamw", "rmsprop", "adafactor", "muon", "other", "momentum", "weight_decay", "groups"),
    *("default", "foreach", "fused", "own"),
    *("accumulation", "clip_norm", "clip_value", "scheduler", "resume"),
    *("inf", "nan", "element", "huge", "tiny", "zero", "vast"),
    *("own_loss", "non_causal", "label_smoothing"),
    *PRACTICES,
)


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
        "epochs": scenario.epoch,
        "load_weights": scenario.load == "weights" and not scenario.option("module_only"),
        "own_loss": scenario.option("loss") == "subclass",
        "non_causal": scenario.option("non_causal"),
        "label_smoothing": dict(scenario.option("settings", ())).get("label_smoothing_factor"),
        "export": scenario.load == "export",
        "other_ranks": scenario.load == "other_ranks",
        **dict.fromkeys(scenario.needs, True),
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

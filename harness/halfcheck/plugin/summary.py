"""The header, the closing summary and the report. They run in the one process that sees every outcome."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import pytest

from halfcheck.isolation import devices
from halfcheck.report import document, files, terminal
from halfcheck.session.outcome import Outcome
from halfcheck.session.session import Session


class Summary:
    def __init__(self, config: pytest.Config, ours: Session) -> None:
        self._config, self._ours = config, ours
        self._tally = terminal.Tally()
        self._kept: list[Outcome] = []
        self._known: dict[str, tuple[str, str, str]] = {}  # description, and the first case with its figure
        self._counts: Counter[str] = Counter()
        self._fixed: set[str] = set()
        self._ran = False
        self._written: str | None = None

    def pytest_report_header(self) -> list[str]:
        ours = self._ours
        declarations = ours.declarations.values()
        versions = ", ".join(f"{name} {version}" for name, version in document.versions(declarations).items())
        lines = [
            versions,
            f"device: {devices.describe(ours.device)}, ranks: {ours.ranks}, "
            f"isolation: {ours.options.isolation}, seed: {ours.options.seed}",
            f"strategies: {', '.join(ours.declarations)}",
        ]
        if ours.not_installed:
            lines.append(f"not installed: {', '.join(source.name for source in ours.not_installed)}")
        lines += dict.fromkeys(f"CPU shim: {shim}" for each in declarations for shim in each.shims)
        lines += [f"workload: {note}" for note in (ours.fitted.notes if ours.fitted else ())]
        for name, each in ours.declarations.items():
            lines += [f"{name}: {note}" for note in each.notes]
            lines += [f"{name}: leaves out {len(left)} cases: {why}" for why, left in each.refusals.items()]
            lines += [] if each.cases else [f"{name}: has no case in this precision"]
        return lines

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        outcome: Outcome | None = report.__dict__.pop("halfcheck", None)
        if outcome is None:
            return
        self._ran = True
        self._tally.add(outcome)
        self._fixed.update(outcome["looks_fixed"])
        self._counts.update(outcome["known"].keys())
        for name, description in outcome["known"].items():
            finding = next(each for each in outcome["findings"] if name in each["known"])
            example = (description, outcome["id"], finding["text"].partition("\n")[0])
            simpler = len(finding["signature"]) == 1 and " + " in self._known.get(name, example)[2]
            if name not in self._known or simpler:
                self._known[name] = example
        if self._config.option.report or self._ours.fitted:
            self._kept.append(outcome)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        ours, option = self._ours, self._config.option
        if not option.report or option.collectonly:
            return
        environment = {
            "device": ours.device,
            "hardware": devices.describe(ours.device),
            "ranks": ours.ranks,
            "seed": ours.options.seed,
            "workload": ours.options.workload,
            "notes": ours.fitted.notes if ours.fitted else [],
            "not_installed": [source.name for source in ours.not_installed],
        }
        report = document.build(environment, list(ours.declarations.values()), self._kept, int(session.exitstatus))
        try:
            self._written = f"report: {files.write(option.report, report)}"
        except OSError as error:
            self._written = f"ERROR: the report could not be written to {option.report}: {error.strerror}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.INTERNAL_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._ran:
            terminalreporter.section("halfcheck")
        for line in [*(self._lines() if self._ran else ()), *filter(None, [self._written])]:
            terminalreporter.line(line, yellow=line.startswith("warning"))

    def _lines(self) -> Iterator[str]:
        yield from self._tally.lines()
        if self._ours.fitted:
            yield ""
            outcomes = sorted(self._kept, key=lambda outcome: outcome["id"])
            yield from (line for outcome in outcomes for line in terminal.details(outcome))
            if measured := [outcome for outcome in outcomes if outcome["layers"]]:
                plainest = max(measured, key=lambda outcome: outcome["scenario"] == "model_plain")
                yield from ("", *terminal.layers(plainest, everything=self._config.option.verbose > 0))
        for name, (description, case, figure) in sorted(self._known.items()):
            count = self._counts[name]
            yield from (
                "",
                f"known issue {name}, in {count} case{'s' * (count > 1)}: {description}",
                f"  {case}: {figure}",
            )
        for name in sorted(self._fixed - self._known.keys()):
            yield f"known issue {name} looks fixed here: the cases that should show it passed"
        for name in dict.fromkeys(issue.id for issue in self._ours.own_issues if issue.id not in self._known):
            yield f"warning: your known issue {name} matched nothing in this run; if it is fixed, remove it"

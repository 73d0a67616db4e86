"""Writes the header, the closing summary and the report, in the one process that sees every outcome."""

from collections.abc import Generator
from typing import Any

import pytest

from halfcheck.issues import matching
from halfcheck.processes import devices
from halfcheck.report import document, files, overview, terminal
from halfcheck.report.faults import counted
from halfcheck.report.outcome import Outcome
from halfcheck.suite.pairs import coverage
from halfcheck.suite.session import Session

COLOURS = {"passed": "green", "affected": "yellow", "failed": "red", "incomplete": "red"}


class Summary:
    def __init__(self, config: pytest.Config, ours: Session) -> None:
        self._config = config
        self._ours = ours
        self._hardware = ours.hardware  # asked now, since under xdist this process closes its session early
        self._outcomes: list[Outcome] = []
        self._report: document.Report | None = None
        self._written: str | None = None

    def pytest_report_header(self) -> list[str]:
        ours = self._ours
        declarations = ours.declarations.values()
        versions = ", ".join(f"{name} {version}" for name, version in ours.versions.items())
        lines = [
            versions,
            f"device: {self._hardware}, ranks: {ours.ranks}, "
            f"isolation: {ours.options.isolation}, seed: {ours.options.seed}",
            f"strategies: {', '.join(ours.declarations)}",
        ]
        if ours.not_installed:
            lines.append(f"not installed: {', '.join(source.name for source in ours.not_installed)}")
        lines += dict.fromkeys(f"CPU shim: {shim}" for each in declarations for shim in each.shims)
        if ours.fitted:
            lines += [f"workload: {note}" for note in ours.fitted.notes]
        for name, each in ours.declarations.items():
            lines += [f"{name}: {note}" for note in each.notes]
            lines += [f"{name}: leaves out {counted(len(left), 'case')}: {why}" for why, left in each.refusals.items()]
            if not (each.cases or each.refusals):
                lines.append(f"{name}: has no case in this precision")
        return lines

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if outcome := report.__dict__.pop("halfcheck", None):
            self._outcomes.append(outcome)

    # The outermost wrapper, so that the verdict comes after pytest's own last line, which is green for known issues.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        if not self._config.option.collectonly:
            self._finish(session)
        yield
        reporter = self._config.pluginmanager.getplugin("terminalreporter")
        if reporter and self._report and self._outcomes:
            state, headline = overview.headline(self._report | {"exit_code": int(session.exitstatus)})
            reporter.write_line(headline, bold=True, **{COLOURS[state]: True})

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._report and self._outcomes:
            terminalreporter.section("halfcheck")
            summary = terminal.TerminalSummary(
                self._report, terminalreporter._tw.fullwidth, self._config.option.verbose > 0
            )
            for line in summary.lines():
                terminalreporter.line(line, yellow=line.startswith("Affected by"))
            matched, strategies = self._report["known_issues"], self._report["strategies"]
            values = {value for case in self._report["cases"] for value in case.get("factors", ())}
            for warning in matching.warnings(self._ours.own_issues, matched, self._ours.versions, strategies, values):
                for line in summary.wrap(warning):
                    terminalreporter.line(line, yellow=True)
        if self._written:
            terminalreporter.line(self._written)

    def _finish(self, session: pytest.Session) -> None:
        ours = self._ours
        folder = self._config.option.report
        if not session.exitstatus and {outcome["status"] for outcome in self._outcomes} == {"skipped"}:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
        environment = {
            "device": ours.device,
            "hardware": self._hardware,
            "ranks": ours.ranks,
            "seed": ours.options.seed,
            "workload": ours.options.workload,
            "notes": ours.fitted.notes if ours.fitted else [],
            "not_installed": [source.name for source in ours.not_installed],
            "not_tested": [*(ours.fitted.not_tested if ours.fitted else ()), *devices.not_tested(ours.device)],
            "versions": ours.versions,
        }
        strategies = {name: each.for_report() for name, each in ours.declarations.items()}
        self._report = document.build(environment, strategies, self._outcomes, ours.issues, int(session.exitstatus))
        if pairs := list(coverage.of_run(ours.declarations, self._outcomes)):
            self._report["pairs"] = pairs
        try:
            if folder:
                self._written = f"report: {files.write(folder, self._report)}"
        except OSError as error:
            self._written = f"ERROR: the report could not be written to {folder}: {error.strerror}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.INTERNAL_ERROR

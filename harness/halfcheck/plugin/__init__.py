"""The pytest plugin. It is opt-in, since options such as --device would collide with other projects' own."""

import gc
import os
import signal
import sys
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, nullcontext

import pytest

from halfcheck.errors import BadInput
from halfcheck.plugin import options
from halfcheck.plugin.ranks import Ranks
from halfcheck.plugin.summary import Summary
from halfcheck.processes import torchrun
from halfcheck.report import files
from halfcheck.report.outcome import Outcome
from halfcheck.spec.case import Case
from halfcheck.suite import lanes
from halfcheck.suite.session import Session

SESSION = pytest.StashKey[Session]()
CASES = pytest.StashKey[list[Case]]()
LANES = pytest.StashKey[lanes.Lanes]()
OUTCOME = pytest.StashKey[Outcome]()
RANKS = pytest.StashKey[Ranks]()
QUIET = 3.0  # seconds without news before progress is shown, and between two lines of it
_last_news = 0.0


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "wide: part of halfcheck's wide grid, which runs only with --wide or -m wide")
    if (config.option.jobs or 1) > 1 and (reason := _one_at_a_time(config)):
        raise pytest.UsageError(f"--jobs {config.option.jobs} cannot be used with {reason}; leave one of them out")
    if (seat := torchrun.seat()) and not config.option.help:
        if getattr(config.option, "numprocesses", None):
            raise pytest.UsageError("-n cannot be used under torchrun, whose ranks all work on one case at a time")
        config.stash[RANKS] = Ranks(config, seat)
        config.pluginmanager.register(config.stash[RANKS])


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    cleanup = ExitStack()
    config.add_cleanup(cleanup.close)
    cleanup.callback(_restore_sigterm, signal.signal(signal.SIGTERM, signal.default_int_handler))
    gc.freeze()  # else every full collection, and the exit, walks through all that torch has imported
    ranks = config.stash.get(RANKS, None)
    reports = not hasattr(config, "workerinput") and not (ranks and ranks.follows)
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) if hasattr(config, "workerinput") else 0
    try:
        links = ranks.join() if ranks else {}
        if reports and config.option.report:
            files.require_writable(config.option.report)
        ours = cleanup.enter_context(Session(options.read(config), _progress(config), links, worker))
        config.stash[SESSION], config.stash[CASES] = ours, ours.collect()
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None
    if ranks:
        ranks.ours = ours
    if reports:
        config.pluginmanager.register(Summary(config, ours))
    if config.pluginmanager.has_plugin("dsession"):  # the xdist workers run every case
        ours.close()


def pytest_collection_finish(session: pytest.Session) -> None:
    config, ours = session.config, session.config.stash[SESSION]
    given = (getattr(getattr(item, "callspec", None), "params", {}).get("case") for item in session.items)
    cases = [case for case in given if isinstance(case, Case)]
    count = 1 if config.option.collectonly or _one_at_a_time(config) else lanes.count(ours, len(cases))
    config.stash[LANES] = lanes.Lanes(ours, cases, count, _progress(config))
    config.add_cleanup(config.stash[LANES].close)
    if count > 1 and config.option.verbose >= 0 and (reporter := config.pluginmanager.getplugin("terminalreporter")):
        reporter.write_line(f"running {count} cases side by side")


def _one_at_a_time(config: pytest.Config) -> str | None:
    """Return what keeps this process from running cases side by side, if anything does."""
    reasons = {
        "torchrun": torchrun.seat(),
        "-n": getattr(config.option, "numprocesses", None) or hasattr(config, "workerinput"),
        "--isolation none": config.option.isolation == "none",
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _restore_sigterm(handler: signal.Handlers | Callable[..., object] | int | None) -> None:
    if signal.getsignal(signal.SIGTERM) is signal.default_int_handler:
        signal.signal(signal.SIGTERM, handler)


def _progress(config: pytest.Config) -> Callable[[str], None]:
    capture = config.pluginmanager.getplugin("capturemanager")
    ranks = config.stash.get(RANKS, None)

    def show(text: str) -> None:
        global _last_news
        if time.monotonic() - _last_news < QUIET or (ranks and ranks.follows):
            return
        _last_news = time.monotonic()
        reporter = config.pluginmanager.getplugin("terminalreporter")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            if reporter and reporter._tw.width_of_current_line:
                reporter.write("\n", flush=True)
            print(f"halfcheck: {text}", file=sys.stderr, flush=True)

    return show


def pytest_runtest_logstart() -> None:
    global _last_news
    _last_news = time.monotonic()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.module.__name__.endswith("halfcheck.test_suite") or metafunc.module.__name__ == "test_suite":
        config = metafunc.config
        wide = config.option.wide or "wide" in config.option.markexpr or any("::" in each for each in config.args)
        cases = [case for case in config.stash[CASES] if wide or not case.scenario.wide]
        metafunc.parametrize(
            "case",
            [pytest.param(case, id=case.id, marks=[pytest.mark.wide] * case.scenario.wide) for case in cases],
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if OUTCOME in item.stash:
        outcome = item.stash[OUTCOME]
        del item.stash[OUTCOME]
        if report.failed and not outcome["findings"] and not outcome["reason"]:
            outcome["reason"] = report.longreprtext
        report.halfcheck = outcome  # type: ignore[attr-defined]  # xdist carries it to the controller
    return report

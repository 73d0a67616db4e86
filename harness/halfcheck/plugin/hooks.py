"""The hooks by which pytest starts a session, collects its cases, and gets their outcomes."""

import gc
import re
import signal
import sys
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, nullcontext
from itertools import takewhile
from typing import Any

import pytest

from halfcheck.errors import BadInput
from halfcheck.plugin import jobs, options
from halfcheck.plugin.ranks import TorchrunPlugin
from halfcheck.plugin.summary import Summary
from halfcheck.processes import torchrun
from halfcheck.report import files
from halfcheck.report.outcome import Outcome
from halfcheck.spec.case import Case
from halfcheck.suite.session import Session

SESSION = pytest.StashKey[Session]()
CASES = pytest.StashKey[list[Case]]()
OUTCOME = pytest.StashKey[Outcome]()
TORCHRUN = pytest.StashKey[TorchrunPlugin]()
QUIET = 3.0  # seconds without news before progress is shown, and between two lines of it
_last_news = 0.0


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add(parser)


@pytest.hookimpl(wrapper=True)  # a wrapper runs before pytest-xdist reads -n
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    jobs.ask_for_workers(config)
    return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "wide: part of halfcheck's wide grid, which runs only with --wide or -m wide")
    config.addinivalue_line("markers", "pairs: a combination of features, which runs only with --pairs or -m pairs")
    if re.search(r"(?<!not )\bpairs\b", config.option.markexpr):
        config.option.pairs = True
    if (position := torchrun.position()) and not config.option.help:
        if getattr(config.option, "numprocesses", None):
            raise pytest.UsageError("-n cannot be used under torchrun, whose ranks all work on one case at a time")
        config.stash[TORCHRUN] = TorchrunPlugin(config, position)
        config.pluginmanager.register(config.stash[TORCHRUN])


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    cleanup = ExitStack()
    config.add_cleanup(cleanup.close)
    cleanup.callback(_restore_sigterm, signal.signal(signal.SIGTERM, signal.default_int_handler))
    if jobs.is_worker(config):
        # A worker that has lost its controller interrupts itself, which a shell's background job would ignore.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.freeze()  # else every full collection, and the exit, walks through all that torch has imported
    ranks = config.stash.get(TORCHRUN, None)
    reports = not jobs.is_worker(config) and not (ranks and ranks.follows)
    jobs.share_threads(config)
    try:
        links = ranks.join() if ranks else {}
        if reports and config.option.report:
            files.require_writable(config.option.report)
        ours = Session(
            options.read(config),
            progress=_progress(config),
            links=links,
            share=jobs.worker_number(config),
            fitted=jobs.received_fitted(config),
        )
        config.stash[SESSION] = cleanup.enter_context(ours)
        config.stash[CASES] = ours.collect()
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None
    if ranks:
        ranks.ours = ours
    if reports:
        config.pluginmanager.register(Summary(config, ours))
    if jobs.is_controller(config):  # the workers run every case
        ours.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    with jobs.maxfail_as_failure(session):
        return (yield)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    jobs.send_fitted(node, node.config.stash[SESSION].fitted)


def _restore_sigterm(handler: signal.Handlers | Callable[..., object] | int | None) -> None:
    if signal.getsignal(signal.SIGTERM) is signal.default_int_handler:
        signal.signal(signal.SIGTERM, handler)


def _progress(config: pytest.Config) -> Callable[[str], None]:
    capture = config.pluginmanager.getplugin("capturemanager")
    ranks = config.stash.get(TORCHRUN, None)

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


def pytest_runtest_setup(item: pytest.Item) -> None:
    if not jobs.is_worker(item.config):  # a worker does not know which tests it will get
        items = item.session.items
        cases = map(_case_of, items[items.index(item) :])
        item.config.stash[SESSION].expect(takewhile(bool, cases))


def _case_of(item: pytest.Item) -> Any:
    case = item.callspec.params.get("case") if hasattr(item, "callspec") else None
    return case if isinstance(case, Case) else None


def pytest_runtest_logstart() -> None:
    global _last_news
    _last_news = time.monotonic()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.module.__name__.endswith("halfcheck.test_suite") or metafunc.module.__name__ == "test_suite":
        config = metafunc.config
        wide = config.option.wide or "wide" in config.option.markexpr or any("::" in each for each in config.args)
        cases = [case for case in config.stash[CASES] if wide or not case.scenario.wide]
        metafunc.parametrize("case", [_parameter(case) for case in cases])


def _parameter(case: Case) -> Any:
    marks = [pytest.mark.wide] if case.scenario.wide else []
    if case.scenario.factors is not None:
        marks.append(pytest.mark.pairs)
    return pytest.param(case, id=case.id, marks=marks)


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

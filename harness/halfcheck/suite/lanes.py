"""Runs cases side by side. Each further lane is a process with a session of its own."""

import os
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

import torch

from halfcheck.errors import BadInput
from halfcheck.processes import devices
from halfcheck.processes.host import rank_threads
from halfcheck.processes.template import TemplateLost
from halfcheck.processes.worker import Resident, Worker
from halfcheck.report.outcome import Outcome
from halfcheck.spec.case import Case
from halfcheck.suite.catalog import memory
from halfcheck.suite.options import Options
from halfcheck.suite.session import Session
from halfcheck.suite.trial import Fitted

# A lane starts in the time of some twenty built-in cases, so a short run would be over before it has helped.
FEWEST_CASES = 20
PATIENCE = 20.0  # seconds between two lines about a case in another lane


def count(session: Session, cases: int) -> int:
    """Return the number of lanes that --jobs asks for, or else as many as this machine has room for."""
    if session.options.jobs:
        return max(1, min(session.options.jobs, cases))
    on_cpu, size = session.device == "cpu", session.fitted and session.fitted.size
    templates = len({each.source.template for each in session.declarations.values()})
    needed = size.memory(session.ranks * on_cpu) if size else memory.PROCESS_BYTES * (session.ranks + 2)
    limits = [
        _cores() // (session.ranks * rank_threads()),
        memory.free_memory() // (needed + memory.PROCESS_BYTES * templates),
        min(cases, memory.free_room() // size.files) if size else cases // FEWEST_CASES,
        *([] if on_cpu else [devices.gpu_count() // session.ranks]),
    ]
    return max(1, min(limits))


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no container, or one without a limit
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, quota // period)
    return cores


class Lanes:
    """Every lane takes the next case that is waiting. The first is the caller's own, and works while it is asked."""

    def __init__(self, session: Session, cases: list[Case], lanes: int, progress: Callable[[str], None]) -> None:
        self._session, self._progress = session, progress
        self._outcomes: dict[str, Future[Outcome]] = {case.id: Future() for case in cases}
        self._waiting = deque((case, self._outcomes[case.id]) for case in {each.id: each for each in cases}.values())
        self._folder = tempfile.mkdtemp(prefix="halfcheck-") if lanes > 1 else None
        torch.set_num_threads(max(1, torch.get_num_threads() // lanes))  # the other lanes take this over
        self._others: dict[threading.Thread, Worker] = {}
        for number in range(1, lanes):
            worker = Worker({"TMPDIR": str(self._folder)}, lambda _: None, "the process of its lane", float("inf"))
            thread = threading.Thread(target=self._drive, args=(worker, number), daemon=True)
            self._others[thread] = worker
            thread.start()

    def outcome(self, case: Case) -> Outcome:
        future = self._outcomes.pop(case.id, None)
        if not (future and self._others):
            return self._session.run(case)
        while not future.done():
            if not self._run_next(self._session.run) and not wait([future], PATIENCE).done:
                self._progress(f"{case.id}: still running, beside this process")
        return future.result()

    def close(self) -> None:
        self._waiting.clear()
        for thread, worker in self._others.items():
            while thread.is_alive():
                worker.kill()
                thread.join(0.05)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _drive(self, worker: Worker, number: int) -> None:
        # A lane that cannot start takes no case, and one that has died takes no more.
        with suppress(BadInput, TemplateLost):
            lane = worker.call(_Lane, self._session.options, number, self._session.fitted)
            while worker.alive and self._run_next(lane.run):
                pass
        worker.close()

    def _run_next(self, run: Callable[[Case], Outcome]) -> bool:
        try:
            case, future = self._waiting.popleft()
        except IndexError:
            return False
        try:
            future.set_result(run(case))
        except Exception as error:  # it is raised in that case's own test
            future.set_exception(error)
        return True


class _Lane(Resident):
    def __init__(self, options: Options, number: int, fitted: Fitted | None) -> None:
        self._session = Session(options, share=number, fitted=fitted)
        self._session.collect()

    def run(self, case: Case) -> Outcome:
        return self._session.run(case)

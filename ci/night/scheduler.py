"""Runs the tasks of a plan side by side, in their order, until they are done or the time is up."""

import os
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from night.task import CUT_OFF, OK, ROOT, Task

GRACE = 15.0  # seconds for a task that is cut off to write its report
WORKERS_PER_GPU = 4  # the models are tiny, so it is the host that limits a case


def default_workers(gpus: int) -> int:
    cores = len(os.sched_getaffinity(0))
    workers = max(cores // 2, min(cores, 2))
    return max(min(workers, WORKERS_PER_GPU * gpus), gpus) if gpus else workers


@dataclass
class Running:
    task: Task
    process: subprocess.Popen
    gpus: list[str]
    started: float


class Scheduler:
    def __init__(self, gpus: list[str], workers: int, output: Path, finished: Callable[[Task], None]) -> None:
        self._gpus, self._workers, self._output, self._finished = gpus, workers, output, finished
        self._running: list[Running] = []
        self._stopped = False

    def run(self, tasks: list[Task], deadline: float) -> None:
        """`deadline` is on the monotonic clock. Ctrl-C and SIGTERM end the run in the same orderly way."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._stop)
        waiting = [task for task in tasks if not task.lacks]
        while (waiting or self._running) and not self._stopped and time.monotonic() < deadline - GRACE:
            while waiting and len(self._running) < self._workers:
                self._running.append(self._start(waiting.pop(0)))
            time.sleep(0.1)
            for each in [each for each in self._running if each.process.poll() is not None]:
                self._finish(each, self._result(each.task, each.process.returncode))
        self._cut_off()

    def _stop(self, *_: object) -> None:
        self._stopped = True

    def _start(self, task: Task) -> Running:
        load = Counter(gpu for each in self._running for gpu in each.gpus)
        gpus = sorted(self._gpus, key=load.__getitem__)[: task.ranks]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "PYTHONUNBUFFERED": "1"}
        with open(log_of(task, self._output), "w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(task.command, cwd=ROOT, env=environment, start_new_session=True, **streams)
        return Running(task, process, gpus, time.monotonic())

    def _result(self, task: Task, code: int) -> str:
        if code != task.exit_code:
            return f"exit code {code}"
        if task.prints not in " ".join(log_of(task, self._output).read_text(errors="replace").split()):
            return f"it did not print {task.prints!r}"
        if not task.report:
            return OK
        junit = self._output / "junit" / f"{task.name}.xml"
        ran = len(ElementTree.parse(junit).findall(".//testcase")) if junit.exists() else 0
        return "no test ran" if not ran else OK if task.cases in (None, ran) else f"{ran} of {task.cases} cases ran"

    def _finish(self, running: Running, result: str) -> None:
        self._running.remove(running)
        running.task.result, running.task.seconds = result, time.monotonic() - running.started
        self._finished(running.task)

    def _cut_off(self) -> None:
        for each in self._running:
            os.killpg(each.process.pid, signal.SIGINT)
        deadline = time.monotonic() + GRACE
        for each in list(self._running):
            with suppress(subprocess.TimeoutExpired):
                each.process.wait(max(deadline - time.monotonic(), 0))
            with suppress(ProcessLookupError):
                os.killpg(each.process.pid, signal.SIGKILL)
            self._finish(each, CUT_OFF)


def log_of(task: Task, output: Path) -> Path:
    return output / "logs" / f"{task.name}.log"

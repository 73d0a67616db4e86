"""The main program of a rank's process, which runs the supervisor's request and reports back."""

import faulthandler
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from halfcheck import torch_internals
from halfcheck.processes import devices, system
from halfcheck.processes.messages import (
    Finished,
    Located,
    Raised,
    RankContext,
    RankEvent,
    RankPosition,
    RunRequest,
    Sent,
)

STACK_SIGNAL = signal.SIGUSR1
# The supervisor ends hangs. A rank may rightly wait long: while the judge is busy, nobody reads the trace.
NEVER = timedelta(days=1)


def work(request: RunRequest, position: RankPosition, device: str, folder: str, send: Callable[[Any], None]) -> None:
    """Join the process group with the variables that a launcher would set, and run the request."""
    host, port = request.store
    os.environ.update(
        RANK=str(position.rank),
        WORLD_SIZE=str(request.world_size),
        LOCAL_RANK=str(position.local_rank),
        LOCAL_WORLD_SIZE=str(position.local_size),
        GROUP_RANK=str(position.node),
        MASTER_ADDR=host,
        MASTER_PORT=str(port),
    )
    own_device = devices.enter(device, position.local_rank, position.gpu)
    # Groups that a framework makes later, as DeepSpeed does, take torch's defaults.
    distributed_c10d.default_pg_timeout = distributed_c10d.default_pg_nccl_timeout = NEVER
    store = dist.TCPStore(host, port, timeout=NEVER)
    backend = devices.backend(device, sharing=position.gpu is not None)
    dist.init_process_group(backend, store=store, rank=position.rank, world_size=request.world_size, timeout=NEVER)
    request.work(RankContext(position.rank, own_device, folder, send))


def main(descriptor: int) -> NoReturn:
    faulthandler.enable()
    signal.signal(STACK_SIGNAL, signal.SIG_IGN)  # what a framework that saves and restores handlers will restore
    faulthandler.register(STACK_SIGNAL, all_threads=True)
    system.never_preempt()
    channel = Connection(descriptor)
    position, device, folder, threads = channel.recv()
    lock = threading.Lock()

    def report(event: RankEvent) -> None:
        with lock:
            channel.send_bytes(pickle.dumps(event))

    try:
        request = channel.recv()
        threading.Thread(target=_answer, args=(channel, position.rank, report), daemon=True).start()
        os.makedirs(folder)
        os.environ["TMPDIR"] = tempfile.tempdir = folder
        if threads > 1:
            torch.set_num_threads(threads)
        work(request, position, device, folder, lambda value: report(Sent(position.rank, value)))
        last: RankEvent = Finished(position.rank)
    except BaseException as error:
        summary = f"{type(error).__name__}: {error}".strip()
        last = Raised(position.rank, summary, traceback.format_exc())
    report(last)
    # Stay until killed: leaving would break the connections of the others, and make them look guilty.
    while True:
        signal.pause()


def _answer(channel: Connection, rank: int, report: Callable[[RankEvent], None]) -> None:
    try:
        while channel.recv():
            report(_locate(rank))
    except (EOFError, OSError):  # the supervisor is gone
        os.killpg(0, signal.SIGKILL)


def _locate(rank: int) -> Located:
    """Read the latest collectives from torch's flight recorder."""
    entries = torch_internals.recorded_collectives()
    calls = [f"{entry['profiling_name']} of {entry['input_sizes']}" for entry in entries]
    pending = [index for index, entry in enumerate(entries) if not entry["retired"]]
    made = calls[: pending[0] + 1] if pending else calls
    latest = made.pop() if made else None
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    return Located(rank, latest, latest in made, bool(pending), _beyond_isolation(frames))


def _beyond_isolation(frames: traceback.StackSummary) -> str:
    ours = [index for index, frame in enumerate(frames) if frame.filename == __file__]
    return "".join(traceback.format_list(frames[ours[-1] + 1 :] if ours else frames))


if __name__ == "__main__":
    main(int(sys.argv[1]))

"""Runs `halfcheck run` under two launchers on loopback, each with its own working and temporary folder."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.launch import TORCHRUN, Result, finish, users_environment, wait_until
from tests.support.loops import ENV, left_behind


class TwoNodes:
    def __init__(self, tmp_path):
        self.folders = [tmp_path / "first", tmp_path / "other" / "second"]
        for folder in self.folders:
            folder.mkdir(parents=True)
        # Under pytest's long paths, the sockets of both nodes would go to /tmp.
        self.temporary = [Path(tempfile.mkdtemp(dir="/tmp")) for _ in self.folders]
        self.launchers = []

    def start(self, first, second=None, rendezvous="static", ranks=(1, 1)):
        """Start both launchers. `first` and `second` are each node's arguments for `halfcheck run`."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        for node, arguments in enumerate([first, second or first]):
            meeting = f"--node-rank {node} --master-addr 127.0.0.1 --master-port {port}"
            if rendezvous == "c10d":
                meeting = f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --local-addr 127.0.0.1"
                meeting += f" --rdzv-conf is_host={int(node == 0)}"
            options = f"--nnodes 2 --nproc-per-node {ranks[node]} {meeting} -m halfcheck run --report report"
            own = {"TMPDIR": str(self.temporary[node]), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            launcher = subprocess.Popen(
                [*TORCHRUN, *options.split(), *arguments],
                cwd=self.folders[node],
                env=users_environment() | ENV | own,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            self.launchers.append(launcher)

    def finish(self):
        """Return each node's result, with its output on one line, once neither has left anything behind."""
        results = []
        for launcher, folder in zip(self.launchers, self.folders, strict=True):
            result = finish(launcher, folder)
            cases = dict(zip(["script"], result.cases.values(), strict=False))
            results.append(Result(result.code, " ".join(result.output.split()), cases))
        wait_until(lambda: not self.leftovers())
        return results

    def leftovers(self):
        processes = [process for folder in self.folders for process in left_behind(folder)]
        return processes + [path for folder in self.temporary for path in folder.glob("halfcheck-*/*")]

    def close(self):
        for launcher in self.launchers:
            if launcher.poll() is None:
                with suppress(psutil.Error):
                    for worker in psutil.Process(launcher.pid).children():
                        worker.kill()
                launcher.kill()
        for folder in self.temporary:
            shutil.rmtree(folder, ignore_errors=True)

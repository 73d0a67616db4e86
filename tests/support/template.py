"""A template process for script tests. It imports torch and a framework once, and forks each script's ranks.

It runs with the probe installed, as a watched script does. Its arguments are a socket and the modules to import.
"""

import gc
import importlib
import multiprocessing
import os
import random
import runpy
import socket
import sys
from multiprocessing.connection import Connection

import numpy
import torch

from halfcheck.script.probe import patches, seeding
from halfcheck.script.reaper import Reaper

FORK = multiprocessing.get_context("fork")


class ForkedRank(FORK.Process):
    def poll(self):
        return self.exitcode


class ForkingReaper(Reaper):
    def start_rank(self, arguments, environment, cwd):
        rank = ForkedRank(target=self.run_rank, args=(arguments, environment, cwd))
        rank.start()
        return rank

    def run_rank(self, arguments, environment, cwd):
        """Do what `python ARGUMENTS` would do in a new process."""
        self.supervisor.close()
        os.setsid()
        os.chdir(cwd)
        os.environ.update(environment)
        torch.seed()
        seed = int(environment[seeding.SEED]) if environment[seeding.SEED] else None
        random.seed(seed)
        numpy.random.seed(seed)
        patches.apply_options()
        _boot, *python_path = environment["PYTHONPATH"].split(os.pathsep)
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            sys.path[:0] = [cwd, *python_path]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            script = os.path.abspath(arguments[0])
            sys.path[:0] = [os.path.dirname(script), *python_path]
            runpy.run_path(script, run_name="__main__")


def run_reaper(tests, supervisor, output):
    tests.close()
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    ForkingReaper(Connection(supervisor)).serve()


def serve(tests):
    """For each pair of descriptors that comes, fork a reaper, and answer once it has ended."""
    tests.sendall(b".")
    while descriptors := socket.recv_fds(tests, 1, 2)[1]:
        reaper = FORK.Process(target=run_reaper, args=(tests, *descriptors))
        reaper.start()
        for descriptor in descriptors:
            os.close(descriptor)
        reaper.join()
        tests.sendall(b".")


if __name__ == "__main__":
    gc.disable()
    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.freeze()  # or else each fork's collector would copy the memory of all that was imported
    gc.enable()
    serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)

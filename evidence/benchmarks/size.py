"""Measures what watching costs a script of real size, and how that grows. Name some parts, or none for all.

Each figure is a ratio or a difference between an unwatched and a watched run of `llama_loop.py`, one after the other.
Both compute on one thread.
"""

import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import sampling

MIB = 2**20
SCRIPT = str(Path(__file__).with_name("llama_loop.py"))
# Two runs differ by more than the cheap part of a profile takes, so its replays are timed within one run.
TIMING_THE_CHEAP_PART = """
import time
start = time.monotonic()
from halfcheck import cli
from halfcheck.script.profile.replays import PlacedRankReplays

ask, spent = PlacedRankReplays._ask, []

def timed(*arguments):
    before = time.monotonic()
    answers = ask(*arguments)
    spent.append(time.monotonic() - before)
    return answers

PlacedRankReplays._ask = timed
code = cli.main()
print(f"RESULT the cheap part of a profile adds {sum(spent) / (time.monotonic() - start - sum(spent)):.0%} to run")
raise SystemExit(code)
"""
Words = tuple[str, ...]


@dataclass(frozen=True)
class Cost:
    seconds: float
    memory: int
    files: int


@dataclass(frozen=True)
class Loop:
    """The options of `llama_loop.py`. The default model has 95 million weights."""

    width: int = 768
    layers: int = 12
    vocabulary: int = 6528
    rows: int = 1
    tokens: int = 128
    micro_batches: int = 1
    steps: int = 4
    flags: tuple[str, ...] = ()

    @property
    def weights(self) -> int:
        layer = 4 * self.width**2 + 3 * self.width * (self.width * 8 // 3) + 2 * self.width
        return self.layers * layer + (2 * self.vocabulary + 1) * self.width

    def run(self, watched: bool, due: int = 0, command: Words = ("run",), program: Words = ("-m", "halfcheck")) -> Cost:
        options = [f"--{name.replace('_', '-')}={value}" for name, value in vars(self).items() if name != "flags"]
        watch = [*program, *command, f"--steps={self.steps}"] if watched else []
        start = time.monotonic()
        code, peaks = sampling.peaks([*watch, SCRIPT, *options, *self.flags], lambda *_: "memory", OMP_NUM_THREADS="1")
        if code != due:
            sys.exit(f"{self} ended with exit code {code}, not {due}")
        return Cost(time.monotonic() - start, peaks["memory"], peaks["files"])

    def compare(self, name: str) -> tuple[Cost, Cost]:
        plain, watched = self.run(False), self.run(True)
        print(
            f"RESULT {name}: {watched.seconds / plain.seconds:.2f}x the time of {plain.seconds:.0f} s, "
            f"{watched.memory / plain.memory:.2f}x the memory of {plain.memory / MIB:.0f} MiB, "
            f"{watched.files / MIB:.0f} MiB of files",
            flush=True,
        )
        return plain, watched


MIXED = Loop(width=384, layers=6, vocabulary=3200, tokens=256, micro_batches=2, flags=("--autocast",))


def activations() -> None:
    Loop(width=128, layers=24, rows=4, tokens=1024, flags=("--checkpointed",)).compare("a checkpointed, narrow model")


def weights() -> None:
    """What does not grow with the model, such as the judge's own process, drops out of the difference of two sizes."""
    for flags in ((), ("--autocast",)):
        small, large = (Loop(width=1024, layers=layers, tokens=16, steps=2, flags=flags) for layers in (1, 21))
        costs = [loop.compare(f"{loop.weights:,} weights {' '.join(flags)}") for loop in (small, large)]
        (memory, files), (more_memory, more_files) = ((ours.memory - own.memory, ours.files) for own, ours in costs)
        count = large.weights - small.weights
        print(f"RESULT bytes for each weight: {(more_memory - memory) / count:.1f} of memory, ", end="")
        print(f"{(more_files - files) / count:.1f} of files", flush=True)


def speed() -> None:
    Loop(micro_batches=4).compare("95 million weights, 4 micro-batches of 128 tokens")


def growth() -> None:
    base = Loop(width=384, layers=4, vocabulary=3200, tokens=256, micro_batches=2)
    base.compare(f"{base.weights:,} weights, 2 micro-batches of 256 tokens, 4 steps")
    replace(base, width=768, layers=12, vocabulary=6528).compare("ten times the weights")
    replace(base, rows=10).compare("ten times the tokens")
    replace(base, micro_batches=20).compare("ten times the micro-batches")
    replace(base, steps=40).compare("ten times the steps")


def large() -> None:
    loop = Loop(width=1536, layers=15, vocabulary=25_000, tokens=64, steps=2)
    loop.compare(f"{loop.weights:,} weights")
    faulty = replace(loop, flags=("--wrong-rows=3",)).run(True, due=1)
    print(f"RESULT 3 wrong rows of one matrix are caught in {faulty.seconds:.0f} s")


def cheap_part() -> None:
    MIXED.run(True, program=("-c", TIMING_THE_CHEAP_PART))


def commands() -> None:
    """Hold `profile` and a fingerprint against a plain `run`, each at its best of three."""
    with tempfile.TemporaryDirectory() as folder:
        ways = {"run": ("run",), "run --report": ("run", f"--report={folder}"), "profile": ("profile",)}
        rounds = [{name: MIXED.run(True, command=command) for name, command in ways.items()} for _ in range(3)]
        size = Path(folder, "report.json").stat().st_size / MIB
    fastest = {name: min((each[name] for each in rounds), key=lambda cost: cost.seconds) for name in ways}
    plain = fastest.pop("run")
    for name, cost in fastest.items():
        print(f"RESULT {name}: {cost.seconds / plain.seconds:.2f}x the time of run's {plain.seconds:.0f} s, ", end="")
        print(f"{cost.memory / plain.memory:.2f}x its memory")
    print(f"RESULT the report takes {size:.2f} MiB for {9 * MIXED.layers + 3} tensors and {MIXED.steps} steps")


PARTS = {part.__name__: part for part in (activations, weights, speed, growth, large, cheap_part, commands)}
for name in sys.argv[1:] or PARTS:
    PARTS[name]()

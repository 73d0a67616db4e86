"""What ranks do in the two floors of isolation.py. They are here so that a rank imports none of torch's test tools."""

from halfcheck.processes.messages import RankContext
from halfcheck.spec.case import Case
from halfcheck.suite import training
from halfcheck.suite.adapter import job
from halfcheck.suite.adapter.registry import Source


def nothing(_: RankContext) -> None:
    """The ranks are only forked, joined into a process group, and ended."""


def unwatched(source: Source, case: Case, rank: RankContext) -> None:
    """The framework trains, and nothing is observed, gathered or sent."""
    job.Observer = job.Job.record = lambda *_: None  # type: ignore[assignment,method-assign,misc]
    training.train(source, case, None, rank)

"""What ranks do in the two floors of isolation.py. They are here so that a rank imports none of torch's test tools."""

from halfcheck.adapter import job
from halfcheck.adapter.registry import Source
from halfcheck.isolation.messages import Rank
from halfcheck.session import training
from halfcheck.spec.case import Case


def nothing(_: Rank) -> None:
    """The ranks are only forked, joined into a process group, and ended."""


def unwatched(source: Source, case: Case, rank: Rank) -> None:
    """The framework trains, and nothing is observed, gathered or sent."""
    job.Observer = job.Job.record = lambda *_: None  # type: ignore[assignment,method-assign,misc]
    training.train(source, case, None, rank)

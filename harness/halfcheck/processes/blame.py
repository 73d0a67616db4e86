"""Tells the rank that caused a failure from the ranks that it took down."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from halfcheck.processes.messages import Exited, Finished, Located, Printed, Raised, RankEvent

KEPT_OUTPUT = 8000  # characters for each rank
# How gloo words a message of the wrong size. It aborts the receiver, who need not be at fault.
MISMATCH_MARKS = ("op.preamble.length", "collective mismatch")


class RunFailed(Exception):
    def __init__(self, kind: str, ranks: list[int], summary: str, details: str = "") -> None:
        super().__init__(f"{summary}\n{details}".strip())
        self.kind = kind
        """One of "raised", "died", "hung" and "mismatch"."""
        self.ranks = ranks
        self.summary = summary
        self.details = details


@dataclass
class RunLog:
    """The events of one run, collected by rank."""

    world_size: int
    output: dict[int, str] = field(default_factory=lambda: defaultdict(str))
    finished: set[int] = field(default_factory=set)
    raised: dict[int, Raised] = field(default_factory=dict)
    died: dict[int, str] = field(default_factory=dict)
    located: dict[int, Located] = field(default_factory=dict)
    saw_mismatch: bool = False
    """It is noted as it is printed, since the stack dump of the aborted rank can push it out of `output`."""

    def note(self, event: RankEvent) -> None:
        match event:
            case Printed(rank, text):
                printed = self.output[rank] + text
                self.saw_mismatch |= _tells_of_mismatch(printed)
                self.output[rank] = printed[-KEPT_OUTPUT:]
            case Finished(rank):
                self.finished.add(rank)
            case Raised(rank):
                self.raised[rank] = event
            case Exited(rank, how):
                self.died.setdefault(rank, how)
            case Located(rank):
                self.located[rank] = event

    @property
    def broken(self) -> bool:
        return bool(self.raised or self.died)

    @property
    def complete(self) -> bool:
        return len(self.finished) == self.world_size and not self.broken

    @property
    def all_answered(self) -> bool:
        return len(self.located.keys() | self.died.keys()) == self.world_size

    def failure(self, timeout: float) -> RunFailed:
        everyone = list(range(self.world_size))
        if self.saw_mismatch or any(_tells_of_mismatch(raised.summary) for raised in self.raised.values()):
            return self._mismatch()
        if self.died:
            rank, how = next(iter(self.died.items()))
            together = [other for other, theirs in self.died.items() if theirs == how]
            return self._failed("died", together, how, together)
        if self.raised:
            rank, raised = next(iter(self.raised.items()))
            return self._failed("raised", [rank], f"raised {raised.summary}", [rank])
        absent = [rank for rank in everyone if not (rank in self.located and self.located[rank].waiting)]
        if not absent:
            return self._mismatch()
        running = [rank for rank in absent if rank not in self.finished]
        if not running:
            return self._failed("hung", absent, "finished while the others still wait in a collective", everyone)
        return self._failed("hung", running, f"hung: the case did not end within {timeout:g} s", everyone)

    def _mismatch(self) -> RunFailed:
        """Blame the ranks whose collective most others did not call, or else those that never made it before."""
        everyone = list(range(self.world_size))
        calls = {rank: at.collective for rank, at in sorted(self.located.items()) if at.collective}
        votes = Counter(calls.values())
        novel = [rank for rank in calls if not self.located[rank].routine]
        outvoted = [rank for rank, call in calls.items() if votes[call] < max(votes.values())]
        odd = novel if len(novel) < self.world_size and not outvoted else outvoted
        odd = odd or [rank for rank in everyone if rank not in calls] or everyone
        where = "; ".join(f"rank {rank} called {call}" for rank, call in calls.items())
        return self._failed("mismatch", odd, f"made a collective call that does not match. {where}", everyone)

    def _failed(self, kind: str, ranks: list[int], what: str, shown: list[int]) -> RunFailed:
        who = f"rank {ranks[0]}" if len(ranks) == 1 else f"each of ranks {', '.join(map(str, sorted(ranks)))}"
        parts = []
        for rank in shown:
            text = self.output[rank]
            if rank in self.raised:
                text += self.raised[rank].traceback
            elif rank in self.located and self.located[rank].stack:
                text += f"It is at:\n{self.located[rank].stack}"
            if text.strip():
                parts.append(f"--- output of rank {rank} ---\n{text.strip()}")
        return RunFailed(kind, ranks, f"{who} {what}".strip(), "\n".join(parts))


def _tells_of_mismatch(text: str) -> bool:
    return any(mark in text for mark in MISMATCH_MARKS)

"""What a user can choose for a session. Each field is the command-line option of the same name."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Options:
    strategy: Sequence[str] = ()
    precision: Sequence[str] = ()
    world_size: int | None = None
    device: str | None = None
    isolation: str = "fork"
    seed: int = 0
    case_timeout: float | None = None
    forbid_skips: bool = False
    pairs: bool = False
    triples: int | None = None
    combine: Sequence[str] = ()
    workload: str | None = None
    shrink: bool = False
    steps: int | None = None
    deepspeed_config: str | None = None
    known_issues: Sequence[str] = ()

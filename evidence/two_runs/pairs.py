"""Reads the rows of pairs.toml and upstream.toml, and tells whether a comparison gave what a row expects."""

import shlex
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import halfcheck

HERE = Path(__file__).resolve().parent


class Pair(NamedTuple):
    one: str
    two: str
    both: str = ""
    releases: Sequence[str] = ()
    first_releases: Sequence[str] = ()
    exact: bool = False
    step: int = 1
    stage: str | None = None
    cause: str | None = None

    @property
    def kind(self) -> str:
        return "differ" if self.stage else "not comparable" if self.cause else "agree"

    def commands(self) -> dict[str, list[str]]:
        """Return the arguments of `halfcheck run` for each report's folder."""
        found = {}
        for folder, text in {"one": self.one, "two": self.two}.items():
            words = shlex.split(f"{text} {self.both}")
            words = [
                str(next(HERE.parent.glob(word) if "/" in word else HERE.glob(f"*/{word}")))
                if word.endswith(".py")
                else word
                for word in words
            ]
            found[folder] = ["--no-provoke", "--report", folder, *words]
        return found

    def is_met_by(self, result: halfcheck.DiffResult) -> bool:
        if (result.verdict, result.stage, result.cause) != (self.kind, self.stage, self.cause):
            return False
        return result.step == self.step if self.stage else result.bit_for_bit or not self.exact


def _read(file: str) -> dict[str, Pair]:
    return {name: Pair(**row) for name, row in tomllib.loads((HERE / file).read_text()).items()}


PAIRS, UPSTREAM = _read("pairs.toml"), _read("upstream.toml")

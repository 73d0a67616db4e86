"""The suite's command-line options."""

import argparse
import math
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import pytest

from halfcheck.suite.options import Options


def _number(kind: type, lowest: float, words: str, highest: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if lowest <= (value := kind(text)) < highest:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {words}, not {text!r}")

    return parse


def _precisions(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if set(names) - {"fp16", "bf16"}:
        raise argparse.ArgumentTypeError(f"expected fp16, bf16 or both with a comma, not {text!r}")
    return names


def add(parser: pytest.Parser) -> None:
    option = parser.getgroup("halfcheck").addoption
    count = _number(int, 1, "a whole number from 1")
    option(
        "--strategy",
        action="append",
        default=[],
        help="names (repeated or with commas), all, module:Class or file.py:Class; `halfcheck list` shows the names",
    )
    option("--precision", action="extend", type=_precisions, default=[], help="fp16 or bf16 (default: both)")
    option("--world-size", type=count, help="ranks for each case (default: 2, or torchrun's)")
    option("--device", choices=("cpu", "cuda"), help="default: cuda where there is a GPU")
    option(
        "--isolation",
        choices=("fork", "spawn", "none"),
        default="fork",
        help="fork ranks from a warm template (default), spawn them, or run one rank in this process",
    )
    option("--jobs", type=count, default=1, help="cases to run side by side, as with pytest-xdist's -n (default: 1)")
    option(
        "--seed",
        type=_number(int, 0, "a whole number from 0 to 2**32 - 1", 2**32),
        default=0,
        help="data seed",
    )
    option(
        "--case-timeout",
        type=_number(float, 0.001, "a positive number of seconds", 1e8),
        metavar="SECONDS",
        help="limit for the ranks of one case (default: 120, and more for a large --workload)",
    )
    option("--forbid-skips", action="store_true", help="fail where this machine cannot run something")
    option("--wide", action="store_true", help="also run the wide grid: the cases marked `wide`")
    option("--pairs", action="store_true", help="also try every pair of features: the cases marked `pairs`")
    option("--triples", type=count, metavar="N", help="--pairs, and N more cases with triples that --seed draws")
    option(
        "--combine",
        action="append",
        default=[],
        metavar="VALUES",
        help="run only this combination, such as adamw+fused+clip_norm; `halfcheck list` shows the values",
    )
    option("--workload", help="your model: file.py:function, module:function or hf:NAME_OR_FOLDER")
    option("--shrink", action="store_true", help="build an hf: workload small, from its config alone")
    option("--steps", type=count, help="length of the plain run on your --workload (default: 5)")
    option("--deepspeed-config", metavar="FILE", help="test this DeepSpeed config, as strategy deepspeed_config")
    option(
        "--known-issues",
        action="append",
        default=[],
        metavar="FILE",
        help="your own expected failures (TOML)",
    )
    option("--report", metavar="DIR", help="write report.json and report.html there")


def read(config: pytest.Config) -> Options:
    return Options(**{field.name: getattr(config.option, field.name) for field in fields(Options)})

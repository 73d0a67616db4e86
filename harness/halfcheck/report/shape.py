"""What a report must hold for its readers to work. Other keys are let through: a release may add some."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from halfcheck.report.document import VERSION, Report

# A tuple holds the allowed types or values, and a list the shape of its items. The key `str` means any key.
TEXT, NUMBER = (str, None), (int, float, None)
CASE = {
    "id": str,
    "scenario": str,
    "strategy": str,
    "precision": str,
    "about": str,
    "status": ("passed", "known", "failed", "skipped"),
    "reason": TEXT,
    "command": TEXT,
    "checks": {str: ("passed", "known", "failed")},
    "findings": [{"check": str, "signature": [str], "text": str, "known": [str]}],
    "known": {str: str},
    "looks_fixed": [str],
    "sensitivity": NUMBER,
    "not_judged": [str],
    "notes": [str],
    "layers": [{"name": str, "weight_flushed": NUMBER, "output_flushed": NUMBER, "headroom_bits": NUMBER}],
    "series": {str: list},
}
REPORT = {
    "version": tuple(range(1, VERSION + 1)),
    "exit_code": int,
    "environment": {
        "device": str,
        "hardware": str,
        "ranks": int,
        "seed": int,
        "workload": TEXT,
        "notes": [str],
        "not_installed": [str],
        "versions": {str: str},
    },
    "strategies": {str: {"policies": {str: dict}, "shims": [str], "notes": [str], "refusals": {str: [str]}}},
    "cases": [CASE],
}
WORDS = {str: "text", int: "an integer", float: "a number", list: "a list", dict: "an object", None: "null"}


def flaws(report: Report) -> Iterator[str]:
    found = list(_flaws(report, REPORT, "report"))
    yield from found
    if not found:
        counts = Counter(case["id"] for case in report["cases"])
        yield from (f"the case {name!r} is there {count} times" for name, count in counts.items() if count > 1)


def _flaws(value: Any, shape: Any, where: str) -> Iterator[str]:
    allowed = shape if isinstance(shape, tuple) else (shape if isinstance(shape, type) else type(shape),)
    if not any(type(value) is each or (type(value) is type(each) and value == each) for each in allowed):
        expected = " or ".join(WORDS.get(each, repr(each)) for each in allowed)
        yield f"{where} must be {expected}, not {value!r:.40}"
    elif isinstance(shape, list):
        for index, item in enumerate(value):
            yield from _flaws(item, shape[0], f"{where}[{index}]")
    elif isinstance(shape, dict) and str in shape:
        for key, item in value.items():
            yield from _flaws(item, shape[str], f"{where}[{key!r}]")
    elif isinstance(shape, dict):
        for key, inner in shape.items():
            if key in value:
                yield from _flaws(value[key], inner, f"{where}.{key}")
            else:
                yield f"{where} lacks {key!r}"

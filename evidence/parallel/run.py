"""Runs each row of cases.toml under `halfcheck run`, and checks that it is quiet or is caught for the right reason."""

import argparse
import fnmatch
import sys
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import halfcheck

HERE = Path(__file__).resolve().parent
CASES = tomllib.loads((HERE / "cases.toml").read_text())


def judge(name: str, seed: int = 0, check=halfcheck.check_script) -> tuple[bool, halfcheck.ScriptResult]:
    """Return whether a row has its right result, and that result."""
    case = CASES[name]
    settings = {"world_size": case.get("ranks", 2), "cwd": HERE / "scripts", "env": {"SEED": str(seed)}}
    result = check(case["run"].split(), strict=True, timeout=120, **settings)
    if "signature" not in case:
        return result.exit_code == 0 and "\n  mesh " in result.text, result
    first = next(iter((*result.findings, *result.warnings)), None)
    is_named = first and first.signature == (case["signature"],) and all(each in first.text for each in case["words"])
    return bool(result.exit_code == 1 and is_named), result


def report(name: str, seed: int) -> bool:
    is_right, result = judge(name, seed)
    found = [each.text for each in (*result.findings, *result.warnings)]
    summary = found[0] if found else " ".join(result.text.split("Passed: ")[-1].split())
    words = summary if is_right else f"\n{result.text}"
    print(f"{'right' if is_right else 'WRONG'}  {name}, seed {seed}: {words}\n", end="", flush=True)
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="the rows to run; a name may hold * (default: all)")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="for the right scripts (default: 3)")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="run N rows at a time")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="make one in N of the runs")
    options = parser.parse_args()
    names = list(dict.fromkeys(name for each in options.names for name in fnmatch.filter(CASES, each)))
    if not names:
        parser.error(f"no row has such a name; the rows are {', '.join(CASES)}")
    runs = [(name, seed) for name in names for seed in range(1 if "signature" in CASES[name] else options.seeds)]
    runs = runs[:: options.every]
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(report, *zip(*runs, strict=True)))
    kinds = ["caught for the right reason" if "signature" in CASES[name] else "quiet" for name, _ in runs]
    right = Counter(kind for kind, is_right in zip(kinds, results, strict=True) if is_right)
    for kind, count in Counter(kinds).items():
        print(f"{kind}: {right[kind]} of {count}")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

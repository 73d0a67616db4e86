"""The command line of `halfcheck diff`."""

import argparse
import sys
import traceback

from halfcheck.diff.api import diff_runs
from halfcheck.errors import BadInput

INTERNAL_ERROR = 3


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "halfcheck diff",
        description="Find the first step and stage at which two runs of a script differ by more than rounding.",
        epilog="The exit code is 0 if the runs agree, 1 if they differ, and any other if they cannot be compared.",
        allow_abbrev=False,
    )
    parser.add_argument("one", metavar="ONE", help="a folder that `halfcheck run --report` wrote, or its report.json")
    parser.add_argument("two", metavar="TWO", help="that of the other run")
    parser.add_argument("--report", metavar="DIR", help="write diff.html, with the difference by step and layer")
    options = parser.parse_args(arguments)
    try:
        result = diff_runs(options.one, options.two, report=options.report)
    except BadInput:
        raise
    except Exception:  # Python's own exit code for this is the one for a difference
        print(f"{traceback.format_exc()}No verdict: halfcheck failed; please report this.", file=sys.stderr)
        return INTERNAL_ERROR
    encoding = sys.stdout.encoding or "utf-8"
    print(result.text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    return result.exit_code

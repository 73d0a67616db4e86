"""Judges the correct scripts in ci/proof/scripts over several seeds, and times them watched and unwatched."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

SCRIPTS = sorted(Path(__file__).with_name("scripts").glob("*.py"))
JUDGED_STEPS = 4
LEAST_JUDGED = 0.9


def timed(arguments: list[object]) -> tuple[float, int, str]:
    """Run Python with these arguments, and return its time, its exit code and its output."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        done = subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True)
        return time.monotonic() - start, done.returncode, done.stdout + done.stderr


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--untimed", action="store_true")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run one in N of the scripts")
    options, codes, ratios = parser.parse_args(), Counter(), {}
    scripts = SCRIPTS[:: options.every]
    for seed in options.seeds:
        for script in scripts:
            two = script.stem.endswith("_2ranks")
            seconds, code, output = timed(["-m", "halfcheck", "run", *["--world-size=2"] * two, script, seed, 100])
            codes[code] += 1
            print(f"{script.stem}, seed {seed}: exit {code}, {seconds:.1f} s", output * bool(code), flush=True)
            if seed == options.seeds[0] and not options.untimed:
                torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"] * two
                plain, code, output = timed([*torchrun, script, seed, JUDGED_STEPS])
                if code:
                    sys.exit(f"{script.name} fails unwatched:\n{output}")
                ratios[script.stem] = seconds / plain
    runs = codes.total()
    print(f"{runs} runs of {len(scripts)} scripts: {codes[1]} false alarms, {codes[0] + codes[1]} judged")
    if ratios:
        worst = max(ratios, key=ratios.get)
        print(f"watched over unwatched: median {statistics.median(ratios.values()):.1f}x, {worst} {ratios[worst]:.1f}x")
    return int(codes[1] > 0 or codes[0] < LEAST_JUDGED * runs)


if __name__ == "__main__":
    sys.exit(main())

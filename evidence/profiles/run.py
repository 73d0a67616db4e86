"""Holds the predictions of `halfcheck profile` against real runs of the models in kinds.py."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import kinds

SCRIPT = Path(kinds.__file__)
FACTOR = 2  # within which a prediction has to lie


def profile(*arguments: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "halfcheck", "profile", "--steps", "1", "--report", folder, *arguments]
        subprocess.run(command, check=True, capture_output=True)
        return json.loads(Path(folder, "report.json").read_text())["profile"]["gradients"][0]


def ratio(predicted: dict, real: dict) -> float:
    """Return the larger of the factors by which the whole gradient's and the worst tensor's distance are off."""
    return max(max(predicted[key] / real[key], real[key] / predicted[key]) for key in ("whole", "worst"))


def checks() -> Iterator[tuple[str, bool, float]]:
    for name, kind in kinds.KINDS.items():
        if kind.has_dear_line:
            dearest = profile(str(SCRIPT), name)["places"][0]
            is_first = dearest["source"].endswith("# dear") or (kind.passes > 1 and "passes" in dearest["place"])
            yield f"{name}, fixed", is_first, ratio(dearest["without"], kinds.measure(name, "bf16", fixed=True))
        changes = [("bf16", "fp16")] + ([] if kind.has_dear_line else [("fp32", "bf16"), ("fp32", "fp16")])
        for own, other in changes:
            found = profile("--as", other, str(SCRIPT), name, "--precision", own)
            real = kinds.measure(name, other, scale=found["ranges"]["scale"] if other == "fp16" else 1.0)
            yield f"{name}, {own} as {other}", True, ratio(found["distance"], real)


def main() -> int:
    results = []
    for name, is_first, factor in checks():
        results.append(is_first and factor <= FACTOR)
        ranking = "" if is_first else ", and another place is ranked first"
        print(f"{'right' if results[-1] else 'WRONG'}  {name}: off by a factor of {factor:.2f}{ranking}", flush=True)
    print(f"{sum(results)} of {len(results)} predictions hold")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Runs the suite with --shrink under ZeRO-3 in bf16, on the configs of large models of several families."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import sizing

CONFIGS = json.loads((Path(__file__).parents[2] / "tests" / "fixtures" / "data" / "large_configs.json").read_text())
# Each rank calls DBRX's experts in its own way, which ZeRO-3 cannot do. A test shows that.
FAMILIES = [family for family in CONFIGS if family != "dbrx"]


def passes(family: str, device: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[family] | {"model_type": family}))
        stack = ["--strategy=deepspeed_zero3", "--precision=bf16", f"--device={device}", "--forbid-skips"]
        command = [sys.executable, "-m", "halfcheck", *stack, f"--workload=hf:{folder}", "--shrink", "-k", "model_"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    print(f"{family}: FAILED\n{done.stdout}{done.stderr}" if done.returncode else f"{family}: passed", flush=True)
    return done.returncode == 0


def main() -> int:
    options = sizing.parser(__doc__).parse_args()
    results = [passes(family, options.device) for family in FAMILIES[:: options.every]]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())

"""Peak memory and temporary disk use of ZeRO-2 on pretrained distilgpt2, over these numbers of steps (5 and 50)."""

import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from halfcheck.catalog.workloads import hf

MODEL = "distilbert/distilgpt2"
OPTIONS = f"-q --device=cpu --strategy=deepspeed_zero2 --precision=bf16 --workload=hf:{MODEL} -k model_plain"
SAMPLE_EVERY = 0.1  # seconds


def peaks(steps: int) -> dict[str, int]:
    """In bytes. Pages that processes share count once for each of them."""
    most: dict[str, int] = {}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "halfcheck", *OPTIONS.split(), f"--steps={steps}"]
        run = psutil.Popen(command, env=os.environ | {"TMPDIR": folder}, stdout=sys.stderr)
        while run.poll() is None:
            with suppress(psutil.NoSuchProcess, FileNotFoundError):
                judge, children = run.memory_info().rss, [each.memory_info().rss for each in run.children()]
                ranks = [rank.memory_info().rss for child in run.children() for rank in child.children()]
                workload = max(children, default=0)  # the other child is the template, which holds no model
                disk = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
                now = {"all processes": judge + sum(children + ranks), "judge": judge, "workload": workload}
                now |= {"rank": max(ranks, default=0), "disk": disk}
                most = {name: max(value, most.get(name, 0)) for name, value in now.items()}
            time.sleep(SAMPLE_EVERY)
    if run.returncode:
        sys.exit(f"the run of {steps} steps failed")
    return most


def main() -> None:
    parameters = hf.parameter_count(MODEL)
    for steps in map(int, sys.argv[1:] or (5, 50)):
        for name, size in peaks(steps).items():
            print(
                f"{steps:2} steps  {name:14} {size / 2**20:8.2f} MiB {size / parameters:6.1f} bytes a parameter",
                flush=True,
            )


if __name__ == "__main__":
    main()

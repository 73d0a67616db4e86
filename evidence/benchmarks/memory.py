"""Time and memory of ZeRO-2 on a Llama, judged and not, and again at ten times the parameters, steps and tokens."""

import json
import os
import sys
import tempfile
import time
from collections import deque
from functools import partial
from pathlib import Path

import psutil
import sampling

BASE = {"layers": 3, "steps": 2, "tokens": 32}
GROWN = {"parameters": {"layers": 33}, "steps": {"steps": 20}, "tokens": {"tokens": 320}}
VOCABULARY, ROW, MIB = 1024, 32, 2**20


def llama() -> object:
    import torch
    import transformers

    size = json.loads(os.environ["SIZE"])
    shape = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "vocab_size": VOCABULARY}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=size["layers"], **shape))
    batches = list(torch.randint(VOCABULARY, (4, size["tokens"] // ROW, ROW)))
    return model, batches, lambda model, rows: model(rows, labels=rows, use_cache=False).loss


def run_case(results: Path) -> None:
    """Train one case with no judge behind it, and then judge it."""
    from halfcheck.suite import training
    from halfcheck.suite.options import Options
    from halfcheck.suite.session import Session

    steps = json.loads(os.environ["SIZE"])["steps"]
    with Session(Options(device="cpu", workload=f"{__file__}:llama", steps=steps)) as session:
        (case,) = session.cases("deepspeed_zero2", ["model_plain"], ["bf16"])
        source, start = session.declarations[case.strategy].source, time.monotonic()
        deque(session.launcher.run(source.template, partial(training.train, source, case, None), 3600), 0)
        trained = time.monotonic()
        outcome = session.run(case)
        assert outcome["status"] == "passed" and session.fitted, outcome
        times = {"trained": trained - start, "judged": time.monotonic() - trained}
        results.write_text(json.dumps(times | {"parameters": session.fitted.size.trainable}))


def group_of(depth: int, process: psutil.Process) -> str:
    """The judge is the first process together with the workload's, which is its oldest child."""
    oldest = depth == 1 and process.pid == min(process.parent().children(), key=psutil.Process.create_time).pid
    return "judge" if oldest or not depth else "ranks" if depth == 2 else "template"


def measure(size: dict[str, int]) -> dict[str, float]:
    with tempfile.NamedTemporaryFile() as results:
        code, peaks = sampling.peaks([__file__, results.name], group_of, SIZE=json.dumps(size))
        if code:
            sys.exit(f"the run at {size} failed")
        return json.load(results) | peaks


def main() -> None:
    base = measure(BASE)
    memory = ", ".join(f"{key} {base[key] / MIB:,.0f} MiB" for key in ("judge", "ranks", "files"))
    print(f"{base['parameters']:,} parameters: trained in {base['trained']:.1f} s, judged in {base['judged']:.1f} s")
    print(f"  {memory}", flush=True)
    for what, change in GROWN.items():
        grown = measure(BASE | change)
        ratios = (f"{key} {grown[key] / base[key]:.2f}x" for key in ("trained", "judged", "ranks", "judge", "files"))
        print(f"ten times the {what}: {', '.join(ratios)}", flush=True)
        if more := grown["parameters"] - base["parameters"]:
            each = (f"{key} {(grown[key] - base[key]) / more:.1f}" for key in ("judge", "ranks", "files"))
            print(f"  bytes for each of the {more:,} further parameters: {', '.join(each)}", flush=True)


if __name__ == "__main__":
    run_case(Path(sys.argv[1])) if sys.argv[1:] else main()

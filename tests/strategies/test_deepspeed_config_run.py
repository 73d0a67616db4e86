"""--deepspeed-config on the real engine, in processes of its own."""

import json
import subprocess
import sys

import pytest

REFUSALS = """
import sys
from halfcheck import BadInput
from halfcheck_strategies.deepspeed.config.strategy import FromFile

for path in sys.argv[1:]:
    try:
        FromFile(path)
    except BadInput as error:
        print(error)
"""


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=300)


def test_a_file_with_its_own_optimizer_and_scheduler_trains(tmp_path):
    config = {
        "train_batch_size": "auto",
        "gradient_accumulation_steps": 2,
        "fp16": {"enabled": "auto", "initial_scale_power": 20},
        "bfloat16": {"enabled": "auto"},
        "optimizer": {"type": "Adam", "params": {"lr": "auto", "betas": [0.8, 0.95], "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-4, "warmup_num_steps": 100}},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto", "round_robin_gradients": True},
        "csv_monitor": {"enabled": True, "output_path": str(tmp_path / "logs")},
        "flops_profiler": {"enabled": True, "output_file": str(tmp_path / "flops.txt")},
    }
    (tmp_path / "ds.json").write_text("// mine\n" + json.dumps(config), encoding="utf-16")
    options = ("--deepspeed-config", "ds.json", "--device", "cpu", "-k", "exact_sgd")
    result = python(tmp_path, "-m", "halfcheck", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "2 passed" in result.stdout
    assert '"auto": zero_optimization.reduce_bucket_size = 64' in result.stdout
    assert "csv_monitor, flops_profiler" in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["ds.json"]


@pytest.mark.slow
def test_fused_adam_counts_its_steps_for_a_whole_group(tmp_path):
    config = {"train_batch_size": 2, "optimizer": {"type": "Adam"}, "checkpoint": {"load_universal": True}}
    (tmp_path / "ds.json").write_text(json.dumps(config | {"deterministic_mode": True}))
    scenarios = "[adam- or [adamw_groups- or [resume_adam- or [unused-"
    result = python(tmp_path, "-m", "halfcheck", "--deepspeed-config", "ds.json", "--device", "cpu", "-k", scenarios)
    assert (result.returncode, "Passed: 4 passed" in result.stdout) == (0, True), result.stdout + result.stderr


def test_what_deepspeed_rejects_is_refused_by_name(tmp_path):
    configs = {
        "zero_optimization.overlap_com: there is no such key": {"zero_optimization": {"overlap_com": True}},
        'scheduler.type is "Cosine"': {"scheduler": {"type": "Cosine"}},
        "Nebula checkpointing has been removed": {"nebula": {"enabled": False}},
        "total_num_steps": {"scheduler": {"type": "WarmupDecayLR"}},
    }
    for index, config in enumerate(configs.values()):
        (tmp_path / f"{index}.json").write_text(json.dumps({"train_batch_size": 2} | config))
    result = python(tmp_path, "-c", REFUSALS, *(f"{index}.json" for index in range(len(configs))))
    for index, message in enumerate(configs):
        lines = [line for line in result.stdout.splitlines() if line.startswith(f"{index}.json: ")]
        assert lines and message in lines[0], result.stdout + result.stderr

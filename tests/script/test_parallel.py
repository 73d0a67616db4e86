"""`run` on models that their ranks share. The scripts are those of the proof, which has more rows and more seeds."""

import runpy
import textwrap

import pytest

from tests.support.paths import ROOT
from tests.support.scripts import check_warm

PROOF = runpy.run_path(str(ROOT / "evidence" / "parallel" / "run.py"))
RIGHT = [
    *("tensor_fp16", "tensor_by_autograd", "sequence", "dtensor_sequence", "dtensor_fsdp"),
    *("pipeline_fp16", "pipelining_interleaved", "context_ring", "contrastive", "experts_hook", "deepspeed_pipeline"),
]
WRONG = [
    *("tensor_input_not_reduced_clipped", "tensor_reduced_again", "tensor_sum_is_lost", "tensor_own_dropout"),
    *("tensor_copies_differ", "tensor_copies_counted_by_hand", "tensor_own_overflow", "dtensor_norm_left_out"),
    *("hybrid_head_on_one_axis", "pipeline_tie_not_summed", "pipeline_tie_averaged", "pipeline_wrong_micro_batch"),
    *("pipelining_own_norm", "context_last_hop_missing", "experts_not_divided", "experts_not_reduced"),
]
SIGNATURES = {PROOF["CASES"][name]["signature"] for name in WRONG}
START = """
import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
"""


def in_warm_ranks(command, cwd, **options):
    return check_warm(cwd, *command, **options)[0]


def on_two_ranks(folder, source):
    (folder / "train.py").write_text(START + textwrap.dedent(source))
    return check_warm(folder, "train.py", world_size=2, strict=True, timeout=60)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*RIGHT, *WRONG])
def test_the_row_is_quiet_or_caught_for_its_reason(name):
    is_right, result = PROOF["judge"](name, check=in_warm_ranks)
    assert is_right, result.text


def test_shards_from_one_seed_are_told_from_copies_whatever_the_other_weights_get():
    is_right, result = PROOF["judge"]("tensor_one_seed", seed=2, check=in_warm_ranks)
    assert is_right, result.text


def test_shards_by_hand_with_no_copy_at_all_are_not_taken_for_replicas_that_differ(tmp_path):
    source = """
    class Reduce(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            dist.all_reduce(x := x.float().clone())
            return x

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4, bias=False))
    optimizer, data = torch.optim.AdamW(model.parameters()), torch.Generator().manual_seed(7)
    for _ in range(20):
        with torch.autocast("cpu", torch.bfloat16):
            logits = Reduce.apply(model(torch.randn(8, 8, generator=data)))
            loss = nn.functional.cross_entropy(logits, torch.randint(4, (8,), generator=data))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    """
    result = on_two_ranks(tmp_path, source)
    assert result.exit_code == 0 and "2 tensor (ranks 0, 1); 0 of 6 weights" in result.text, result.text


def test_an_embedding_that_dtensor_shards_by_its_rows_is_judged(tmp_path):
    source = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16))
    plan = {"0": RowwiseParallel(input_layouts=Replicate()), "1": ColwiseParallel(output_layouts=Replicate())}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(8):
        tokens = torch.randint(16, (6,))
        nn.functional.cross_entropy(model(tokens), tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
    """
    result = on_two_ranks(tmp_path, source)
    assert result.exit_code == 0 and "2 tensor" in result.text, result.text


def test_a_schedule_that_splits_its_backward_passes_gets_no_verdict_and_does_not_hang():
    command = ["pipelining.py", "--schedule", "InterleavedZeroBubble"]
    result = in_warm_ranks(command, PROOF["HERE"] / "scripts", world_size=2, timeout=60)
    assert (result.exit_code, result.findings) == (5, ()), result.text
    assert "backward pass" in " ".join(result.text.split("No verdict")[-1].split())


@pytest.mark.slow
def test_ranks_that_hang_since_one_alone_skips_are_said_to_disagree():
    """This is torch's own fault, torch-dtensor-overflow-one-rank."""
    command = ["dtensor.py", "--sequence", "--dtype", "fp16", "--fault", "replicated_first"]
    result = in_warm_ranks(command, PROOF["HERE"] / "scripts", world_size=2, timeout=20)
    assert result.exit_code == 5 and "disagree on skipping" in " ".join(result.text.split()), result.text

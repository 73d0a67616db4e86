"""A format rounds by its mantissa and its range alone."""

from dataclasses import replace

import pytest
import torch

from halfcheck.spec.formats import TF32, format_of


def values_within(largest):
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-(2**31), 2**31, (100_000,), generator=generator).int().view(torch.float32)
    return x[x.abs() <= largest]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_format_without_its_dtype_rounds_as_the_dtype_does(dtype):
    row = format_of(dtype)
    x = torch.cat([values_within(row.largest), torch.tensor([0, row.flushed_below, 1 + row.roundoff])])
    assert torch.equal(replace(row, dtype=None).round(x), x.to(dtype).float())


def test_tf32_drops_the_last_13_bits():
    x = values_within(TF32.largest)
    assert torch.equal(TF32.round(x), (x.view(torch.int32) & -(2**13)).view(torch.float32))

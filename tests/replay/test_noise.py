import torch
from hypothesis import given
from hypothesis import strategies as st

from halfcheck.replay.noise import Noise, Rounding
from halfcheck.spec.precision import HALF, roundoff

DTYPES, SEEDS = st.sampled_from(HALF), st.integers(0, 10_000).map(str)


def values(seed):
    return torch.rand(2000, generator=torch.Generator().manual_seed(int(seed))) * 8 + 1


@given(DTYPES, SEEDS, st.sampled_from([1.0, 3.0]))
def test_errors_are_as_large_as_real_ones_times_the_amplitude(dtype, seed, amplitude):
    x = values(seed)
    error = Rounding(Noise(seed, amplitude), dtype).round(x, dtype) - x
    assert (error / x).abs().max() <= amplitude * (roundoff(dtype) + 4 * roundoff(torch.float32))
    assert 0.5 < error.norm() / (amplitude * (x.to(dtype).float() - x).norm()) < 2


@given(DTYPES, SEEDS)
def test_a_seed_names_a_sample_and_each_rounding_in_it_differs(dtype, seed):
    x, first, again = values(seed), Rounding(Noise(seed), dtype), Rounding(Noise(seed), dtype)
    rounded = first.round(x, dtype)
    assert torch.equal(rounded, again.round(x, dtype))
    assert not torch.equal(rounded, first.round(x, dtype))


@given(DTYPES, SEEDS)
def test_rounding_twice_on_one_grid_adds_no_error(dtype, seed):
    rounding = Rounding(Noise(seed, 3.0), dtype)
    grid = rounding.stretch()
    once = rounding.round(values(seed), dtype, grid)
    assert (rounding.round(once, dtype, grid) / once - 1).abs().max() <= 4 * roundoff(torch.float32)


@given(SEEDS)
def test_fp16_flushes_what_is_small_and_leaves_what_is_too_large(seed):
    x = torch.tensor([2.0**-27, 0.0, 1e6, -torch.inf, 0.3, 0.3])
    rounded = Rounding(Noise(seed), torch.float16).round(x, torch.float16)
    assert rounded[:4].tolist() == [0, 0, 1e6, -torch.inf]
    assert rounded[4] == rounded[5]

"""Tells whether two steps read the same rows of data, however those were dealt out, ordered or padded."""

import math

import numpy as np
import torch

from halfcheck.diff.gaps import unit
from halfcheck.record.summaries import TOKEN_MODULUS, token_hashes
from halfcheck.replay import noise
from halfcheck.report.fingerprint import StoredRows, StoredStep

LARGEST_VOCABULARY = 2**21  # that is searched for a padding token


def are_same(one: StoredStep, two: StoredStep) -> bool | None:
    """Return None if the rows of either step were not seen."""
    if not (one.rows and two.rows and one.rows.kind == two.rows.kind):
        return None
    if one.rows.kind == "numbers":
        return _have_same_totals(one.rows, two.rows, _error(one, two))
    # A row that is padded and then cut off by one keeps a token that it would have lost. Its targets stay the same.
    has_same_targets = one.targets == two.targets and one.targets[0] > 2 * max(one.rows.count, two.rows.count)
    has_other_length = one.rows.totals[1] != two.rows.totals[1]
    return _padding(one.rows, two.rows) is not None or (has_same_targets and has_other_length)


def in_common(one: StoredStep, two: StoredStep) -> int | None:
    """Return how many of the first step's rows the second has too, or None if their rows are not listed."""
    matches = _matches(one, two)
    return None if matches is None else int(matches.any(1).sum())


def distinct(step: StoredStep) -> int | None:
    """Return the number of different rows in a step, or None if they are not listed."""
    return len({tuple(row) for row in step.rows.marks}) if step.rows and step.rows.marks else None


def _error(one: StoredStep, two: StoredStep) -> float:
    return noise.MARGIN * (unit(one.computed_in) + unit(two.computed_in))


def _have_same_totals(one: StoredRows, two: StoredRows, error: float) -> bool:
    """Rounding errors mostly cancel in a total, except those of values that all rows share."""
    (*sums, squares), (*other_sums, other_squares) = one.totals, two.totals
    allowed = error * (math.sqrt(abs(squares)) + math.hypot(*sums))
    is_near = all(abs(own - other) <= allowed for own, other in zip(sums, other_sums, strict=True))
    return one.count == two.count and is_near and abs(squares - other_squares) <= error * abs(squares)


def _padding(one: StoredRows, two: StoredRows) -> int | None:
    """Return the hash of the one token by whose count the steps' tokens differ: 0 if by none, None if by several."""
    hashes, length = (int(own - other) for own, other in zip(one.totals, two.totals, strict=True))
    if not length % TOKEN_MODULUS:
        return None if hashes else 0
    solved = hashes * pow(length, -1, TOKEN_MODULUS) % TOKEN_MODULUS
    tokens = torch.arange(min(one.vocabulary, LARGEST_VOCABULARY), device="cpu")
    return solved if (token_hashes(tokens) == solved).any() else None


def _matches(one: StoredStep, two: StoredStep) -> np.ndarray | None:
    if not (one.rows and two.rows and one.rows.marks and two.rows.marks and one.rows.kind == two.rows.kind):
        return None
    ones, twos = np.array(one.rows.marks), np.array(two.rows.marks)
    width = min(ones.shape[1], twos.shape[1])
    apart = abs(ones[:, None, :width] - twos[None, :, :width]).max(2)
    if one.rows.kind == "tokens":
        return apart == 0
    return apart <= _error(one, two) * math.sqrt(abs(one.rows.totals[-1]) / len(ones))

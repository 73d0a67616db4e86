"""The weight that was promised for each backward pass."""

from halfcheck import Promise
from halfcheck.judge import objective
from tests.support.records import backward, record


def weights(promise, *ranks, **loss):
    """Each rank is given as the number of targets in each of its passes."""
    records = [record(passes=[backward(promise, targets=count, **loss) for count in rank]) for rank in ranks]
    return objective.promised(records)


def test_the_promised_weights():
    assert weights(None, [1, 3], factor=512, scale=1024) == [[0.5, 0.5]]
    assert weights(Promise(by=""), [1, 3]) == [[0.5, 0.5]]
    assert weights(Promise(by="", weight=0.25), [1, 3]) == [[0.25, 0.25]]
    assert weights(Promise(by="", over_tokens=True), [1, 3], [2, 2]) == [[0.25, 0.75], [0.5, 0.5]]
    assert weights(Promise(by="", over_tokens=True, across_ranks=True), [1], [3]) == [[0.5], [1.5]]
    assert weights(Promise(by=""), [1, 3], own_factors=[0.5]) == [[1, 1]]


def test_a_count_that_includes_a_shifted_target_of_each_row_is_wrong():
    assert weights(Promise(by="", over_tokens=True, count=10, rows=1), [4, 4], divided_by_count=True) == [[1.25, 1.25]]
    assert weights(Promise(by="", over_tokens=True, count=16, rows=1), [4, 4], divided_by_count=True) == [[2, 2]]


def test_a_scripts_own_loss_may_leave_out_more_targets_than_a_shift_would():
    assert weights(Promise(by="", count=10, rows=1), [4, 4], divided_by_count=True) == [[1.25, 1.25]]
    assert weights(Promise(by="", count=16, rows=1), [4, 4], divided_by_count=True) == [[1, 1]]

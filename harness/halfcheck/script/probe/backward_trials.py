"""Has the backward pass of each custom kernel tried once, in the first step that uses it."""

from collections.abc import Iterable, Iterator

from halfcheck.record.kernels import BackwardTrial
from halfcheck.replay.kernel_trials import place_of_backward, try_kernels
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.true_fp32 import in_true_fp32
from halfcheck.tape.functions import name_of_kernel


class BackwardTrials:
    """Remembers which kernels have been tried."""

    def __init__(self) -> None:
        self._tried: set[str] = set()

    def of(self, passes: Iterable[TapedPass]) -> Iterator[BackwardTrial]:
        for taped in passes:
            if not (names := taped.custom_kernels() - self._tried):
                continue
            with in_true_fp32(taped):
                results = try_kernels(taped.tape, taped.replay_weights(taped.reached, lambda *_: None), names)
            for operator, result in results:
                name = name_of_kernel(operator.function)
                self._tried.add(name)
                place = place_of_backward(operator.function) or taped.source_line
                yield BackwardTrial(name, place, result.outcome, result.position + 1, result.error)

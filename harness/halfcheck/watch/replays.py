"""Answers the judge's questions about a step by replaying this rank's passes."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from halfcheck.judge.reference.interface import Peaks, Result
from halfcheck.judge.reference.noise import Noise, Rounding
from halfcheck.judge.reference.step import replaying
from halfcheck.watch.names import Names
from halfcheck.watch.passes import TapedPass


@dataclass(frozen=True)
class Replays:
    passes: dict[TapedPass, set[Hashable]]
    names: Names

    def run(self, weights: list[float], noise: Noise | None, scale: float, precision: torch.dtype) -> Result:
        """Return the sum of the passes' gradients, each times its weight and the scale."""
        result = Result({}, 0.0, {}, set(), set(), any(each.is_kinked for each in self.passes), False)
        # No script says in which dtype its gradients are accumulated, so the coarsest that it uses is assumed.
        rounding = noise and Rounding(noise, precision)
        for index, ((taped, keys), weight) in enumerate(zip(self.passes.items(), weights, strict=True)):
            errors = noise and replace(noise, seed=f"{noise.seed} {index}")
            with _in_true_fp32(taped):
                found = list(taped.gradients(keys, weight * scale, errors)) if weight else []
            result.loss += weight * taped.replayed_loss if weight else 0
            for piece, gradient in found:
                share = gradient.real.float().cpu()
                total = result.gradients.setdefault(self.names[piece.weight], torch.zeros(piece.shape))
                part = total.view(-1)[piece.start : piece.start + piece.length]
                part += rounding.round(share, precision) if rounding else share
                if rounding and index:
                    part.copy_(rounding.round(part, precision))
        return result

    def peaks(self) -> Peaks:
        found = []
        for taped in self.passes:
            with _in_true_fp32(taped):
                found.append(taped.peaks())
        return Peaks(max((each.forward for each in found), default=0), sum(each.backward for each in found))

    def unfaithful(self) -> list[str]:
        """Return the places of the passes whose replays do not give the loss that the script had."""
        return [taped.place for taped in self.passes if not taped.is_faithful]


@contextmanager
def _in_true_fp32(taped: TapedPass) -> Iterator[None]:
    before = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32, torch.get_default_dtype()
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    torch.set_default_dtype(torch.promote_types(before[2], torch.float32))
    try:
        with replaying(taped.kernels()):
            yield
    finally:
        torch.set_float32_matmul_precision(before[0])
        torch.backends.cudnn.allow_tf32 = before[1]
        torch.set_default_dtype(before[2])

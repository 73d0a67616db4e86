"""Answers the judge's questions about a step by replaying this rank's passes."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from halfcheck.replay.interface import Peaks, Result
from halfcheck.replay.noise import Noise
from halfcheck.replay.step import replaying
from halfcheck.replay.totals import Totals
from halfcheck.script.framework import Piece
from halfcheck.script.probe.names import Names
from halfcheck.script.probe.passes import TapedPass


@dataclass(frozen=True)
class Replays:
    passes: dict[TapedPass, set[Hashable]]
    names: Names

    def run(self, weights: list[float], noise: Noise | None, scale: float, precision: torch.dtype) -> Result:
        """Return the sum of the passes' gradients, each times its weight and the scale."""
        totals, loss = Totals(noise, precision), 0.0  # the coarsest dtype that the script uses

        def add(piece: Piece, gradient: torch.Tensor) -> None:
            padding = piece.start, piece.shape.numel() - piece.start - piece.length
            share = F.pad(gradient.real.float(), padding) if any(padding) else gradient.real.float()
            totals.add(self.names[piece.weight], share.view(piece.shape))

        for index, ((taped, keys), weight) in enumerate(zip(self.passes.items(), weights, strict=True)):
            if weight:
                with _in_true_fp32(taped):
                    taped.replay(keys, weight * scale, noise and noise.named(index), add)
                loss += weight * taped.replayed_loss
        return Result(totals.over(), loss, {}, set(), set(), any(each.is_kinked for each in self.passes), False)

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

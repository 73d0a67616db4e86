"""Weighs an applied gradient against the true one, within a budget drawn from the noise model.

Every question about a multiple of the true gradient, clipping by norm included, is arithmetic on `Products`, however
large the model.

In the suite, the applied gradient is compared element by element, and only the noise samples of large weights are
sketches. For a script, all three gradients are.
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from halfcheck.errors import NoReference
from halfcheck.judge.gradient.products import Products, StepNoise
from halfcheck.optimizers.rule import Recovered, chunks
from halfcheck.replay import noise, sketch
from halfcheck.replay.interface import Reference, Result
from halfcheck.spec.expectations import Expectations
from halfcheck.spec.precision import HALF
from halfcheck.tensors import store
from halfcheck.tensors.store import LazyTensor, TensorStore
from halfcheck.words import duration

CLIP_EPS = 1e-6  # what torch and DeepSpeed add to the norm before they divide by it
# Without kinks, the largest of 64 samples is some 2.4 standard deviations. The largest of 8 falls below
# an eighth of that once in 10^5, and even then the margin still covers the real error. So an error of
# this many budgets after that many samples is final.
HOPELESS, ENOUGH_FOR_HOPELESS = 8.0, 8


@dataclass(frozen=True)
class Hypothesis:
    """The hypothesis that the applied gradient is `after * clip(before * true)`."""

    limit: float | None
    before: float = 1.0
    after: float | np.ndarray = 1.0

    def factor(self, norm: float) -> float | np.ndarray:
        clip = 1.0 if self.limit is None else min(1.0, self.limit / (abs(self.before) * norm + CLIP_EPS))
        return self.after * clip * self.before


@dataclass(frozen=True)
class Fit:
    """How well an applied gradient fits a hypothesis. Each array has one entry for each tensor."""

    errors: np.ndarray
    budgets: np.ndarray
    sizes: np.ndarray
    judged: np.ndarray
    """For each tensor, whether applying none of its gradient would have shown."""
    tensor_ratios: np.ndarray
    ratio: float
    """The least-squares factor of applied over expected."""
    ratio_budget: float
    sensitivity: float
    """The smallest wrong factor on all tensors, less 1, that would have shown."""
    tensor_sensitivities: np.ndarray
    """The same for a factor on each tensor alone. It is infinite for a tensor with no gradient."""

    @property
    def worst(self) -> int:
        return int(np.argmax(self.errors / self.budgets))

    @property
    def used(self) -> float:
        return float(np.max([*(self.errors / self.budgets), abs(self.ratio - 1) / self.ratio_budget]))  # NaN spreads


class Comparison:
    """Holds one applied gradient against hypotheses, and draws noise samples for the budget as they are needed."""

    def __init__(
        self,
        expected: Expectations,
        reference: Reference,
        step: int,
        true: Result,
        applied: dict[str, Recovered],
        scale: float,
        value_limit: float | None,
        exact: bool,
        progress: Callable[[str], None],
        has_other_cause: Callable[[], bool],
        kept: range | None = None,
        earlier: StepNoise | None = None,
    ) -> None:
        self._seed = expected.seed
        self._has_other_cause = has_other_cause
        self.names = list(applied)
        self._reference, self._step, self._scale, self._exact = reference, step, scale, exact
        self._value_limit, self._progress, self._kept = value_limit, progress, kept
        true = true if kept is None else reference.run(kept=kept)
        self._true, self._buffers = self._clamp(true.gradients), true.buffers
        self.true = self._products(self._true.kept, self._true.kept)
        self.applied = self._products({name: each.gradient for name, each in applied.items()}, self._true.kept)
        # Clipping by value has to see each element.
        self._sketched = value_limit is None and any(sketch.is_sketched(x.numel()) for x in self._true.kept.values())
        self._has_sketches = true.sketched and any(x.numel() == sketch.BUCKETS for x in self._true.kept.values())
        self._seconds = 0.0  # that the last sample took
        self._slack = np.array([each.slack for each in applied.values()])
        self._from_half = [(at, x.gradient, x.slacks) for at, x in enumerate(applied.values()) if x.slacks is not None]
        self._samples: list[tuple[float, Products]] = []  # each with the margin that it still needs
        self._kinked, self._drawn = true.kinked, 0
        self._kernels_untried = expected.dtype in HALF and not exact
        self.buffer_noise = dict.fromkeys(true.buffers, 0.0)
        self.floor = noise.SCALAR_ROUNDINGS * noise.unit(expected.dtype)
        self.noise = StepNoise(self.names, scale, self.true, self._samples)
        """The samples as they were drawn, on this step or on an earlier one."""
        if earlier and self._has_sketches:  # a small model's own samples cost next to nothing
            self._try_earlier_samples(earlier, Hypothesis(expected.clip_norm))
        while not (exact or self._samples):
            if self._drawn == noise.MOST_SAMPLES:
                raise NoReference(
                    f"step {step} has no finite budget: rounding errors make its gradient overflow or NaN"
                )
            self._draw()

    def holds(self, hypothesis: Hypothesis) -> bool:
        """Tell whether the applied gradient is within budget of the one that this hypothesis predicts."""
        return self.settle(lambda: self.fit(hypothesis).used, lambda: self._is_out_of_reach(hypothesis))

    def settle(self, used: Callable[[], float], out_of_reach: Callable[[], bool] = lambda: False) -> bool:
        """Tell whether `used`, a share of some budget, ends up within it. Draws samples only while it is not."""
        while not (share := used()) <= 1:
            drawn = self._drawn
            hopeless = drawn >= ENOUGH_FOR_HOPELESS and (share > HOPELESS or (not self._kinked and out_of_reach()))
            final = hopeless and (not self._kinked or self._has_other_cause())
            if not (self._exact or final or drawn >= noise.MOST_SAMPLES):
                left = duration(self._seconds * (noise.MOST_SAMPLES - drawn))
                self._progress(
                    f"step {self._step}: {share:,.1f} times its budget, "
                    f"noise sample {drawn + 1} of {noise.MOST_SAMPLES}, at most {left} left"
                )
                self._draw()
            elif self._kernels_untried:  # it comes last, since most CPUs are slow at fp16 attention
                self._kernels_untried = False
                self._add(noise.Noise(f"{self._seed} {self._step} attention", real_kernels=True))
            else:
                return False
        return True

    def fit(self, hypothesis: Hypothesis) -> Fit:
        gg = self.true.xx
        factor = hypothesis.factor(self.true.norm) * np.ones_like(gg)
        sizes = abs(factor) * np.sqrt(gg)
        clipped = hypothesis.limit is not None and abs(hypothesis.before) * self.true.norm + CLIP_EPS > hypothesis.limit
        floor = self.floor if clipped or not self._exact else 0.0  # a norm is never exact
        samples = [(margin, hypothesis.factor(sample.norm), sample) for margin, sample in self._samples]

        def distance(own: float | np.ndarray, x: Products) -> np.ndarray:
            return np.sqrt(np.maximum(own**2 * x.xx - 2 * own * factor * x.xg + factor**2 * gg, 0))

        spread = np.max([0 * gg, *(margin * distance(own, x) for margin, own, x in samples)], axis=0)
        budgets = spread + floor * sizes + self._slack
        # The ratio averages the noise out. Tensors count by how sharp their own budget is.
        weights = 1 / budgets**2
        total = float(weights @ sizes**2)
        errors = distance(1.0, self.applied)
        # A real fault would have made us draw all samples, which widens the budget. It must also outgrow the error.
        reach = budgets + errors
        if self._drawn < noise.PLAIN_SAMPLES:
            reach += (noise.SPREAD_GROWTH - 1) * spread
        alone = np.divide(reach, sizes, out=np.full_like(sizes, math.inf), where=sizes > 0)
        judged = budgets < sizes
        for index, applied, slacks in self._from_half:
            # An element that rounding left alone has room to spare, and must not lend it to those that moved.
            allowed, true = spread[index] + floor * sizes[index], self._true.get(self.names[index], torch.zeros(1))
            expected = true.reshape(-1) * factor[index]
            if (beyond := _beyond(store.load(applied) - expected, slacks)) > allowed:
                errors[index] = self._slack[index] + beyond
            judged[index] |= _beyond(expected, slacks) > allowed
        ratios = np.divide(factor * self.applied.xg, sizes**2, out=np.full_like(sizes, math.nan), where=sizes > 0)
        if not total:
            return Fit(errors, budgets, sizes, judged, ratios, 1.0, math.inf, math.inf, alone)
        ratio = float(weights @ (factor * self.applied.xg)) / total
        shifts = [margin * abs(float(weights @ (factor * own * x.xg)) / total - 1) for margin, own, x in samples]
        fixed = floor + float(np.nansum(np.where(weights > 0, self._slack, 0) * weights * sizes)) / total
        # A real fault would have made us draw all samples, and the largest of n is about sqrt(2 ln n) times their RMS.
        rms = math.sqrt(np.mean(np.square(shifts))) if shifts else 0.0
        sensitivity = fixed + abs(ratio - 1) + rms * math.sqrt(2 * math.log(noise.MOST_SAMPLES))
        return Fit(errors, budgets, sizes, judged, ratios, ratio, fixed + max(shifts, default=0), sensitivity, alone)

    def norm_used(self, reported: float, factor: float) -> float:
        """Return the share of its budget that a reported norm uses, were it `factor` times the true one."""
        true = self.true.norm
        spread = max((margin * abs(sample.norm - true) for margin, sample in self._samples), default=0)
        error = abs(reported / factor - true)
        return error and error / (spread + self.floor * true + torch.finfo(torch.float32).smallest_normal)

    def _try_earlier_samples(self, earlier: StepNoise, right: Hypothesis) -> None:
        self._samples = earlier.carried_to(self.names, self._scale, self.true)
        if self._samples and self.fit(right).used <= 1:
            self.noise = earlier
        else:
            self._samples = self.noise.samples

    def _is_out_of_reach(self, hypothesis: Hypothesis) -> bool:
        """Tell whether some tensor's error exceeds its budget by more than further samples could add to that.

        The errors of many elements add up to much the same norm in every sample. If the largest so far is r times the
        smallest, then r squared times the largest lies some six standard deviations further out.
        """
        fit, gg = self.fit(hypothesis), self.true.xx
        errors = np.sqrt(np.maximum([x.xx - 2 * x.xg + gg for _, x in self._samples], 0))
        least, most = errors.min(axis=0), errors.max(axis=0)
        scatter = np.divide(most, least, out=np.full_like(most, math.inf), where=least > 0)
        return len(errors) >= ENOUGH_FOR_HOPELESS and bool((fit.errors > fit.budgets * scatter**2).any())

    def _draw(self) -> None:
        drawn, self._drawn = self._drawn, self._drawn + 1
        amplitude = noise.MARGIN if self._kinked and drawn >= noise.PLAIN_SAMPLES else 1.0
        self._add(noise.Noise(f"{self._seed} {self._step} {drawn}", amplitude))

    def _add(self, errors: noise.Noise) -> None:
        start = time.monotonic()
        sample = self._reference.run(replace(errors, sketched=self._sketched), self._scale, self._kept)
        self._seconds = time.monotonic() - start
        if not sample.finite:  # it would allow any error at all
            return
        margin = noise.MARGIN / errors.amplitude
        if self._sketched:
            self._samples.append((margin * (1 + sketch.ERROR), self._from_sketches(sample.gradients)))
        else:
            margin *= 1 + sketch.ERROR * self._has_sketches
            self._samples.append((margin, self._products(self._clamp(sample.gradients).kept, self._true.kept)))
        if errors.real_kernels:  # those leave the buffers alone
            return
        for name, value in sample.buffers.items():
            if value.is_floating_point():
                distance = margin * (value - self._buffers[name]).norm().item()
                self.buffer_noise[name] = max(self.buffer_noise[name], distance)

    def _clamp(self, gradients: TensorStore) -> TensorStore:
        if (limit := self._value_limit) is None:
            return gradients
        clamped = TensorStore()
        clamped.update((name, value.clamp(-limit, limit)) for name, value in gradients.items())
        return clamped

    @cached_property
    def _true_sketches(self) -> tuple[dict[str, torch.Tensor], np.ndarray]:
        """The sketches of the true gradient, and for each tensor the factor that gives its sketch the true norm."""
        sketches = {name: sketch.sketch(value) for name, value in self._true.items()}
        squares = self._products(sketches, {}).xx
        return sketches, np.divide(self.true.xx, squares, out=np.ones_like(squares), where=squares > 0)

    def _from_sketches(self, sketches: TensorStore) -> Products:
        true, factors = self._true_sketches
        products = self._products(sketches.kept, true)
        return Products(products.xx * factors, products.xg * factors)

    def _products(self, gradients: Mapping[str, LazyTensor], true: Mapping[str, LazyTensor]) -> Products:
        products = Products(np.zeros(len(self.names)), np.zeros(len(self.names)))
        for index, name in enumerate(self.names):
            if name not in gradients:
                continue
            is_true = gradients is true
            tensors = {"x": gradients[name]}
            if name in true and not is_true:
                tensors["g"] = true[name]
            for part in chunks(tensors):
                products.xx[index] += (square := np.einsum("i,i", part["x"], part["x"]))
                if "g" in part:
                    products.xg[index] += np.einsum("i,i", part["x"], part["g"])
                elif is_true:
                    products.xg[index] += square
        return products


def _beyond(errors: torch.Tensor, slacks: LazyTensor) -> float:
    """Return the norm of what is left of these errors once each has used up its own slack."""
    return (errors.abs() - store.load(slacks)).clamp(min=0).norm().item()

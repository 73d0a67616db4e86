"""The gradient check, the norm that the framework reports, and a diagnosis where either is wrong."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress

import numpy as np

from halfcheck.judge.gradient.causes import Cause, explanations, possible_causes
from halfcheck.judge.gradient.comparison import CLIP_EPS, HOPELESS, Comparison, Fit, Hypothesis
from halfcheck.judge.gradient.products import StepNoise
from halfcheck.judge.verdict import Finding
from halfcheck.optimizers.rule import Recovered
from halfcheck.replay.interface import Reference, Result
from halfcheck.spec.expectations import Expectations

UNEXPLAINED = "unexplained"


@dataclass(frozen=True, kw_only=True)
class AppliedGradient:
    """The gradient that one step applied, joined from all ranks, with the loss scale before and after the step."""

    step: int
    tensors: dict[str, Recovered]
    scale: float
    next_scale: float
    earlier_noise: StepNoise | None = None
    reported_norm: float | None = None


class Diagnosis:
    """Judges the gradient of one applied step, and finds the cause where it is wrong."""

    def __init__(
        self,
        expected: Expectations,
        reference: Reference,
        true: Result,
        applied: AppliedGradient,
        progress: Callable[[str], None],
        has_other_cause: Callable[[], bool] = lambda: False,
    ) -> None:
        """Judge the gradient at once.

        `has_other_cause()` returns True if a large error has a known cause other than a ReLU that flipped its sign.
        Sampling can then stop early.
        """
        self._expected = expected
        self._step = applied.step
        self._scale = applied.scale
        self._reported_norm = applied.reported_norm
        self._causes = possible_causes(expected, applied.scale, applied.next_scale)
        self._compare = cache(
            partial(
                Comparison,
                expected,
                reference,
                applied.step,
                true,
                applied.tensors,
                progress=progress,
                has_other_cause=has_other_cause,
                earlier=applied.earlier_noise,
            )
        )
        self._hypothesis = Hypothesis(expected.clip_norm)
        self._exact = expected.exact
        self._as_if: str | None = None
        self.comparison = self._compare(self._scale, expected.clip_value, self._exact)
        self.findings = self._of_gradient()
        self.settled = self.fit
        """The fit on which the gradient was judged. Other checks may draw further noise samples."""

    @property
    def fit(self) -> Fit:
        return self.comparison.fit(self._hypothesis)

    @property
    def wrong_weights(self) -> list[str]:
        """The weights whose gradient is over its own budget."""
        fit = self.fit
        return list(compress(self.comparison.names, fit.errors > fit.budgets))

    def _of_gradient(self) -> list[Finding]:
        if self.fit.used <= 1:
            return []
        # A factor that is plainly off needs no more samples. The nearest with a name is 1/2: go halfway to it.
        off = abs(self.fit.ratio - 1)
        plain = off > max(1 / 4, self.fit.sensitivity - off)
        named = self._diagnose() if plain else None
        if not named and self.comparison.holds(self._hypothesis):
            return []
        names, words = named or self._diagnose() or ((UNEXPLAINED,), "")
        fit = self.fit
        error, budget, size = (float(each[fit.worst]) for each in (fit.errors, fit.budgets, fit.sizes))
        own = fit.tensor_ratios[fit.worst]
        uneven = abs(own - fit.ratio) * size > budget and f"{own:.2g}" != f"{fit.ratio:.2g}"
        if not named and error > budget and uneven:
            head = f"applied {own:.3g} of this tensor's true gradient, and {fit.ratio:.3g} over all tensors"
        elif named or (abs(fit.ratio - 1) > fit.ratio_budget and error < budget + 2 * abs(fit.ratio - 1) * size):
            head = f"applied {fit.ratio:.{3 if words else 6}g} of the true gradient{words and ', '}{words}"
        else:
            head = "the applied gradient is not the true one"
        figures = f"error {error:.3g}, budget {budget:.3g}, true norm {size:.3g}; factor budget {fit.ratio_budget:.2g}"
        parameter = self.comparison.names[fit.worst]
        message, stray = f"{head} ({figures})", 0.0 if named else self._stray()
        return [Finding("gradient", names, self._step, message, 0, parameter, fit.ratio, self._as_if, stray)]

    def _stray(self) -> float:
        """Return the largest relative error that is left after the common wrong factor is divided out."""
        fit = self.fit
        ratios = fit.tensor_ratios[fit.judged & np.isfinite(fit.tensor_ratios)]
        common = statistics.median_low(ratios) if len(ratios) else 1.0
        wrong = (fit.errors > fit.budgets) & (fit.sizes > 0)
        if abs(common - 1) <= fit.ratio_budget or not wrong.any():
            return 0.0
        rounded = self._compare(self._scale, self._expected.clip_value, False)  # such a factor leaves nothing exact
        rest = rounded.fit(Hypothesis(self._hypothesis.limit, 1.0, common))
        return float(np.max((rest.errors - max(1, abs(common)) * rest.budgets)[wrong] / fit.sizes[wrong], initial=0))

    def of_norm(self, reported: float) -> list[Finding]:
        """Return a finding if the norm that the framework reports is not the true one."""
        true = self.comparison.true.norm
        if self.comparison.norm_used(reported, 1) <= 1:
            return []
        if self.findings and self._norm_follows_from(self.findings[0].signature, reported):
            return []
        # The applied gradient was right, which rules out clipping while scaled wherever that would have cut it.
        told = [
            (causes, hypothesis.before)
            for causes, hypothesis in explanations(self._causes, None)
            if hypothesis.before > 0
            and (hypothesis.after == 1 or hypothesis.before * true <= (self._hypothesis.limit or math.inf))
            # One cause may lie in the report alone. Several could explain almost any norm by chance.
            and (len(causes) == 1 or self.findings or self._could_have_applied(hypothesis))
        ]
        causes, factor = min([((), 1.0), *told], key=lambda each: abs(each[1] * true - reported))
        comparison = self._comparison_for(causes)
        explained = comparison.settle(lambda: comparison.norm_used(reported, factor))
        if explained and not causes:
            return []
        names = tuple(cause.name for cause in causes) if explained else ("wrong_norm",)
        words = "".join(f", {cause.message}" for cause in causes if explained)
        message = f"the framework reports a gradient norm of {reported:.6g}; the true one is {true:.6g}{words}"
        return [Finding("gradient", names, self._step, message, 0, None, reported / true if true else None)]

    def _could_have_applied(self, hypothesis: Hypothesis) -> bool:
        """Tell whether a gradient that was judged right could hide this factor, behind clipping or in its budget."""
        true, clipped = self.comparison.true.norm, replace(hypothesis, limit=self._hypothesis.limit)
        off = abs(clipped.factor(true) / self._hypothesis.factor(true) - 1)
        return bool(off <= self.fit.sensitivity + self.comparison.floor)

    def _norm_follows_from(self, signature: tuple[str, ...], reported: float) -> bool:
        """Tell whether the causes of a wrong gradient, or some of them, also account for the reported norm."""
        causes = [cause for cause in self._causes if cause.name in signature]
        if not causes:
            return True  # nothing predicts the norm of such a gradient
        true = self.comparison.true.norm
        factors = [1.0, *(abs(hypothesis.before) for _, hypothesis in explanations(causes, None))]
        factor = min(factors, key=lambda each: abs(each * true - reported))
        comparison = self._comparison_for(tuple(causes))
        return comparison.settle(lambda: comparison.norm_used(reported, factor))

    def _comparison_for(self, causes: tuple[Cause, ...]) -> Comparison:
        limit = self._expected.clip_value  # a wrong factor comes before clipping, which moves the limit
        limit = limit and limit / abs(math.prod(cause.before for cause in causes))
        if any(cause.name == "unscaled_loss" for cause in causes):  # more underflows then
            return self._compare(1.0, limit, False)
        powers_of_two = all(math.frexp(abs(cause.before))[0] == 0.5 for cause in causes)
        return self._compare(self._scale, limit, self._exact and powers_of_two)

    def _diagnose(self) -> tuple[tuple[str, ...], str] | None:
        """A diagnosis holds only if the gradient that it predicts passes the same test, tensor by tensor."""
        for causes, hypothesis in self._likeliest():
            if self._comparison_for(causes).holds(hypothesis):
                names = tuple(cause.name for cause in causes)
                return self._diagnose_norm(names) or (names, " and ".join(cause.message for cause in causes))
        return self._diagnose_norm() or self._diagnose_rest()

    def _diagnose_norm(self, rival: tuple[str, ...] = ()) -> tuple[tuple[str, ...], str] | None:
        """Name a gradient that was clipped by the reported norm, unless a rival diagnosis predicts that norm too."""
        limit, reported = self._expected.clip_norm, self._reported_norm
        if not (limit and reported and math.isfinite(reported)):
            return None
        hypothesis = Hypothesis(None, 1.0, min(1.0, limit / (reported + CLIP_EPS)))
        rounded = self._compare(self._scale, self._expected.clip_value, False)
        if rounded.fit(hypothesis).used > HOPELESS or (rival and self._norm_follows_from(rival, reported)):
            return None
        if rounded.norm_used(reported, 1) <= 1 or not rounded.holds(hypothesis):
            return None
        return ("wrong_norm",), f"as if clipped by the reported norm of {reported:.6g}, not {rounded.true.norm:.6g}"

    def _likeliest(self) -> list[tuple[tuple[Cause, ...], Hypothesis]]:
        """Return at most one explanation, since putting it to the test can take every noise sample."""
        comparison, observed = self.comparison, self.fit.ratio
        candidates = list(explanations(self._causes, self._hypothesis.limit))
        if not observed:  # nothing was applied, which only underflow can bring about
            return [each for each in candidates if [cause.name for cause in each[0]] == ["unscaled_loss"]]
        if fitting := next((each for each in candidates if comparison.fit(each[1]).used <= 1), None):
            return [fitting]
        norm = comparison.true.norm
        ratios = [float(hypothesis.factor(norm) / self._hypothesis.factor(norm)) for _, hypothesis in candidates]
        nearest = min([1.0, *ratios], key=lambda ratio: abs(ratio - observed))
        alike = (nearest != 1 and abs(ratio / nearest - 1) <= comparison.floor for ratio in ratios)
        return list(compress(candidates, alike))[:1]

    def _diagnose_rest(self) -> tuple[tuple[str, ...], str] | None:
        comparison, limit = self.comparison, self._expected.clip_value
        if not comparison.applied.norm or comparison.fit(Hypothesis(None, 0.0)).used <= 1:
            return ("zero",), "which is none at all"
        if limit is not None and self._scale != 1:
            tight = self._compare(self._scale, limit / self._scale, False)
            if tight.holds(Hypothesis(None)):
                return ("clipped_while_scaled",), "as if clipped while still scaled"
        micro = self._expected.micro_batches
        parts = {}
        if micro > 1 and self.fit.ratio < 1:
            parts = {"the last": range(micro - 1, micro), "the first": range(1)}
            if micro > 2:
                parts |= {"all but the first": range(1, micro), "all but the last": range(micro - 1)}
        for which, kept in parts.items():
            part = self._compare(self._scale, limit, self._exact, kept=kept)
            if part.fit(self._hypothesis).used <= HOPELESS and part.holds(self._hypothesis):
                return ("accumulation_lost",), f"as if accumulation had kept only {which} of {micro} micro-batches"
        if growth := next((cause for cause in self._causes if cause.name == "growth"), None):
            # Each tensor was unscaled by the old scale, the new one, or one that the scaler passed on its way.
            powers = 2.0 ** -np.arange(round(-math.log2(growth.before)) + 1)
            factors = powers[np.abs(np.nan_to_num(self.fit.tensor_ratios, nan=1)[:, None] - powers).argmin(axis=1)]
            if factors.min() < 1 and comparison.holds(Hypothesis(self._hypothesis.limit, 1.0, factors)):
                self._as_if = "update_per_group" if self._falls_by_group(powers) else None
                return ("growth_in_part",), f"with some tensors at {factors.min():g}, {growth.message}"
        return None

    def _falls_by_group(self, powers: np.ndarray) -> bool:
        """Tell whether the first group is right, and each later one has one factor, no larger than the one before."""
        comparison, fit = self.comparison, self.fit
        factors, factor = np.ones_like(fit.sizes), 1.0
        groups = (np.isin(comparison.names, names) for names in self._expected.groups)
        for members in [each for each in groups if each.any()][1:]:
            ratio = np.nan_to_num(fit.tensor_ratios[np.argmax(members * fit.sizes / fit.budgets)], nan=1)
            factors[members] = factor = min(factor, powers[np.abs(ratio - powers).argmin()])
        return comparison.holds(Hypothesis(self._hypothesis.limit, 1.0, factors))

"""The gradient check, the norm that the framework reports, and a diagnosis where either is wrong."""

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import compress

import numpy as np

from halfcheck.judge import diagnosis
from halfcheck.judge.evidence import HOPELESS, Claim, Evidence, Fit
from halfcheck.judge.optimizer import Reading
from halfcheck.judge.reference import Pass, Reference
from halfcheck.judge.verdict import Finding
from halfcheck.workloads import exact

UNEXPLAINED = "unexplained"


class GradientCheck:
    """For one applied step."""

    def __init__(
        self,
        reference: Reference,
        step: int,
        true: Pass,
        readings: dict[str, Reading],
        scales: tuple[float, float],
        progress: Callable[[str], None],
    ) -> None:
        case = reference.case
        self._step, self._scenario, self._scale = step, case.scenario, scales[0]
        self._causes = diagnosis.causes(case, *scales)
        self._gather = cache(partial(Evidence, reference, step, true, readings, progress=progress))
        self._claim = Claim(case.scenario.clip_norm)
        self._exact = exact.is_exact(case)
        self.evidence = self._gather(self._scale, case.scenario.clip_value, self._exact)

    @property
    def fit(self) -> Fit:
        return self.evidence.fit(self._claim)

    def applied(self) -> list[Finding]:
        if self.fit.used <= 1:
            return []
        # A factor that is plainly off needs no more samples. The nearest with a name is 1/2: go halfway to it.
        off = abs(self.fit.ratio - 1)
        plain = off > max(1 / 4, self.fit.sensitivity - off)
        named = self._diagnose() if plain else None
        if not named and self.evidence.settle(lambda: self.fit.used):
            return []
        names, words = named or self._diagnose() or ((UNEXPLAINED,), "")
        fit = self.fit
        error, budget, size = (float(each[fit.worst]) for each in (fit.errors, fit.budgets, fit.sizes))
        if named or abs(fit.ratio - 1) > fit.ratio_budget:
            head = f"applied {fit.ratio:.{3 if words else 6}g} of the true gradient{words and ', '}{words}"
        else:
            head = "the applied gradient is not the true one"
        figures = f"error {error:.3g}, budget {budget:.3g}, true norm {size:.3g}; factor budget {fit.ratio_budget:.2g}"
        parameter = self.evidence.names[fit.worst]
        return [Finding("gradient", names, self._step, f"{head} ({figures})", 0, parameter, fit.ratio)]

    def norm(self, reported: float) -> list[Finding]:
        true = self.evidence.true.norm
        if self.evidence.norm_used(reported, 1) <= 1:
            return []
        # The applied gradient was right, which rules out clipping while scaled wherever that would have cut it.
        told = [
            (story, claim.before)
            for story, claim in diagnosis.stories(self._causes, None)
            if claim.before > 0 and (claim.after == 1 or claim.before * true <= (self._claim.limit or math.inf))
        ]
        story, factor = min([((), 1.0), *told], key=lambda each: abs(each[1] * true - reported))
        evidence = self._evidence_for(story)
        explained = evidence.settle(lambda: evidence.norm_used(reported, factor))
        if explained and not story:
            return []
        names = tuple(cause.name for cause in story) if explained else ("wrong_norm",)
        words = "".join(f", {cause.words}" for cause in story if explained)
        message = f"the framework reports a gradient norm of {reported:.6g}; the true one is {true:.6g}{words}"
        return [Finding("gradient", names, self._step, message, 0, None, reported / true if true else None)]

    def _evidence_for(self, story: tuple[diagnosis.Cause, ...]) -> Evidence:
        limit = self._scenario.clip_value  # a wrong factor comes before clipping, which moves the limit
        limit = limit and limit / abs(math.prod(cause.before for cause in story))
        if any(cause.name == "unscaled_loss" for cause in story):  # more underflows then
            return self._gather(1.0, limit, False)
        powers_of_two = all(math.frexp(abs(cause.before))[0] == 0.5 for cause in story)
        return self._gather(self._scale, limit, self._exact and powers_of_two)

    def _diagnose(self) -> tuple[tuple[str, ...], str] | None:
        """A diagnosis holds only if the gradient that it predicts passes the same test, tensor by tensor."""
        for story, claim in self._likeliest():
            if self._holds(self._evidence_for(story), claim):
                return tuple(cause.name for cause in story), " and ".join(cause.words for cause in story)
        return self._diagnose_rest()

    def _likeliest(self) -> list[tuple[tuple[diagnosis.Cause, ...], Claim]]:
        """At most one story, since putting it to the test can take every noise sample."""
        evidence, observed = self.evidence, self.fit.ratio
        stories = list(diagnosis.stories(self._causes, self._claim.limit))
        if not observed:  # nothing was applied, which only underflow can bring about
            return [each for each in stories if [cause.name for cause in each[0]] == ["unscaled_loss"]]
        if fitting := next((each for each in stories if evidence.fit(each[1]).used <= 1), None):
            return [fitting]
        norm = evidence.true.norm
        ratios = [float(claim.factor(norm) / self._claim.factor(norm)) for _, claim in stories]
        nearest = min([1.0, *ratios], key=lambda ratio: abs(ratio - observed))
        alike = (nearest != 1 and abs(ratio / nearest - 1) <= evidence.floor for ratio in ratios)
        return list(compress(stories, alike))[:1]

    def _diagnose_rest(self) -> tuple[tuple[str, ...], str] | None:
        evidence, limit = self.evidence, self._scenario.clip_value
        if not evidence.applied.norm or evidence.fit(Claim(None, 0.0)).used <= 1:
            return ("zero",), "which is none at all"
        if limit is not None and self._scale != 1:
            tight = self._gather(self._scale, limit / self._scale, False)
            if self._holds(tight, Claim(None)):
                return ("clipped_while_scaled",), "as if clipped while still scaled"
        micro = self._scenario.accumulation
        parts = {"the last": range(micro - 1, micro), "the first": range(1)}
        parts |= {"all but the first": range(1, micro), "all but the last": range(micro - 1)} if micro > 2 else {}
        for which, kept in parts.items() if micro > 1 and self.fit.ratio < 1 else ():
            part = self._gather(self._scale, limit, self._exact, kept=kept)
            if part.fit(self._claim).used <= HOPELESS and self._holds(part, self._claim):
                return ("accumulation_lost",), f"as if accumulation had kept only {which} of {micro} micro-batches"
        if growth := next((cause for cause in self._causes if cause.name == "growth"), None):
            halved = evidence.applied.xg < evidence.true.xx * (1 + growth.before) / 2
            if halved.any() and self._holds(
                evidence, Claim(self._claim.limit, 1.0, np.where(halved, growth.before, 1))
            ):
                return ("growth_in_part",), f"with some tensors at {growth.before:g}, {growth.words}"
        return None

    @staticmethod
    def _holds(evidence: Evidence, claim: Claim) -> bool:
        return evidence.settle(lambda: evidence.fit(claim).used)

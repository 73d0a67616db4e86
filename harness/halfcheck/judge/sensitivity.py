"""How sharp a run's gradient checks were, over all of its steps."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection

from halfcheck.judge.gradient.diagnosis import Diagnosis
from halfcheck.judge.verdict import Verdict, WorstTensor


class Sensitivity:
    """Collects, for each weight and for all together, the smallest wrong factor that each step would have shown."""

    def __init__(self) -> None:
        self.judged: dict[str, bool] = {}
        """For each parameter, whether some step's budget was smaller than its gradient."""
        self._overall: list[float] = []
        self._alone: dict[str, list[float]] = defaultdict(list)

    def note(self, name: str, judged: bool) -> None:
        self.judged[name] = self.judged.get(name, False) or judged

    def add(self, diagnosis: Diagnosis, with_gradient: Collection[str]) -> None:
        fit, names, right = diagnosis.settled, diagnosis.comparison.names, not diagnosis.findings
        if right and math.isfinite(fit.sensitivity):
            self._overall.append(fit.sensitivity)
        for name, judged, sensitivity in zip(names, fit.judged, fit.tensor_sensitivities, strict=True):
            self.note(name, bool(judged) or name not in with_gradient)
            if right and math.isfinite(sensitivity):
                self._alone[name].append(float(sensitivity))

    def conclude(self, verdict: Verdict) -> None:
        verdict.not_judged = [name for name, judged in self.judged.items() if not judged]
        verdict.sensitivity = statistics.median_low(self._overall) if self._overall else None
        typical = {name: statistics.median_low(each) for name, each in self._alone.items()}
        if judged := [name for name in typical if self.judged[name]]:
            worst = max(judged, key=typical.__getitem__)
            verdict.worst_tensor = WorstTensor(worst, typical[worst])

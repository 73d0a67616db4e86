"""Finds the loss scale where it enters a backward pass through a constant, and not through `scaler.scale`.

If the whole loss is a multiple of a cached gradient, as in gradient caching, the pass continues the one that made that
gradient, and holds its factors. Anywhere else in a loss, the scale has to cancel out, which `inner_scale.py` tests.
"""

import math

from halfcheck.record.loop import Setup
from halfcheck.script.probe import inner_scale
from halfcheck.script.probe.dataflow import Origin
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.scalers import ScalerRegistry
from halfcheck.script.probe.terms import LossGraph
from halfcheck.tape.tape import Operator


class CarriedFactors:
    """Completes the description of each pass's loss with what its constants hold."""

    def __init__(self, setup: Setup, recorder: ScriptRecorder, scalers: ScalerRegistry) -> None:
        self._setup = setup
        self._recorder = recorder
        self._scalers = scalers
        self._inverse_scales: set[float] = set()  # the plain numbers with which the script has undone a scale

    def add_to(self, taped: TapedPass, started_by_framework: bool) -> None:
        """Give a pass the factors that reach it through cached gradients, and test any other use of the scale."""
        provenance, loss = self._recorder.provenance, taped.loss
        paths = LossGraph(taped.tape, provenance).carried()
        carried = list(paths[0].values()) if paths else []
        sources = [each.source for each in carried if each.source]
        # A gradient from before the last step is a constant of the script's.
        if any(source.steps_before != taped.steps_before for source in sources):
            paths, carried, sources = [], [], []
        for each in carried:
            loss.scale *= each.scale
            loss.factor *= each.scale * each.factor
            loss.value /= each.scale * each.factor
            taped.scaler = taped.scaler or (each.source.scaler if each.source else self._scalers.last_used)
        if sources and not started_by_framework:
            taped.continues = next((source for source in sources if source.promise), sources[0])
        linear = {operator for path in paths for operator in path}
        taped.cache_error = max((provenance.cache_errors.get(operator, 0.0) for operator in linear), default=0.0)
        inner = [
            operator for operator in taped.tape.operators if operator in provenance.origins and operator not in linear
        ]
        self._test_inner_scale(taped, {operator: provenance.origins[operator] for operator in inner})

    def may_hold_scale(self, taped: TapedPass) -> bool:
        """Tell whether a pass multiplies its loss by something that depends on the scale in an unknown way."""
        origins = self._recorder.provenance.origins
        products = LossGraph(taped.tape, self._recorder.provenance).products()
        return any(each.scale and not each.carried for call in products for each in origins.get(call, {}).values())

    def _test_inner_scale(self, taped: TapedPass, inner: dict[Operator, dict[int, Origin]]) -> None:
        untested = (
            f"whether the loss scale changes the loss at {taped.source_line}, which is made from scaled gradients"
        )
        constants: inner_scale.ScaledConstants = {}
        for operator, origins in inner.items():
            for at, origin in origins.items():
                if origin.scale and not origin.carried:
                    self._setup.not_seen.add(untested)
                elif origin.carried and not math.isclose(origin.carried.scale, 1, rel_tol=1e-6):
                    constants.setdefault(operator, {})[at] = origin.carried.scale
        if not constants:
            return
        may_unscale = self._recorder.dataflow.scale_was_read
        undoing = inner_scale.small_factors(taped, inner_scale.largest_scale(constants)) if may_unscale else {}
        known = {operator: scales for operator, scales in undoing.items() if not math.isnan(scales[1])}
        self._inverse_scales.update(scales[1] for scales in known.values())
        # A number that undid an earlier scale, and has not changed with it, was read once and for all.
        stale = {each: {1: each.args[1]} for each in undoing if not known and each.args[1] in self._inverse_scales}
        effect = inner_scale.effect_of_scale(taped, constants | known | stale)
        if effect and undoing and not stale:
            self._setup.not_seen.add(untested)
        elif effect:
            self._scalers.effects.append(effect)

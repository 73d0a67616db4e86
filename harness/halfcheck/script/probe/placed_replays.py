"""Answers the judge's questions about where a step rounds, by replays that round at some places only."""

import linecache
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import torch

from halfcheck.record import rounding
from halfcheck.record.rounding import LayerMagnitudes, PlaceDetails, Plan, Survey
from halfcheck.replay import operators, retyping, tensor_cores
from halfcheck.replay.noise import Noise
from halfcheck.replay.ranges import MASK
from halfcheck.replay.stand_ins import choices
from halfcheck.replay.totals import Totals
from halfcheck.script.framework import Shard
from halfcheck.script.probe import lineage_tape
from halfcheck.script.probe.lineages import Lineages
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.passes import TapedPass, Variant
from halfcheck.script.probe.shaking import Shake
from halfcheck.script.probe.shards import Weight
from halfcheck.script.probe.true_fp32 import in_true_fp32
from halfcheck.spec.precision import HALF, name_of
from halfcheck.tape.sites import Place
from halfcheck.tape.tape import Operator, Tape, Value

CONTEXT = 2  # lines before and after a place
SAMPLE_SIZE = 2**10  # of each pass's gradient of each weight
AS_IT_REALLY_ROUNDS = Noise("", on_true_grid=True)
Gradients = dict[str, torch.Tensor]


class PlacedReplays:
    """The passes of one step, with the operators behind their constants."""

    def __init__(self, passes: dict[TapedPass, set[Weight]], names: WeightNames, lineages: Lineages) -> None:
        self._passes, self._names, self._lineages = passes, names, lineages
        self._thread = threading.get_ident()  # replays run in another
        self._tapes: dict[TapedPass, Tape] = {}

    def survey(self) -> Survey:
        places: dict[Place, PlaceDetails] = {}
        for taped in self._passes:
            tape = self._tape(taped)
            from_weights = set(tape.weights)
            for operator in tape.operators:
                if is_from_weights := not from_weights.isdisjoint(operator.inputs):
                    from_weights.update(filter(None, operator.outputs))
                if tensor_cores.settings_for(operator, tape):
                    places.setdefault(rounding.TF32, PlaceDetails(dtypes={"tf32"}))
                if operator.site and retyping.makes_rounding_errors(operator):
                    self._add_operator(places, operator, is_from_weights)
            if tape.fp8:
                places[rounding.FP8] = PlaceDetails(dtypes=set(map(name_of, tape.fp8)))
        functions = [operator.function for taped in self._passes for operator in taped.tape.operators]
        return Survey(
            places=places,
            has_pins=any(operators.traits_of(function).pin for function in functions),
            has_free_kinks=any(taped.is_kinked for taped in self._passes),
            has_choices=any(operators.traits_of(function).stand_in is choices.chosen for function in functions),
            accumulates_in=next(filter(None, (taped.accumulates_in for taped in self._passes)), None),
        )

    def run(self, loss_weights: list[float], plan: Plan) -> tuple[Gradients, list[Gradients]]:
        """Return the sketch of the step's gradient, and a sample of the elements of each pass's."""
        totals, samples = Totals(), list[Gradients]()

        def add(shard: Shard, gradient: torch.Tensor) -> None:
            name, values = self._names[shard.weight], gradient.real.float()
            totals.add_sketch(name, values, shard.start, shard.shape.numel())
            if len(values) == shard.shape.numel():
                samples[-1][name] = (
                    samples[-1].get(name, 0) + values[:: len(values) // SAMPLE_SIZE | 1].cpu() / plan.scale
                )

        is_exact = plan.limit or (plan.alone and not plan.places)
        watch = partial(_overflow, plan.limit) if plan.limit else None
        read = partial(Shake(plan.seed, plan.shake).of, names=self._names) if plan.shake else None
        for taped, loss_weight in self._weighted(loss_weights):
            samples.append({})
            rewrite = partial(self._planned, taped, plan)
            variant = Variant(rewrite=rewrite, read=read, watch=watch, has_other_scale=plan.half is not None)
            with in_true_fp32(taped):
                errors = None if is_exact else AS_IT_REALLY_ROUNDS
                taped.replay(self._passes[taped], loss_weight * plan.scale, errors, add, variant)
        return dict(totals.over(plan.scale)), samples

    def magnitudes(self, loss_weights: list[float]) -> dict[str, LayerMagnitudes]:
        """Return the magnitudes in fp32 of what each layer has in half precision."""
        layers: dict[str, LayerMagnitudes] = defaultdict(LayerMagnitudes)

        def watch(operator: Operator, value: Value, tensor: torch.Tensor) -> None:
            if operator.site and value.dtype in HALF and value.shape and retyping.makes_rounding_errors(operator):
                layer = layers[self._layer_of(operator)]
                layer.activations.add(tensor)
                if tensor.requires_grad:
                    tensor.register_hook(layer.gradients.add)

        def add(in_half: set[Weight], shard: Shard, gradient: torch.Tensor) -> None:
            if shard.weight in in_half:  # under autocast, `watch` has seen this gradient at the weight's cast
                name = self._names[shard.weight]
                layers[name.rpartition(".")[0] or name].gradients.add(gradient)

        for taped, loss_weight in self._weighted(loss_weights):
            in_half = {each for value, leaf in taped.leaves.items() if value.dtype in HALF for each in leaf.weights}
            as_it_is = Plan(alone=False, is_pinned=True)
            variant = Variant(rewrite=partial(self._planned, taped, as_it_is), watch=watch, has_other_scale=True)
            with in_true_fp32(taped):
                taped.replay(self._passes[taped], loss_weight, None, partial(add, in_half), variant)
        return dict(layers)

    def _weighted(self, loss_weights: list[float]) -> Iterator[tuple[TapedPass, float]]:
        by_origin = dict(zip(dict.fromkeys(taped.origin for taped in self._passes), loss_weights, strict=True))
        return ((taped, by_origin[taped.origin]) for taped in self._passes if by_origin[taped.origin])

    def _tape(self, taped: TapedPass) -> Tape:
        if taped not in self._tapes:
            with in_true_fp32(taped), torch.no_grad():
                self._tapes[taped] = lineage_tape.extended(taped.tape_to_replay, self._lineages)
        return self._tapes[taped]

    def _planned(self, taped: TapedPass, plan: Plan, _: Tape) -> Tape:
        def is_listed(operator: Operator) -> bool:
            return operator.site is not None and operator.site.place in plan.places

        tape = self._tape(taped)
        if plan.half:
            tape = retyping.in_other_format(tape, plan.half)
        rewrite: Callable[..., Tape] = retyping.rounding_only_at if plan.alone else retyping.with_fp32_at
        return replace(
            rewrite(tape, is_listed),
            confirmed=tape.confirmed and plan.is_pinned,
            tf32=tape.tf32 if (rounding.TF32 in plan.places) == plan.alone else frozenset(),
            rounds_fp8=(rounding.FP8 in plan.places) == plan.alone,
        )

    def _add_operator(self, places: dict[Place, PlaceDetails], operator: Operator, is_from_weights: bool) -> None:
        assert operator.site
        place = operator.site.place
        if place not in places:
            places[place] = _with_source(place)
        places[place].is_weightless &= not is_from_weights
        places[place].dtypes.add(name_of(retyping.half_dtype_of(operator) or torch.float32))
        if operator.site.module is not None:
            places[place].modules[self._layer_of(operator)] = None

    def _layer_of(self, operator: Operator) -> str:
        module = operator.site.module if operator.site else None
        return (
            "the code outside all modules"
            if module is None
            else self._module_names.get(id(module), type(module).__name__)
        )

    @cached_property
    def _module_names(self) -> dict[int, str]:
        return self._names.of_modules(self._thread)


def _overflow(limit: float, operator: Operator, value: Value, tensor: torch.Tensor) -> None:
    if value.dtype in HALF and retyping.makes_rounding_errors(operator):
        sizes = tensor.detach().abs()
        if (is_beyond := (sizes > limit) & (sizes < MASK)).any():
            tensor.data[is_beyond] *= torch.inf


def _with_source(place: Place) -> PlaceDetails:
    numbers = range(place.line - CONTEXT, place.line + CONTEXT + 1)
    lines = {number: linecache.getline(place.file, number) for number in numbers if place.file}
    context = {number: text.rstrip() for number, text in lines.items() if text}
    return PlaceDetails(source=context.get(place.line, "").strip(), context=context, is_weightless=True)

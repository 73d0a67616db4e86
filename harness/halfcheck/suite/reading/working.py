"""The working weights and buffers of a step: the stack's own state, in the dtypes that its policy declares."""

import torch

from halfcheck.record.step import StaleWeight
from halfcheck.spec.case import Case
from halfcheck.spec.precision import DTYPES, HALF, name_of
from halfcheck.suite.reading.model import Inputs, ModelInfo
from halfcheck.suite.recording.observer import Observation, Version
from halfcheck.suite.recording.records import StepState
from halfcheck.tensors.store import TensorStore
from halfcheck.tensors.values import digest


def allowed_dtypes(case: Case, model: ModelInfo, name: str) -> list[torch.dtype]:
    """Return the dtypes in which the policy lets layers be handed this weight, the usual one first."""
    own, frozen = model.dtypes[name], name not in model.trainable
    if not own.is_floating_point:
        return [own]
    if case.policy.weights == "half" and not case.policy.keeps_in_fp32(model.owners[name]):
        as_stored = [own] if frozen and own in HALF else []
        as_listed = [torch.float32] if name in model.listed_for_fp32 else []
        return [case.dtype, *as_stored, *as_listed]
    # Every weight starts from a value that half holds, so storing a frozen one in half loses nothing.
    return [own, torch.float32, *([case.dtype] if frozen else [])]


def inputs(case: Case, model: ModelInfo, number: int, step: StepState | None = None) -> Inputs:
    """Return what step `number` starts from. Where the policy leaves a choice, the records in `step` settle it."""
    observed = _as_first_seen(step) if step else Observation()
    weights, buffers = TensorStore(model.weights.kept), dict(model.buffers)
    for name, master in model.weights.items():
        allowed, versions = allowed_dtypes(case, model, name), sorted(observed.weights.get(name, ()))
        found = next((each for each in versions if DTYPES.get(each[0]) in allowed), None)
        source = model.unmoved[name] if found and is_unmoved(model, name, found) else master
        working = _as_handed(source, found, case.dtype) if found else source.to(allowed[0])
        if working is not master:
            weights[name] = working
    for name, handed in observed.buffers.items():
        if name in buffers and handed[0] in DTYPES:
            buffers[name] = _as_handed(buffers[name], handed, case.dtype)
    fingerprints = [each for record in step.records for each in record.observed.fingerprints] if step else None
    return Inputs(number, weights, buffers, fingerprints)


def _as_first_seen(step: StepState) -> Observation:
    """Return the weights and buffers as the first rank that ran them was handed them. In a pipeline, each runs some."""
    merged = Observation()
    for record in reversed(step.records):
        merged.weights |= record.observed.weights
        merged.buffers |= record.observed.buffers
    return merged


def is_unmoved(model: ModelInfo, name: str, handed: Version) -> bool:
    """Tell whether a layer was handed the weight as it was before a dummy step."""
    return name in model.unmoved and digest(model.unmoved[name].to(DTYPES[handed[0]])) == handed[1]


class StaleWeightFinder:
    """Finds the weights that a rank's layers were handed with other values than the masters have."""

    def __init__(self, case: Case, model: ModelInfo) -> None:
        self._case = case
        self._model = model
        self._digests: dict[tuple[object, ...], int] = {}  # the ranks mostly ask for the same ones

    def __call__(self, observed: Observation) -> list[StaleWeight]:
        return [
            StaleWeight(name, handed[0], is_unmoved(self._model, name, handed))
            for name, versions in observed.weights.items()
            for handed in sorted(versions)
            if not self._is_current(name, *handed)
        ]

    def _is_current(self, name: str, dtype: str, got: int) -> bool:
        case, model = self._case, self._model
        if dtype not in DTYPES or dtype not in ("fp32", case.precision, name_of(model.dtypes[name])):
            return True  # the precision check speaks for any other dtype
        if got == self._digest_of_master(name, DTYPES[dtype]):
            return True
        # Under autocast, weights may travel rounded and be widened again.
        exempt = dtype == "fp32" and case.policy.keeps_in_fp32(model.owners[name])
        return not exempt and got == self._digest_of_master(name, case.dtype, DTYPES[dtype])

    def _digest_of_master(self, name: str, *casts: torch.dtype) -> int:
        if (name, casts) not in self._digests:
            value = self._model.weights[name].float()
            for dtype in casts:
                value = value.to(dtype)
            self._digests[name, casts] = digest(value)
        return self._digests[name, casts]


def _as_handed(value: torch.Tensor, handed: Version, half: torch.dtype) -> torch.Tensor:
    """Return the value in the observed dtype. It is rounded if it travelled in half and was widened again."""
    cast = value.to(DTYPES[handed[0]])
    if cast.dtype == half or digest(cast) == handed[1]:
        return cast
    rounded = value.to(half).to(cast.dtype)
    return rounded if digest(rounded) == handed[1] else cast


def rounded_buffers(case: Case, model: ModelInfo, observed: Observation) -> list[str]:
    """Return the float buffers that lost bits to half precision before the layers read them."""
    found = []
    for name, (dtype, got) in observed.buffers.items():
        own = model.own_buffers.get(name)
        if own is None or dtype not in DTYPES or own.dtype == case.dtype or case.dtype not in HALF:
            continue
        rounded = own.to(case.dtype)
        if got == digest(rounded.to(DTYPES[dtype])):
            lost = not torch.equal(rounded.to(own.dtype), own)
        else:  # it has changed since the start, as running statistics do
            lost = DTYPES[dtype] == case.dtype
        if lost:
            found.append(name)
    return found

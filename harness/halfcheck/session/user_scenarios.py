"""Tries a user's workload in fp32, and fits a short set of scenarios to it."""

import math
from dataclasses import dataclass, replace

import psutil
import torch

from halfcheck import loading
from halfcheck.catalog import workloads
from halfcheck.catalog.workloads import hf, user
from halfcheck.errors import BadInput
from halfcheck.judge.reference import ranges
from halfcheck.judge.reference.interface import Result
from halfcheck.judge.reference.step import Rerun
from halfcheck.spec.case import Case
from halfcheck.spec.policy import Policy
from halfcheck.spec.precision import is_finite
from halfcheck.spec.scenario import Event, Optim, Scaling, Scenario

DEFAULT_OPTIMIZER = Optim(kind="adamw", lr=1e-5, weight_decay=0.01)
DEFAULT_STEPS = 5
USUAL_SCALE = 2.0**16
ROOM = 8  # between the first step's peak and overflow: for one growth, and for later batches to differ
# Bytes for each parameter under Adam; ci/benchmarks/memory.py measures them.
JUDGE_BYTES, RANK_BYTES, PROCESS_BYTES = 52, 40, 2**29


@dataclass
class Fitted:
    scenarios: tuple[Scenario, ...]
    parameters: int
    notes: list[str]


def absolute(reference: str) -> str:
    return hf.absolute(reference) if reference.startswith(hf.PREFIX) else loading.absolute(reference)


def memory_needed(parameters: int, ranks: int) -> int:
    return parameters * (JUDGE_BYTES + RANK_BYTES * ranks) + PROCESS_BYTES * (ranks + 2)


def require_memory(parameters: int, ranks: int) -> None:
    """`ranks` counts those that keep their state in this machine's memory."""
    needed, free = memory_needed(parameters, ranks), _free_memory()
    if needed > free:
        raise BadInput(
            f"this model's {parameters / 1e6:,.0f} million parameters need about {needed / 2**30:,.1f} GiB "
            f"({JUDGE_BYTES} bytes each for the judge, {RANK_BYTES} on each of {ranks} ranks), and "
            f"{free / 2**30:.1f} GiB are free. Use fewer layers or fewer ranks"
        )


def _free_memory() -> int:
    free = psutil.virtual_memory().available
    try:
        with open("/sys/fs/cgroup/memory.max") as limit:
            return min(free, int(limit.read()))
    except (OSError, ValueError):  # no container, or one without a limit
        return free


def fit(reference: str, ranks: int, ranks_in_memory: int, seed: int, steps: int | None) -> Fitted:
    if reference.startswith(hf.PREFIX):
        require_memory(hf.parameter_count(reference.removeprefix(hf.PREFIX)), ranks_in_memory)
    optimizer, parameters, dropouts = _read(reference)
    require_memory(parameters, ranks_in_memory)
    plain = Scenario("model_plain", "your model, trained plainly", optimizer, reference, steps or DEFAULT_STEPS)
    model, first = _try(Case(plain, "", "fp32", Policy(), ranks, seed))
    safe = min(replace(ranges.peaks(model, 1), forward=0).safe_scale(torch.float16), 2.0**30)
    edge = 2.0 ** math.floor(math.log2(safe)) if safe >= 1 else 1.0
    scaling = Scaling(initial=max(1.0, min(USUAL_SCALE, edge / ROOM)))
    plain = replace(plain, scaling=scaling, unused_parameters=len(first.gradients) < len(model.trainable))
    norm = math.hypot(*(gradient.norm().item() for gradient in first.gradients.values()))
    # `edge` holds for any framework, so it is cautious. At `too_high` some layer's gradient is sure to overflow.
    rooms = [layer.headroom_bits for layer in ranges.layers(model, 1, 1.0) if layer.headroom_bits is not None]
    too_high = max(2.0 ** math.ceil(min(rooms, default=0) + 0.5), 2 * edge)
    scenarios = (
        replace(plain, subject="plain"),
        replace(plain, name="model_accumulate", about="your model, over two micro-batches", steps=2, accumulation=2,
                subject="accumulation"),
        replace(plain, name="model_clip", about="your model, clipped by norm", steps=2, clip_norm=norm / 4),
        replace(plain, name="model_growth", about="your model while the scale grows", steps=2,
                scaling=replace(scaling, interval=1), requires=("scaler",)),
        replace(plain, name="model_inf", about="your model with an infinite loss", steps=3, events=(Event(2, "inf"),)),
        replace(plain, name="model_overflow", about="your model from a scale that is too high", subject="backoff",
                steps=round(math.log2(too_high / edge)) + 1, scaling=Scaling(initial=too_high), requires=("scaler",)),
    )  # fmt: skip
    notes = [
        f"{parameters:,} parameters, {optimizer.kind} at lr {optimizer.lr:g}, fp16 loss scale {scaling.initial:g}, "
        f"about {memory_needed(parameters, ranks_in_memory) / 2**30:.1f} GiB of memory",
        f"dropout is off ({dropouts} settings changed) and so is TF32: the judge could not repeat either",
    ]
    return Fitted(scenarios, parameters, notes)


def _read(reference: str) -> tuple[Optim, int, int]:
    workload = user.load(reference)
    model = workload.model
    if not any(value.requires_grad for value in model.parameters()):
        raise BadInput(f"{reference}: the model has no trainable parameter")
    optimizer = DEFAULT_OPTIMIZER if workload.optimizer is None else user.read_optimizer(workload.optimizer, model)
    with loading.blaming(f"{reference}: counting the model's parameters"):
        return optimizer, sum(value.numel() for value in model.parameters()), user.disable_dropout(model)


def _try(case: Case) -> tuple[Rerun, Result]:
    """One fp32 step, twice over: every rank and the judge must get the same from the same seed."""
    name = case.scenario.workload
    with loading.blaming(f"{name}: reading its batches"):
        task, data = workloads.build(case)
    if not data.batches:
        raise BadInput(f"{name} gave no batches. An iterator has to be made anew by each call of the function")
    with loading.blaming(f"{name}: calling loss(model, batch)"):
        loss = task.loss_of(data.batches[0])
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.requires_grad:
        got = f"a tensor of shape {[*loss.shape]}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
        raise BadInput(f"{name}: loss(model, batch) gave {got}; it must give a scalar tensor with a gradient")
    del task, data, loss
    with loading.blaming(f"{name}: one step in fp32"):
        first = Rerun(case, *workloads.build(case)).run(1)
        model = Rerun(case, *workloads.build(case))
        torch.manual_seed(case.seed + 1)
        second = model.run(1)
    if not all(is_finite(gradient) for gradient in first.gradients.values()):
        raise BadInput(f"{name}: the gradient is not finite even in fp32, so there is nothing to compare with")
    if first.loss != second.loss:
        raise BadInput(
            f"{name} gave the loss {first.loss:.9g}, then {second.loss:.9g} for the same step. Take randomness out of "
            "its forward pass (use nn.Dropout, which is switched off), and seed any generator of your own"
        )
    return model, first

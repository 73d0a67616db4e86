"""Tries a user's workload in fp32, in the workload's process, to reject it early or to fit scenarios to it."""

import gc
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from halfcheck import loading
from halfcheck.errors import BadInput, NoReference
from halfcheck.judge.checks.kernels import latent_mismatches
from halfcheck.record.kernels import BackwardTrial
from halfcheck.replay import kernels, noise
from halfcheck.replay.interface import Result
from halfcheck.replay.kernel_trials import place_of_backward
from halfcheck.replay.step import TapedStep
from halfcheck.spec.case import Case
from halfcheck.spec.policy import Policy
from halfcheck.spec.precision import HALF, name_of
from halfcheck.spec.scenario import Optim, Scenario
from halfcheck.suite.adapter.batches import unpack
from halfcheck.suite.catalog import memory, user_scenarios
from halfcheck.suite.catalog.workloads import MOST_USER_BATCHES, hf, hooks, user
from halfcheck.suite.reading.model import Inputs
from halfcheck.suite.references import TapedReferences
from halfcheck.tape import randomness
from halfcheck.tape.functions import name_of_kernel
from halfcheck.tensors import tf32
from halfcheck.tensors.store import TensorStore
from halfcheck.torch_internals import tree_map_only


@dataclass
class Fitted:
    """The scenarios that suit a user's workload, and what the trial found out about it."""

    scenarios: tuple[Scenario, ...]
    size: memory.Size
    notes: list[str]
    not_tested: list[str]
    backward_trials: list[BackwardTrial]


def fit(reference: str, device: str, ranks: int, ranks_in_memory: int, seed: int, steps: int | None) -> Fitted:
    name = reference.removeprefix(hf.PREFIX)
    from_hf = reference.startswith(hf.PREFIX)
    shrunk = from_hf and name.startswith(hf.SHRUNK)
    if from_hf:
        outline = memory.Size.of(hf.on_meta(name))
        try:
            memory.require_room(outline, ranks_in_memory, can_shrink=not shrunk)
        except BadInput as error:
            if not shrunk:
                raise
            failed = "--shrink could not make this architecture small enough, so lower the sizes in its config.json"
            raise BadInput(f"{failed}: {error}") from None
    optimizer, kind, size, notes, not_tested = _read(reference, device)
    memory.require_room(size, ranks_in_memory, can_shrink=from_hf and not shrunk)
    if shrunk:
        notes.insert(0, hf.what_was_shrunk(name))
        not_tested.append("the model's own size and weights, and so the loss scales at which it overflows")
    gc.collect()
    plain = user_scenarios.plain(reference, optimizer, steps)
    case = Case(replace(plain, steps=MOST_USER_BATCHES), "", "fp32", Policy(), ranks, seed)
    try:
        scenarios, gaps, trials = _try(plain, case, device)
    except NoReference as error:
        moved = ", with its model and batches moved to the GPU (--device cpu leaves them)" if device == "cuda" else ""
        with loading.blaming(f"{reference}: one step in fp32{moved}"):
            raise error.__cause__ or BadInput(f"{reference} cannot be judged: {error}") from None
    summary = (
        f"{size.trainable + size.frozen:,} parameters, {kind} at lr {optimizer.lr:g}, "
        f"fp16 loss scale {scenarios[0].scaling.initial:g}, about {size.memory(ranks_in_memory) / memory.GIB:.1f} GiB "
        f"of memory and {size.files / memory.GIB:.1f} of temporary files"
    )
    not_tested += [*kernels.not_judged(), *gaps]
    return Fitted(scenarios, size, [summary, *notes, *latent_mismatches(trials)], not_tested, trials)


def _read(reference: str, device: str) -> tuple[Optim, str, memory.Size, list[str], list[str]]:
    """Return the workload's optimizer and its name, its size, notes, and what will not be tested."""
    workload = user.load(reference)
    model = workload.model
    own = workload.optimizer
    if not any(value.requires_grad for value in model.parameters()):
        raise BadInput(f"{reference}: the model has no trainable parameter")
    optimizer = user_scenarios.DEFAULT_OPTIMIZER if own is None else user.read_optimizer(own, model)
    sizes: Counter[tuple[torch.dtype, bool]] = Counter()
    with loading.blaming(f"{reference}: counting the model's parameters"):
        for value in model.parameters():
            sizes[value.dtype, value.requires_grad] += value.numel()
    notes = [
        f"{count:,} {'trainable' if trainable else 'frozen'} parameters arrive in {name_of(dtype)}, "
        + ("and each stack gets them so" if dtype in HALF else "and are cast to fp32")
        for (dtype, trainable), count in sizes.items()
        if dtype in (*HALF, torch.float64)
    ]
    if reference.startswith(hf.PREFIX) and (stored := hf.stored_dtype(reference.removeprefix(hf.PREFIX))) in HALF:
        notes.append(f"the {name_of(stored)} checkpoint is loaded in fp32; a workload function can keep it as it is")
    groups = own.param_groups if own else []
    not_tested = []
    if groups and (set_to := float(groups[0]["lr"])) != optimizer.lr:
        notes.append(f"its rate stands at {set_to:g}; the run uses {optimizer.lr:g}, which the optimizer was given")
    rates = optimizer.split([name for name, value in model.named_parameters() if value.requires_grad])
    if still := [name for settings, names in rates if not settings.lr for name in names]:
        not_tested.append(f"the update of {len(still)} tensors whose group has a rate of 0, such as {still[0]}")
    if any("initial_lr" in group for group in groups):
        not_tested.append("the workload's own scheduler: its rates are held fixed")
    if own and any(own.state.values()):
        not_tested.append("the state that the workload's optimizer arrives with: each case starts a new one")
    if device == "cuda" and any(map(randomness.drops_inside, model.modules())):
        not_tested.append(randomness.OTHER_RECURRENT_KERNEL)
    if tf32.PRODUCTS in tf32.allowed_on_gpus():
        not_tested.append("TF32, which the workload allows: the suite turns it off, and `halfcheck run` judges it")
    kind = type(own).__name__ if optimizer.kind == "other" else optimizer.kind
    size = memory.Size.of(workload, has_twin=optimizer.kind == "other")
    return optimizer, kind, size, notes, not_tested


def _try(plain: Scenario, case: Case, device: str) -> tuple[tuple[Scenario, ...], list[str], list[BackwardTrial]]:
    """Return the scenarios that suit the workload, what they will leave untested, and the trials of its kernels."""
    by_autograd = _by_autograd(case, device)
    gc.collect()  # so that two copies of the model are never held
    references, inputs = _build(case, device)
    with hooks.uncalled(references.plain.model) as uncalled:
        step = references.at(inputs)
    first = step.run()
    if not first.gradients:
        raise BadInput(f"{plain.workload}: loss(model, batch) gave a tensor that no trainable weight has a part in")
    if not first.finite:
        raise BadInput(
            f"{plain.workload}: the gradient is not finite even in fp32, so there is nothing to compare with"
        )
    _require_repeatable(plain.workload, by_autograd, step, first)
    rooms = [layer.headroom_bits for layer in step.layers(1.0) if layer.headroom_bits is not None]
    scales = user_scenarios.Scales.of(replace(step.peaks(), forward=0).safe_scale(torch.float16), min(rooms, default=0))
    norm = math.hypot(*(gradient.norm().item() for gradient in first.gradients.values()))
    if plain.optimizer.kind == "other":  # an optimizer that cannot take a step is bad input
        rates = [settings.lr for settings, _ in plain.optimizer.split(references.describe().trainable)]
        references.update(inputs.weights, first.gradients, rates)
    scenarios = user_scenarios.around(_with_model_loss(plain, references), scales, norm)
    turns = max(scenario.steps * scenario.accumulation for scenario in scenarios)
    idle = len(first.gradients) < len(step.trainable) or _has_idle_layers(references, inputs, turns)
    trials = list(_backward_trials(step))
    unknown = sorted({trial.name for trial in trials if trial.outcome == "unknown"})
    gaps = [f"whether the backward pass of the workload's own {name} is right" for name in unknown]
    if uncalled:
        gaps.append(f"the LightningModule's own hooks, which never run here: {', '.join(sorted(uncalled))}")
    return tuple(replace(scenario, unused_parameters=idle) for scenario in scenarios), gaps, trials


def _backward_trials(step: TapedStep) -> Iterator[BackwardTrial]:
    """The true gradient takes the workload's own backward passes as they are, so they are tried on their own."""
    for operator, result in step.backward_trials():
        place = place_of_backward(operator.function) or "an unknown line"
        yield BackwardTrial(name_of_kernel(operator.function), place, result.outcome, result.position + 1, result.error)


def _with_model_loss(plain: Scenario, references: TapedReferences) -> Scenario:
    """Note if the loss is just what a model of transformers returns, so that a Trainer can be handed that model."""
    task = references.plain.task
    batch = references.plain.data(1, 0)[0]
    data = unpack(tree_map_only(torch.Tensor, lambda x: x.to(references.plain.device), batch["data"]))
    if not hf.computes_loss(task.model, data, task.loss_of):
        return plain
    return replace(plain, model_loss=True, options=tuple(hf.traits(task.model, data).items()))


def _build(case: Case, device: str) -> tuple[TapedReferences, Inputs]:
    name = case.scenario.workload
    with loading.blaming(f"{name}: reading its batches"):
        references = TapedReferences(case, device)
    if not references.plain.data.batches:
        raise BadInput(f"{name} gave no batches. An iterator has to be made anew by each call of the function")
    model = references.describe()
    weights = TensorStore(model.weights.kept)
    weights.update((key, model.weights[key].float()) for key, dtype in model.dtypes.items() if dtype in HALF)
    buffers = {key: x.float() if x.dtype in HALF else x for key, x in model.buffers.items()}
    return references, Inputs(1, weights, buffers)


def _by_autograd(case: Case, device: str) -> tuple[float, TensorStore] | BadInput:
    """Return the loss and the gradient of a copy of the workload, or the error, which a replay may tell better."""
    references, inputs = _build(case, device)
    try:
        with loading.blaming(f"{case.scenario.workload}: one step in fp32"):
            return references.plain.fp32_step(inputs)
    except BadInput as error:
        return BadInput(str(error))


def _require_repeatable(
    name: str, by_autograd: tuple[float, TensorStore] | BadInput, step: TapedStep, replayed: Result
) -> None:
    """Compare the replay with plain autograd on another copy of the workload, which must agree in fp32."""
    if any(each and each.dtype in HALF for operator in step.tapes[0][0].operators for each in operator.outputs):
        return  # the model casts to half itself, so it has no fp32 pass to compare with
    if isinstance(by_autograd, BadInput):
        raise by_autograd
    loss, gradients = by_autograd
    if not math.isclose(loss, replayed.loss, rel_tol=noise.unit(torch.float32), abs_tol=noise.unit(torch.float32) ** 2):
        raise BadInput(
            f"{name} gave the loss {replayed.loss:.9g}, then {loss:.9g} for the same step. Draw random numbers from "
            "the global generators of torch, numpy or random, or from one that a layer or the loss holds"
        )
    errors = {
        key: (gradients.get(key, torch.zeros(())).cpu() - replayed.gradients.get(key, 0)).norm().item()
        for key in step.trainable
    }
    norm = math.hypot(*(gradient.norm().item() for gradient in gradients.values()))
    if not math.hypot(*errors.values()) <= noise.unit(torch.float32) * norm:
        raise BadInput(
            f"{name} cannot be judged: a replay of its forward pass does not give the gradient of "
            f"{max(errors, key=errors.__getitem__)}. If a module's backward hook changes that gradient, use a tensor "
            "hook or an autograd.Function; if the backward pass draws random numbers, draw them in the forward pass"
        )


def _has_idle_layers(references: TapedReferences, inputs: Inputs, turns: int) -> bool:
    """Tell whether some micro-batch may leave a trainable weight without a gradient, which DDP has to be told."""
    trainable = {name for name, value in references.plain.model.named_parameters() if value.requires_grad}
    for turn in range(1, turns + 1):
        for (tape,) in references.plain.tape(replace(inputs, step=turn)):
            used = {name for value, name in tape.weights.items() if tape.uses[value]}
            # Routing can leave an expert idle at any time. DDP cannot look for that under reentrant checkpointing.
            if trainable - used or (tape.chooses and not tape.reentrant):
                return True
    return False

"""Gives the judge a reference for each step of a case, from tapes of plain PyTorch."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import nn

from halfcheck import torch_internals
from halfcheck.errors import Unavailable
from halfcheck.optimizers import rule_for
from halfcheck.optimizers.rounding import Arithmetic
from halfcheck.optimizers.twin import Twin, TwinWeight
from halfcheck.processes import devices
from halfcheck.processes.worker import RemoteObject
from halfcheck.replay.interface import Tensors
from halfcheck.replay.noise import Noise
from halfcheck.replay.step import TapedStep, Tapes
from halfcheck.spec.case import Case
from halfcheck.spec.policy import Policy
from halfcheck.spec.precision import FP8_FORWARD, roundoff
from halfcheck.suite.adapter import optimizers
from halfcheck.suite.catalog import workloads
from halfcheck.suite.catalog.workloads import exact, hf
from halfcheck.suite.plain import PlainRun
from halfcheck.suite.reading import working
from halfcheck.suite.reading.model import Inputs, ModelInfo
from halfcheck.tape.tape import flat
from halfcheck.tensors.store import TensorStore

MATRIX_LAYERS = (nn.Linear, torch_internals.ConvolutionBase)


class RemoteStep(TapedStep, RemoteObject):
    """Tapes hold the workload's own functions, so they stay in the process that made them."""


class TapedReferences(RemoteObject):
    """The source of all fp32 references for one case."""

    def __init__(self, case: Case, device: str) -> None:
        self._case, self._device = case, device
        self.plain = PlainRun(case, devices.enter(device, 0))
        if (multiple := case.policy.fp8_multiple) and not self.plain.fp8_layers:
            raise Unavailable(
                f"nothing would run in fp8: the model has no nn.Linear whose sizes are multiples of {multiple}"
            )
        self._trainable = [name for name, value in self.plain.model.named_parameters() if value.requires_grad]
        self._twin = Twin(self._build_optimizer)
        self._twin_before: dict[int, Twin] = {}  # by step, for a resumed run to go back to

    def describe(self) -> ModelInfo:
        """Return the model as it is before training."""
        model, built_in = self.plain.model, workloads.is_built_in(self._case.scenario)
        weights = TensorStore()
        weights.update((name, value.detach()) for name, value in model.named_parameters())
        buffers = {name: value.cpu() for name, value in model.named_buffers(remove_duplicate=False)}
        first = {id(value): name for name, value in model.named_parameters()}
        # A user's model may keep some layers in fp32 on purpose.
        ours = built_in and not self._case.scenario.model_loss
        half = frozenset(name for name, each in model.named_modules() if ours and isinstance(each, MATRIX_LAYERS))
        return ModelInfo(
            weights=weights,
            buffers=buffers,
            dtypes={name: value.dtype for name, value in weights.kept.items()},
            own_buffers=buffers,
            trainable=self._trainable,
            owners={name: type(model.get_submodule(name.rpartition(".")[0])).__name__ for name in weights},
            half_layers=half,
            fp8_layers=self.plain.fp8_layers,
            built_in=built_in,
            listed_for_fp32=hf.listed_for_fp32(model, self._case.dtype),
            tied={
                name: first[id(x)] for name, x in model.named_parameters(remove_duplicate=False) if name not in weights
            },
            exact=exact.is_exact(self._case),
        )

    def at(self, inputs: Inputs) -> TapedStep:
        """Return the reference for a step that starts from these inputs."""

        def retape(weights: TensorStore) -> Tapes:
            return self._tape(replace(inputs, weights=self._shaken_in_fp8(inputs.weights, weights), fingerprints=[]))

        tapes = self._tape(inputs)
        may_choose_otherwise = any(tape.chooses and not tape.confirmed for tape in flat(tapes))
        return RemoteStep(
            tapes,
            inputs.weights,
            set(self._trainable),
            self._case.dtype,
            retape=retape if may_choose_otherwise else None,
            device=self.plain.device,
        )

    def update(
        self, masters: TensorStore, gradients: TensorStore, lrs: list[float], step: int = 0
    ) -> dict[str, TwinWeight]:
        """Take the next step of the case's optimizer in plain PyTorch. The twin keeps its state between calls."""
        scenario = self._case.scenario
        if scenario.save_after is not None and workloads.is_built_in(scenario):
            self._twin_before[step] = self._twin.copy()
        return self._twin.step({name: masters[name].to(self.plain.device) for name in self._trainable}, gradients, lrs)

    def resumed(self, after: int) -> "TapedReferences":
        """Return the references for the run that loads the checkpoint, and is judged after this step."""
        other = TapedReferences(self._case.resumed, self._device)
        if self._case.scenario.load == "weights":  # the optimizer is as the first run had it at its start
            after = 0
        later = (twin for step, twin in self._twin_before.items() if step > after)
        other._twin = next(later, self._twin).copy()
        return other

    def _build_optimizer(self, parameters: Tensors) -> torch.optim.Optimizer:
        return optimizers.build(self._case.scenario.optimizer, parameters, self.plain.task.user_optimizer)

    def _shaken_in_fp8(self, weights: TensorStore, shaken: TensorStore) -> TensorStore:
        """Enlarge the errors in the weights of fp8 layers, from those of the case's precision to those of fp8."""
        factor = roundoff(FP8_FORWARD) / roundoff(self._case.dtype)
        enlarged = TensorStore()
        for name in weights:
            layer, _, key = name.rpartition(".")
            if layer in self.plain.fp8_layers and key == "weight":
                enlarged[name] = weights[name] + factor * (shaken[name] - weights[name])
        return shaken | enlarged

    def _tape(self, inputs: Inputs) -> Tapes:
        tapes = self.plain.tape(inputs)
        for tape in flat(tapes):
            tape.confirmed = inputs.fingerprints is None or tape.fingerprint in inputs.fingerprints
        return tapes

    def curve(self, run: int | None) -> np.ndarray:
        """Return the losses of a free run in fp32, or of the noisy run with this number."""
        # Strategies that compute alike share their curves.
        own = self._case.policy
        noisy = Policy(weights=own.weights, masters=own.masters, rounding=own.rounding, fp8_multiple=own.fp8_multiple)
        policy = Policy() if run is None else noisy
        return _curve(replace(self._case, strategy="", policy=policy, same_as=None), self._device, run)


@lru_cache(maxsize=64)
def _curve(case: Case, device: str, run: int | None) -> np.ndarray:
    references = TapedReferences(case, device)
    model, losses = references.describe(), []
    masters = {name: model.weights[name].clone() for name in model.trainable}
    model = replace(model, weights=model.weights | TensorStore(masters))
    rules = {name: rule_for(settings) for settings, names in case.scenario.optimizer.split(masters) for name in names}
    states: dict[str, Tensors] = {name: {} for name in masters}
    draws = torch.Generator().manual_seed(run or 0) if case.policy.rounding == "stochastic" else None
    for step in range(1, case.scenario.steps + 1):
        if run is None:
            loss, gradients = references.plain.fp32_step(Inputs(step, model.weights, model.buffers))
        else:
            reference = references.at(working.inputs(case, model, step))
            result = reference.run(Noise(f"{case.seed} drift {run} {step}"), case.scenario.scaling.initial)
            loss, gradients = result.loss, result.gradients
        for name, gradient in gradients.items():
            descent = -gradient if rules[name].settings.maximize else gradient
            rules[name].step(masters[name], descent.cpu(), states[name], step)
            for value in () if case.policy.masters else (masters[name], *states[name].values()):
                value.copy_(_stored(value, case, draws if value is masters[name] else None))
        losses.append(loss)
    return np.array(losses)


def _stored(value: torch.Tensor, case: Case, draws: torch.Generator | None) -> torch.Tensor:
    """Return the value as a stack without masters would keep it: rounded to nearest or, with `draws`, at random."""
    if draws:
        spacing = torch.from_numpy(Arithmetic(case.dtype).spacing(value.numpy()))
        value = value + spacing * (torch.rand(value.shape, generator=draws) - 1 / 2)
    return value.to(case.dtype)

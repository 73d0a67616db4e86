"""Runs a user's config on the DeepSpeed engine."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halfcheck import BadInput, Job, Optim, Policy, Scenario
from halfcheck_strategies.deepspeed.adapters import DeepSpeed
from halfcheck_strategies.deepspeed.config import filling, fitting
from halfcheck_strategies.deepspeed.config.changes import Changes
from halfcheck_strategies.deepspeed.config.reading import Flat, nest, section
from halfcheck_strategies.deepspeed.config.settings import Settings
from halfcheck_strategies.deepspeed.startup import deepspeed

PROBE = Scenario("probe", "stands in while the file is validated", Optim(kind="adamw", lr=1e-3))


class FromFile(DeepSpeed):
    """Drives a DeepSpeed engine with a user's config file, changed only where a scenario needs that."""

    def __init__(self, path: str) -> None:
        self._path = path
        with self._naming_the_file():
            file = Settings(Path(path), deepspeed.runtime.constants.GRADIENT_CLIPPING_DEFAULT)
            self._file = file
            super().__init__(file.stage, offload=file.offload, autocast=file.autocast)
            self.precisions = file.precisions
            for precision in self.precisions:
                probe = self._fit(PROBE, precision, ranks=1)
                assert probe
                _validate(self._fill(probe, precision, ranks=1) | file.taken_out)
        self._changes = Changes(file.flat)

    def policy(self, precision: str) -> Policy:
        file = self._file
        policy = self.engine_policy(precision)
        features = policy.features
        if file.optimizer or file.offload:
            features |= {"own_adam"}
        # On a CPU, FusedAdam is CPUAdam's kernel, whose running product of betas a restart rebuilds by pow.
        fused = bool(file.optimizer and file.optimizer["kernel"] == "own")
        bitwise = policy.bitwise_resume and not self.offload and not fused
        if precision == "fp32":
            return Policy(bitwise_resume=bitwise, features=features - {"half_init"})
        if precision == "bf16" and file.flat.get("bf16.check_grad_overflow") is False:
            policy = replace(policy, skips_without_scaler=False)
        return replace(policy, bitwise_resume=bitwise, features=features)

    def policy_in(self, scenario: Scenario, precision: str) -> Policy:
        casts_buffers = "data_types.buffer_dtype" in self._file.flat
        return self.policy(precision) if casts_buffers else super().policy_in(scenario, precision)

    def scenarios(self) -> Sequence[Scenario]:
        return ()  # they would change the file's settings

    def adapt(self, scenario: Scenario, precision: str, ranks: int) -> Scenario | None:
        with self._naming_the_file():
            fitted = self._fit(scenario, precision, ranks)
            if fitted and not fitted.wide:  # the wide grid overrides what its quick part does
                self._changes.add(scenario, fitted, self._fill(fitted, precision, ranks))
        return fitted

    def notes(self) -> list[str]:
        file = self._file
        if file.optimizer:
            own = "DeepSpeedCPUAdam" if self.offload else "FusedAdam"
            kernel = own if file.optimizer["kernel"] == "own" else "torch.optim"
            optimizer = f"the file's optimizer ({file.optimizer['kind']}, by {kernel}) in place of each scenario's"
        elif file.needs_cpu_adam:
            optimizer = "DeepSpeedCPUAdam in place of each scenario's optimizer, as offload requires"
        else:
            optimizer = "each scenario's optimizer"
        lines = [f"{Path(self._path).name}: stage {self.stage}, {' and '.join(self.precisions)}, {optimizer}"]
        if "gradient_clipping" not in file.flat and file.clipping:
            lines.append(f"gradient_clipping is not set, so DeepSpeed clips at {file.clipping:g}")
        if self.autocast and "fp16" in self.precisions:
            lines.append("torch_autocast's scaler has no keys, so each scenario sets its scale and window")
        return lines + file.notes + self._changes.lines()

    def config(self, job: Job) -> dict[str, Any]:
        hidden = filling.hidden_size(job.scenario, job.model())
        return nest(filling.fill(self._file, job.scenario, job.precision, job.world_size, hidden))

    def initialize(self, job: Job, model: nn.Module, config: dict[str, Any]) -> Any:
        if self._file.optimizer:
            self.prepare(job.scenario, job.device.type)
            given: dict[str, Any] = {"model_parameters": self._groups(job.scenario.optimizer)}
        else:
            given = {"optimizer": self.optimizer(job, self.parameters)}
        if job.scenario.schedule and not self._file.scheduler:
            given["lr_scheduler"] = job.scheduler
        return deepspeed.initialize(model=model, config=config, **given)[0]

    def _groups(self, optimizer: Optim) -> list[dict[str, Any]]:
        """Return the groups with only what differs between them, so that DeepSpeed takes the rest from the file."""
        common = optimizer.arguments()
        return [
            {key: value for key, value in group.items() if key == "params" or value != common[key]}
            for group in optimizer.param_groups(self.parameters)
        ]

    def _fit(self, scenario: Scenario, precision: str, ranks: int) -> Scenario | None:
        rates = partial(self._rates, precision=precision, ranks=ranks)
        return fitting.fit(self._file, scenario, self.policy(precision), ranks, rates)

    def _fill(self, scenario: Scenario, precision: str, ranks: int) -> Flat:
        return filling.fill(self._file, scenario, precision, ranks, filling.BUILT_IN_HIDDEN)

    def _rates(self, scenario: Scenario, precision: str, ranks: int) -> list[float]:
        """Run the file's scheduler on a dummy optimizer, and return its rate before the first step and after each."""
        name = str(self._file.scheduler)
        params = nest(section(self._fill(scenario, precision, ranks), "scheduler.params"))
        kind = getattr(deepspeed.runtime.lr_schedules, name, getattr(torch.optim.lr_scheduler, name, None))
        if not hasattr(kind, "step"):
            known = ", ".join(deepspeed.runtime.lr_schedules.VALID_LR_SCHEDULES)
            raise BadInput(f'scheduler.type is "{name}"; DeepSpeed has {known}')
        assert kind
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=scenario.optimizer.lr)
        with _rejecting(f"scheduler.params do not suit {name}"):
            scheduler = kind(optimizer, **params)
            rates = [float(optimizer.param_groups[0]["lr"])]
            for _ in range(scenario.steps):
                optimizer.step()
                scheduler.step()
                rates.append(float(optimizer.param_groups[0]["lr"]))
        return rates

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except BadInput as error:
            raise BadInput(f"{self._path}: {error}") from None


def _validate(flat: Flat) -> None:
    """Have DeepSpeed check a config, and raise `BadInput` if it objects."""
    with _rejecting(f"DeepSpeed {deepspeed.__version__} rejects it"):
        try:
            deepspeed.DeepSpeedConfig(nest(flat))
        except ValueError as error:
            if not hasattr(error, "errors"):
                raise
            raise ValueError("; ".join(_pydantic_problem(flat, each) for each in error.errors())) from None


def _pydantic_problem(flat: Flat, problem: dict[str, Any]) -> str:
    """Word one of pydantic's errors with the full key, since pydantic leaves out the section."""
    short = ".".join(map(str, problem["loc"]))
    key = next((key for key in flat if short and f".{short}." in f".{key}."), short)
    message = "there is no such key" if problem["type"] == "extra_forbidden" else problem["msg"]
    return f"{key}: {message}" if key else message


@contextmanager
def _rejecting(what: str) -> Iterator[None]:
    """Turn DeepSpeed's errors into `BadInput`, and silence its warnings, which would come for each scenario."""
    logger = deepspeed.utils.logger
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    except Exception as error:
        raise BadInput(f"{what}: {error}") from None
    finally:
        logger.setLevel(level)

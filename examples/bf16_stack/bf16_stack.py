"""A halfcheck adapter for bf16 autocast under DDP. Put your framework's calls in place of torch's."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from halfcheck import Job, Policy, State, StepStrategy


class Bf16Stack(StepStrategy):
    precisions = ("bf16",)

    def policy(self, precision: str) -> Policy:
        return Policy(weights="fp32", features=frozenset({"clip_norm"}))

    def warm_up(self, device: str) -> None:
        import torch._dynamo  # noqa: F401  # every rank's optimizer would import it otherwise

    def setup(self, job: Job) -> None:
        self.model = DistributedDataParallel(job.model(), find_unused_parameters=job.scenario.unused_parameters)
        self.parameters = job.parameters(self.model)
        self.optimizer = job.optimizer(self.parameters)

    def step(self, batches: list[Any]) -> None:
        for batch in batches:
            with torch.autocast(self.job.device.type, self.job.dtype):
                loss = self.model(batch)
            (loss / len(batches)).backward()
        if limit := self.job.scenario.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.parameters.values(), limit)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self) -> State:
        return State.of(self.parameters, self.optimizer)

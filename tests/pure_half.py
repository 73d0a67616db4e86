"""Correct strategies without masters: the optimizer updates the half weights themselves."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from halfcheck import State
from halfcheck_strategies.native import NativeAmp


class Pure(NativeAmp):
    precisions = ("bf16",)

    def policy(self, precision):
        return replace(super().policy(precision), weights="half", masters=False)

    def wrap(self, job):
        job.model().to(job.dtype)
        return super().wrap(job)

    def forward(self, batch):
        return self.model(self.job.to_half(batch))


class InFp32(Pure):
    """Each step is computed in fp32, with fp32 moments, and `store` rounds its result."""

    def setup(self, job):
        super().setup(job)
        self.draws = torch.Generator().manual_seed(0)
        self.wide = {name: weight.detach().float() for name, weight in self.parameters.items()}
        self.optimizer = job.optimizer(self.wide)
        self.scheduler = job.scheduler(self.optimizer)

    def step(self, batches):
        self.backward(batches)
        self.clip()
        for name, weight in self.parameters.items():
            self.wide[name].copy_(weight.data).grad = None if weight.grad is None else weight.grad.float()
        self.optimizer.step()
        for name, weight in self.parameters.items():
            weight.data.copy_(self.store(self.wide[name]))
        self.model.zero_grad()
        if self.scheduler:
            self.scheduler.step()

    def store(self, weight):
        return weight.bfloat16()

    def state(self):
        return replace(State.of(self.wide, self.optimizer, **self.reported()), masters=self.parameters)


class Stochastic(InFp32):
    def policy(self, precision):
        return replace(super().policy(precision), rounding="stochastic")

    def parts(self):
        draws = SimpleNamespace(state_dict=self.draws.get_state, load_state_dict=self.draws.set_state)
        return super().parts() | {"draws": draws}

    def store(self, weight):
        bits = weight.data.view(torch.int32)
        noise = torch.randint(2**16, bits.shape, generator=self.draws, dtype=torch.int32).to(bits.device)
        return ((bits + noise) & -65536).view(torch.float32).bfloat16()


class Kahan(InFp32):
    def store(self, weight):
        if not (state := self.optimizer.state[weight]):
            return super().store(weight)
        exact = weight.data + state.get("compensation", 0)
        state["compensation"] = exact - exact.bfloat16()
        return exact.bfloat16()

"""The interface that adapters implement. A strategy trains and records; it never asserts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from halfcheck.spec.factors import FactorValue
from halfcheck.spec.policy import Policy
from halfcheck.spec.scenario import Scenario
from halfcheck.suite.adapter.job import Job
from halfcheck.suite.recording.state import State


class Strategy(ABC):
    """A way to train. Subclass this where the framework owns the loop, and `StepStrategy` elsewhere."""

    precisions: tuple[str, ...] = ("fp16", "bf16")
    packages: tuple[str, ...] = ()
    """Distributions whose versions go into the header and the report."""
    cpu_shims: tuple[str, ...] = ()
    """What the adapter changes to run on a CPU, a phrase each."""
    same_as: str | None = None
    """A registered strategy whose known issues hold for this one too."""
    rank_multiple: int = 1
    """The number of ranks has to be a multiple of this, as for a pipeline of so many stages."""

    @abstractmethod
    def policy(self, precision: str) -> Policy:
        """Return what the strategy promises in this precision."""

    @abstractmethod
    def train(self, job: Job) -> None:
        """Run on one rank. Call `job.record` before the first optimizer step and after each one."""

    def policy_in(self, scenario: Scenario, precision: str) -> Policy:
        """Return the promises for one scenario, where a setting of that scenario changes them."""
        return self.policy(precision)

    def scenarios(self) -> Sequence[Scenario]:
        """Return scenarios of this framework's own, which run beside the built-in ones."""
        return ()

    def factor_values(self) -> Sequence[FactorValue]:
        """Return this framework's own settings and ways of calling, which --pairs combines with all other values."""
        return ()

    def refuses(self, scenario: Scenario, precision: str) -> str | None:
        """Say why the framework itself rejects this combination, if it does. The case is then not collected."""
        return None

    def adapt(self, scenario: Scenario, precision: str, ranks: int) -> Scenario | None:
        """Return the scenario as a strategy with settings of its own will really run it, or None to drop it."""
        return scenario

    def notes(self) -> list[str]:
        """Return lines for the header. They are asked for after every scenario was adapted."""
        return []

    def warm_up(self, device: str) -> None:  # noqa: B027
        """Import what `train` would import late. Runs once, in the process that ranks are forked from."""

    def prepare(self, scenario: Scenario, device: str) -> None:  # noqa: B027
        """Build what the scenario needs, outside its time limit, or raise `Unavailable`. Runs before each case."""


class StepStrategy(Strategy):
    """Supplies the loop for a framework that is driven one step at a time."""

    job: Job

    @abstractmethod
    def setup(self, job: Job) -> None:
        """Build the model, the optimizer and whatever wraps them."""

    @abstractmethod
    def step(self, batches: list[Any]) -> None:
        """Take one optimizer step on the mean gradient of these micro-batches over all ranks."""

    @abstractmethod
    def state(self) -> State:
        """Return the whole state. This is called on all ranks, so it may use collectives."""

    def evaluate(self, batch: Any) -> None:
        """Run the model on this batch in eval mode and without gradients, and return to training."""
        raise NotImplementedError("a strategy with the feature 'evaluation' needs evaluate()")

    def save(self, folder: Path) -> None:
        raise NotImplementedError("a strategy with the feature 'resume' needs save() and load()")

    def load(self, folder: Path) -> None:
        raise NotImplementedError("a strategy with the feature 'resume' needs save() and load()")

    def train(self, job: Job) -> None:
        self.job = job
        self.setup(job)
        if job.resuming:
            self.load(job.checkpoint)
        job.record(self.state)
        for batches in job.steps():
            self.step(batches)
            job.record(self.state)
            if "evaluation" in job.scenario.needs:
                self.evaluate(job.evaluation_batch())
            if job.should_save:
                self.save(job.checkpoint)

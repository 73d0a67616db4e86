"""halfcheck: does this mixed-precision stack train the way fp32 would?

The names below are the whole public interface. Every submodule is private.
"""

from halfcheck.errors import BadInput, Unavailable
from halfcheck.job import Job
from halfcheck.policy import Policy, ScalerPolicy
from halfcheck.scenario import Optim, Scaling, Scenario
from halfcheck.state import State
from halfcheck.strategy import StepStrategy, Strategy
from halfcheck.workloads.task import Workload

__all__ = [
    "BadInput",
    "Job",
    "Optim",
    "Policy",
    "ScalerPolicy",
    "Scaling",
    "Scenario",
    "State",
    "StepStrategy",
    "Strategy",
    "Unavailable",
    "Workload",
]

"""halfcheck: does this mixed-precision stack train the way fp32 would?

The names below are the whole public interface. Every submodule is private.
"""

from typing import TYPE_CHECKING

from halfcheck.errors import BadInput, Unavailable
from halfcheck.record.scaling import ScalerState
from halfcheck.replay.operators import register_stand_in
from halfcheck.script.framework import Engine, Framework, LossScaler, Piece, Shard, Watch
from halfcheck.script.result import ScriptFinding, ScriptResult
from halfcheck.spec.objective import Promise
from halfcheck.spec.policy import Policy, ScalerPolicy
from halfcheck.spec.scenario import Group, Optim, Scaling, Scenario
from halfcheck.suite.adapter.job import Job
from halfcheck.suite.adapter.strategy import StepStrategy, Strategy
from halfcheck.suite.adapter.task import Workload
from halfcheck.suite.recording.state import State

__all__ = [
    "BadInput",
    "Engine",
    "Framework",
    "Group",
    "Job",
    "LossScaler",
    "Optim",
    "Piece",
    "Policy",
    "Promise",
    "ScalerPolicy",
    "ScalerState",
    "Scaling",
    "Scenario",
    "ScriptFinding",
    "ScriptResult",
    "Shard",
    "State",
    "StepStrategy",
    "Strategy",
    "Unavailable",
    "Watch",
    "Workload",
    "check_script",
    "register_stand_in",
]

if TYPE_CHECKING:
    from halfcheck.script.api import check_script
else:

    def __getattr__(name):
        # Every watched script imports this package, and has no use for the judge that check_script brings along.
        if name == "check_script":
            from halfcheck.script.api import check_script

            return check_script
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

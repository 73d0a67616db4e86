"""halfcheck: does this mixed-precision stack train the way fp32 would?

The names below are the whole public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

from halfcheck.diff.result import DiffResult
from halfcheck.errors import BadInput, Unavailable
from halfcheck.record.scaling import ScalerState
from halfcheck.replay.operators import register_stand_in
from halfcheck.script.framework import Engine, Framework, LossScaler, Piece, Shard, Watch
from halfcheck.script.result import ScriptFinding, ScriptResult
from halfcheck.spec.factors import FactorValue
from halfcheck.spec.objective import Promise
from halfcheck.spec.policy import Policy, ScalerPolicy
from halfcheck.spec.scenario import Group, Optim, Scaling, Scenario
from halfcheck.suite.adapter.job import Job
from halfcheck.suite.adapter.strategy import StepStrategy, Strategy
from halfcheck.suite.adapter.task import Workload
from halfcheck.suite.recording.state import State

__all__ = [
    "BadInput",
    "DiffResult",
    "Engine",
    "FactorValue",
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
    "diff_runs",
    "register_stand_in",
]

# Every watched script imports this package, and has no use for the judge that these functions bring along.
_ON_DEMAND = {"check_script": "halfcheck.script.api", "diff_runs": "halfcheck.diff.api"}

if TYPE_CHECKING:
    from halfcheck.diff.api import diff_runs
    from halfcheck.script.api import check_script
else:

    def __getattr__(name):
        if name in _ON_DEMAND:
            return getattr(importlib.import_module(_ON_DEMAND[name]), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

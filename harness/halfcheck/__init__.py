"""halfcheck: does this mixed-precision stack train the way fp32 would?

The names below are the whole public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from halfcheck.diff.api import diff_runs
    from halfcheck.diff.result import DiffResult
    from halfcheck.errors import BadInput, Unavailable
    from halfcheck.record.scaling import ScalerState
    from halfcheck.replay.operators import register_stand_in
    from halfcheck.script.api import check_script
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

# The names are imported on demand. A watched script has no use for the judge, and the suite starts its first template
# before it imports torch.
_MODULES = {
    "halfcheck.diff.api": ("diff_runs",),
    "halfcheck.diff.result": ("DiffResult",),
    "halfcheck.errors": ("BadInput", "Unavailable"),
    "halfcheck.record.scaling": ("ScalerState",),
    "halfcheck.replay.operators": ("register_stand_in",),
    "halfcheck.script.api": ("check_script",),
    "halfcheck.script.framework": ("Engine", "Framework", "LossScaler", "Piece", "Shard", "Watch"),
    "halfcheck.script.result": ("ScriptFinding", "ScriptResult"),
    "halfcheck.spec.factors": ("FactorValue",),
    "halfcheck.spec.objective": ("Promise",),
    "halfcheck.spec.policy": ("Policy", "ScalerPolicy"),
    "halfcheck.spec.scenario": ("Group", "Optim", "Scaling", "Scenario"),
    "halfcheck.suite.adapter.job": ("Job",),
    "halfcheck.suite.adapter.strategy": ("StepStrategy", "Strategy"),
    "halfcheck.suite.adapter.task": ("Workload",),
    "halfcheck.suite.recording.state": ("State",),
}

if not TYPE_CHECKING:

    def __getattr__(name):
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})

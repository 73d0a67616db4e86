"""Keeps the module names of earlier releases importable, for users' programs and installed entry points."""

import pkgutil
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

PACKAGE = "halfcheck_strategies"
# Each old module has its names, and where they are now. Modules that became a package of the same name need no row.
OLD_MODULES = {
    "accelerate_deepspeed": {
        "OverDeepSpeed": "accelerate.over_deepspeed:AccelerateOverDeepSpeed",
        "zero2": "accelerate.over_deepspeed:zero2",
    },
    "accelerate_watch": {"Accelerate": "accelerate.watch:AccelerateWatcher"},
    "deepspeed_config": {"FromFile": "deepspeed.config.strategy:FromFile"},
    "deepspeed_watch": {"DeepSpeed": "deepspeed.watch:DeepSpeedWatcher"},
    "fabric_deepspeed": {
        "OverDeepSpeed": "fabric.over_deepspeed:FabricOverDeepSpeed",
        "zero2": "fabric.over_deepspeed:zero2",
    },
    "fsdp_watch": {"Fsdp": "fsdp.watch:FsdpWatcher"},
    "hf_trainer_deepspeed": {
        "OverDeepSpeed": "hf_trainer.over_deepspeed:HfTrainerOverDeepSpeed",
        "zero2": "hf_trainer.over_deepspeed:zero2",
        "zero3": "hf_trainer.over_deepspeed:zero3",
    },
    "lightning_deepspeed": {
        "OverDeepSpeed": "lightning.over_deepspeed:LightningOverDeepSpeed",
        "zero2": "lightning.over_deepspeed:zero2",
        "zero3": "lightning.over_deepspeed:zero3",
    },
    "lightning_fsdp": {"Fsdp": "lightning.over_fsdp:Fsdp"},
    "lightning_watch": {"Trainer": "lightning.watch:LightningWatcher", "Fabric": "fabric.watch:FabricWatcher"},
    "scaled": {"Scaled": "common.scaled:Scaled", "grad_scaler": "common.scaled:grad_scaler"},
    "transformers_watch": {"Models": "hf_trainer.watch:ModelsWatcher", "Trainer": "hf_trainer.watch:HfTrainerWatcher"},
}


class OldModuleImporter(MetaPathFinder, Loader):
    """An import hook that builds a module from its row of `OLD_MODULES`, when that module is imported."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, name = fullname.rpartition(".")
        if package == PACKAGE and name in OLD_MODULES:
            return ModuleSpec(fullname, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, target in OLD_MODULES[module.__name__.removeprefix(f"{PACKAGE}.")].items():
            setattr(module, name, pkgutil.resolve_name(f"{PACKAGE}.{target}"))

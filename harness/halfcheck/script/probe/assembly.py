"""Creates the probe's objects, and hands each one the others that it needs."""

import torch

from halfcheck.record.loop import Setup
from halfcheck.script.probe.backward import BackwardWrappers
from halfcheck.script.probe.clipping import ClippingWrappers
from halfcheck.script.probe.custom_gradients import CustomGradients
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.gradients import GradientTracker
from halfcheck.script.probe.link import Link
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.optimizers import OptimizerRegistry
from halfcheck.script.probe.pass_taping import PassTaper
from halfcheck.script.probe.patcher import Patcher
from halfcheck.script.probe.promises import Promises
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.scaler_patches import ScalerWrappers
from halfcheck.script.probe.scalers import ScalerRegistry
from halfcheck.script.probe.setup_patches import SetupWrappers
from halfcheck.script.probe.stepping import StepWrappers
from halfcheck.script.probe.usage import UsageTracker
from halfcheck.script.probe.watch import ProbeWatch


class Probe:
    """The probe of one process. Only `patches.py` holds this object; its parts know nothing of it."""

    def __init__(self, link: Link) -> None:
        # The parts that remember what the script has done.
        setup = Setup(versions={"torch": torch.__version__})
        patcher = Patcher(link)
        frameworks = Frameworks()
        promises = Promises()
        recorder = ScriptRecorder(frameworks, setup)
        gradients = GradientTracker()
        optimizers = OptimizerRegistry(patcher=patcher, recorder=recorder, frameworks=frameworks, gradients=gradients)
        scalers = ScalerRegistry()
        names = WeightNames()
        usage = UsageTracker(names)
        self.setup = setup
        self.patcher = patcher
        self.frameworks = frameworks
        self.optimizers = optimizers

        # The wrappers, which the script's calls pass through and which tell those parts what happens.
        self.setup_wrappers = SetupWrappers(setup=setup, frameworks=frameworks)
        self.custom_gradients = CustomGradients(patcher=patcher, recorder=recorder, frameworks=frameworks, setup=setup)
        taper = PassTaper(
            link=link,
            setup=setup,
            patcher=patcher,
            recorder=recorder,
            frameworks=frameworks,
            promises=promises,
            optimizers=optimizers,
            scalers=scalers,
            usage=usage,
        )
        self.backward_wrappers = BackwardWrappers(
            setup=setup,
            patcher=patcher,
            recorder=recorder,
            taper=taper,
            optimizers=optimizers,
            gradients=gradients,
            scalers=scalers,
        )
        self.step_wrappers = StepWrappers(
            link=link,
            setup=setup,
            patcher=patcher,
            recorder=recorder,
            frameworks=frameworks,
            promises=promises,
            optimizers=optimizers,
            gradients=gradients,
            scalers=scalers,
            usage=usage,
            names=names,
        )
        self.scaler_wrappers = ScalerWrappers(
            patcher=patcher,
            recorder=recorder,
            scalers=scalers,
            optimizers=optimizers,
            gradients=gradients,
            steps=self.step_wrappers,
        )
        self.clipping_wrappers = ClippingWrappers(
            setup=setup,
            patcher=patcher,
            recorder=recorder,
            optimizers=optimizers,
            gradients=gradients,
            scalers=scalers,
            steps=self.step_wrappers,
        )
        self.watch = ProbeWatch(
            link=link,
            setup=setup,
            patcher=patcher,
            recorder=recorder,
            promises=promises,
            steps=self.step_wrappers,
            clips=self.clipping_wrappers,
        )

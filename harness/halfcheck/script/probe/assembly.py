"""Creates the probe's objects, and hands each one the others that it needs."""

import torch

from halfcheck.record.loop import Setup
from halfcheck.script.probe.backward import BackwardWrappers
from halfcheck.script.probe.carried import CarriedFactors
from halfcheck.script.probe.clipping import ClippingWrappers
from halfcheck.script.probe.compiled import CompileWrappers
from halfcheck.script.probe.custom_gradients import CustomGradients
from halfcheck.script.probe.doubts import Doubts
from halfcheck.script.probe.forced_autocast import ForcedAutocast
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.gradient_trace import GradientTrace
from halfcheck.script.probe.gradients import GradientTracker
from halfcheck.script.probe.hand_updates import HandUpdates
from halfcheck.script.probe.hook_trials import HookTrials
from halfcheck.script.probe.hooks import HookWrappers
from halfcheck.script.probe.link import Link
from halfcheck.script.probe.loop_record import LoopObserver
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.optimizers import OptimizerRegistry
from halfcheck.script.probe.pass_taping import PassTaper
from halfcheck.script.probe.patcher import Patcher
from halfcheck.script.probe.promises import Promises
from halfcheck.script.probe.recomputation import CheckpointWrappers
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.recurrent_layers import RecurrentWrappers
from halfcheck.script.probe.scaler_patches import ScalerWrappers
from halfcheck.script.probe.scalers import ScalerRegistry
from halfcheck.script.probe.schedules import Schedulers
from halfcheck.script.probe.setup_patches import SetupWrappers
from halfcheck.script.probe.stalling import StallDetector
from halfcheck.script.probe.stepping import StepWrappers
from halfcheck.script.probe.unwatched import UnwatchedSteps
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
        unwatched = UnwatchedSteps()
        recorder = ScriptRecorder(frameworks, setup, link.cannot_follow)
        gradients = GradientTracker(frameworks.shards)
        optimizers = OptimizerRegistry(
            patcher=patcher, recorder=recorder, frameworks=frameworks, gradients=gradients, unwatched=unwatched
        )
        scalers = ScalerRegistry()
        trials = HookTrials(scalers, recorder.dataflow)
        names = WeightNames()
        usage = UsageTracker(names)
        doubts = Doubts(frameworks)
        self.schedulers = Schedulers()
        self.setup = setup
        self.patcher = patcher
        self.frameworks = frameworks
        self.optimizers = optimizers
        self.recorder = recorder
        self.unwatched = unwatched

        # The wrappers, which the script's calls pass through and which tell those parts what happens.
        self.setup_wrappers = SetupWrappers(setup=setup, frameworks=frameworks)
        self.compile_wrappers = CompileWrappers(setup=setup, patcher=patcher, recorder=recorder)
        self.custom_gradients = CustomGradients(patcher=patcher, recorder=recorder, frameworks=frameworks)
        self.checkpoint_wrappers = CheckpointWrappers(patcher=patcher, recorder=recorder, frameworks=frameworks)
        self.forced_autocast = ForcedAutocast(link=link, setup=setup, frameworks=frameworks)
        self.recurrent_wrappers = RecurrentWrappers(setup=setup)
        self.hook_wrappers = HookWrappers(
            patcher=patcher,
            recorder=recorder,
            frameworks=frameworks,
            gradients=gradients,
            doubts=doubts,
            trials=trials,
        )
        observer = LoopObserver(
            setup=setup,
            recorder=recorder,
            frameworks=frameworks,
            optimizers=optimizers,
            gradients=gradients,
            scalers=scalers,
            trials=trials,
            usage=usage,
            names=names,
            doubts=doubts,
            checkpoints=self.checkpoint_wrappers,
            schedulers=self.schedulers,
        )
        self.step_wrappers = steps = StepWrappers(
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
            unwatched=unwatched,
            observer=observer,
            trace=GradientTrace(patcher=patcher, recorder=recorder, names=names),
        )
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
            doubts=doubts,
            unwatched=unwatched,
            carried=CarriedFactors(setup, recorder, scalers),
        )
        self.backward_wrappers = BackwardWrappers(
            patcher=patcher,
            recorder=recorder,
            taper=taper,
            optimizers=optimizers,
            gradients=gradients,
            usage=usage,
            doubts=doubts,
            trials=trials,
            hand_updates=HandUpdates(recorder=recorder, optimizers=optimizers, steps=steps, unwatched=unwatched),
            stalls=StallDetector(
                link=link, recorder=recorder, optimizers=optimizers, gradients=gradients, usage=usage, steps=steps
            ),
        )
        self.scaler_wrappers = ScalerWrappers(
            setup=setup,
            frameworks=frameworks,
            patcher=patcher,
            recorder=recorder,
            scalers=scalers,
            optimizers=optimizers,
            gradients=gradients,
            steps=steps,
        )
        self.clipping_wrappers = ClippingWrappers(
            setup=setup,
            patcher=patcher,
            recorder=recorder,
            optimizers=optimizers,
            gradients=gradients,
            steps=steps,
            usage=usage,
            names=names,
        )
        self.watch = ProbeWatch(
            link=link,
            setup=setup,
            doubts=doubts,
            patcher=patcher,
            recorder=recorder,
            promises=promises,
            steps=steps,
            clips=self.clipping_wrappers,
        )

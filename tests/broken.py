"""Deliberately broken strategies, each a mistake that a framework could make.

`caught` names the check that is meant to catch each, and a scenario that shows it.
"""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch import nn

from halfcheck.suite.adapter.task import own_name
from halfcheck_strategies.apex import O2, LossScaler
from halfcheck_strategies.fsdp import Fsdp1
from halfcheck_strategies.native import NativeAmp
from halfcheck_strategies.scaled import grad_scaler
from pure_half import InFp32, Pure, Stochastic


def caught(check, signature, scenario, precision="fp16"):
    def mark(kind):
        kind.caught = (check, signature, scenario, precision)
        return kind

    return mark


class Base(O2):
    def times(self, factor):
        for gradient in self.gradients():
            gradient.mul_(factor)


# precision


@caught("precision", "compute_dtype", "sgd")
class SilentFp32(NativeAmp):
    def forward(self, batch):
        return self.model(batch)


@caught("precision", "compute_dtype", "sgd")
class Bf16ForFp16(NativeAmp):
    def forward(self, batch):
        with torch.autocast(self.job.device.type, torch.bfloat16):
            return self.model(batch)


@caught("precision", "weight_dtype", "sgd")
class WeightsNeverHalved(Base):
    def convert(self, model):
        pass

    def forward(self, batch):
        with torch.autocast(self.job.device.type, self.job.dtype):
            return self.model(batch)


@caught("precision", "master_dtype", "tiny_updates", "bf16")
class MastersInHalf(Base):
    def setup(self, job):
        super().setup(job)
        self.masters = self.weights
        self.optimizer = job.optimizer(self.masters)

    def unscale(self):
        self.times(1 / self.scaler.scale)


@caught("precision", "weight_dtype", "batchnorm")
class BatchNormInHalf(Base):
    def convert(self, model):
        model.to(self.job.dtype)


@caught("precision", "created_dtype", "half_init")
class CreatedInFp32(Base):
    def policy(self, precision):
        return replace(super().policy(precision), created_in_half=True, features=frozenset({"half_init"}))

    def setup(self, job):
        model = job.create_model()
        job.load_weights(model)
        job.model = lambda: model.to(job.device)
        super().setup(job)


@caught("precision", "buffer_rounded", "llama", "bf16")
class RoundsConstants(NativeAmp):
    def setup(self, job):
        for buffer in job.model().buffers():
            buffer.copy_(buffer.to(job.dtype))
        super().setup(job)


@caught("precision", "buffer_rounded", "llama")
class BreaksItsWordOnBuffers(Base):
    def policy(self, precision):
        return replace(super().policy(precision), buffers="kept")


@caught("precision", "buffer_rounded", "buffers")
class RoundsConstantsOnRankOne(NativeAmp):
    def forward(self, batch):
        gains = self.job.model().model.gains
        self.model.broadcast_buffers = self.model.forward_sync_buffers = False
        gains.copy_(gains.to(self.job.dtype if self.job.rank else gains.dtype))
        return super().forward(batch)


# cast


@caught("cast", "stale_at_start", "exact_sgd")
class StartsFromOtherWeights(Base):
    @torch.no_grad()
    def setup(self, job):
        super().setup(job)
        for weight in self.weights.values():
            weight.mul_(0.5)


@caught("cast", "stale_weights", "exact_sgd")
class NeverCopiedBack(Base):
    def copy_back(self):
        pass


@caught("cast", "stale_weights", "exact_sgd")
class CopiedBackOnRankZero(Base):
    def copy_back(self):
        if self.job.rank == 0:
            super().copy_back()


@caught("cast", "stale_weights", "sgd", "bf16")
class TruncatingCast(Base):
    @torch.no_grad()
    def copy_back(self):
        for name, weight in self.weights.items():
            weight.copy_((self.masters[name].view(torch.int32) & -65536).view(torch.float32))


# gradient


@caught("gradient", "not_unscaled", "exact_sgd")
class NeverUnscaled(Base):
    def unscale(self):
        super().unscale()
        self.times(self.scaler.scale)


@caught("gradient", "unscaled_loss", "exact_sgd")
class UnscaledTwice(Base):
    def unscale(self):
        super().unscale()
        self.times(1 / self.scaler.scale)


@caught("gradient", "growth", "growth")
class UnscaledByTheNextScale(Base):
    def unscale(self):
        super().unscale()
        self.times(0.5 if self.scaler.clean + 1 == self.scaler.settings.interval else 1)


@caught("gradient", "unscaled_loss", "underflow")
class ScaleOnlyReported(Base):
    def backward(self, batches):
        for batch in batches:
            (self.forward(batch) / len(batches)).backward()

    def unscale(self):
        super().unscale()
        self.times(self.scaler.scale)


@caught("gradient", "clipped_while_scaled", "clip_active")
class ClipsBeforeUnscaling(Base):
    def clip(self):
        self.times(self.scaler.scale)
        super().clip()
        self.times(1 / self.scaler.scale)


@caught("gradient", "clipped_while_scaled", "clip_value")
class ClipsValuesBeforeUnscaling(ClipsBeforeUnscaling):
    pass


@caught("gradient", "not_clipped", "clip_active")
class NeverClips(Base):
    def clip(self):
        pass


@caught("gradient", "unexplained", "clip_groups")
class ClipsEachGroupAlone(Base):
    def clip(self):
        for group in self.optimizer.param_groups if self.job.scenario.clip_norm else ():
            nn.utils.clip_grad_norm_(group["params"], self.job.scenario.clip_norm)


@caught("gradient", "not_unscaled", "clip_inactive")
class ReportsTheScaledNorm(Base):
    def clip(self):
        super().clip()
        self.norm = self.norm and self.norm * self.scaler.scale


@caught("gradient", "ranks_summed", "exact_sgd")
class SumsOverRanks(Base):
    def unscale(self):
        super().unscale()
        self.times(self.job.world_size)


@caught("gradient", "unexplained", "exact_sgd")
class UsesRankZeroAlone(Base):
    def all_reduce(self):
        for weight in self.weights.values():
            dist.broadcast(weight.grad, 0)


@caught("gradient", "accumulation_summed", "accumulate_4")
class SumsOverMicroBatches(Base):
    def backward(self, batches):
        for batch in batches:
            super().backward([batch])


@caught("gradient", "accumulation_twice", "accumulate_3")
class DividesTwiceByMicroBatches(Base):
    def unscale(self):
        super().unscale()
        self.times(1 / self.job.scenario.accumulation)


@caught("gradient", "unexplained", "accumulate_4", "bf16")
class DropsAMicroBatch(Base):
    def backward(self, batches):
        super().backward(batches[1:] or batches)


@caught("gradient", "accumulation_lost", "accumulate_adam")
class OverwritesTheAccumulatedGradient(Base):
    def forward(self, batch):
        self.model.zero_grad()
        return super().forward(batch)


@caught("gradient", "unexplained", "exact_sgd")
class NeverClearsGradients(Base):
    def zero_grad(self):
        pass


@caught("gradient", "unexplained", "small_buckets")
class LosesTheEndOfLongTensors(Base):
    def unscale(self):
        super().unscale()
        for gradient in self.gradients():
            gradient.view(-1)[2500:] = 0


@caught("gradient", "zero", "exact_sgd", "bf16")
class NeverSteps(Base):
    def update(self):
        pass


@caught("gradient", "unexplained", "sgd")
class HalfAPercentOff(Base):
    def unscale(self):
        super().unscale()
        self.times(1.005)


@caught("gradient", "unexplained", "sgd", "bf16")
class ThreePercentOff(Base):
    def unscale(self):
        super().unscale()
        self.times(0.97)


@caught("gradient", "ranks_twice", "exact_sgd")
class DividesTwiceByRanks(Base):
    def unscale(self):
        super().unscale()
        self.times(1 / self.job.world_size)


@caught("gradient", "sign", "exact_sgd")
class Climbs(Base):
    def unscale(self):
        super().unscale()
        self.times(-1)


@caught("gradient", "growth_in_part", "growth")
class UnscalesOneTensorByTheNextScale(Base):
    def unscale(self):
        super().unscale()
        self.gradients()[2].mul_(0.5 if self.scaler.clean + 1 == self.scaler.settings.interval else 1)


@caught("gradient", "wrong_norm", "clip_active")
class ReportsTheSquaredNorm(Base):
    def clip(self):
        super().clip()
        self.norm = self.norm and 3 * self.norm**2 + 1


@caught("gradient", "unexplained", "llama", "bf16")
class ShrinksTheQueries(Base):
    def unscale(self):
        super().unscale()
        for name, master in self.masters.items():
            master.grad.mul_(0.75 if "q_proj" in name else 1)


@caught("gradient", "unexplained", "experts", "bf16")
class ShrinksOneExpert(Base):
    def unscale(self):
        super().unscale()
        for name, master in self.masters.items():
            master.grad.mul_(0.75 if "experts.1.down_proj" in name else 1)


@caught("gradient", "unexplained", "dropout")
class TrainsInEvalMode(Base):
    def convert(self, model):
        super().convert(model.eval())


# update


@caught("update", "moved_at_start", "exact_sgd")
class MastersStartElsewhere(Base):
    @torch.no_grad()
    def setup(self, job):
        super().setup(job)
        for master in self.masters.values():
            master.mul_(0.5)
        self.copy_back()


@caught("update", "not_finite", "adam")
class SpoilsItsMoments(Base):
    def update(self):
        super().update()
        for slots in self.optimizer.state.values():
            slots.get("exp_avg_sq", torch.zeros(())).div_(0)


@caught("update", "frozen_moved", "frozen")
class DecaysFrozenWeights(Base):
    @torch.no_grad()
    def setup(self, job):
        super().setup(job)
        self.frozen = {own_name(name): x.float() for name, x in self.model.named_parameters() if not x.requires_grad}

    def update(self):
        super().update()
        self.frozen = {name: 0.999 * value for name, value in self.frozen.items()}

    def state(self):
        return replace(super().state(), masters=self.masters | self.frozen)


class Misconfigured(Base):
    settings = {}

    def setup(self, job):
        super().setup(job)
        for group in self.optimizer.param_groups:
            group.update(self.settings)


@caught("update", "wrong_master", "adamw_groups")
class ForgetsWeightDecay(Misconfigured):
    settings = {"weight_decay": 0.0}


@caught("update", "wrong_master", "adam")
class WrongEpsilon(Misconfigured):
    settings = {"eps": 1e-6}


@caught("update", "wrong_moment", "adam")
class WrongBeta(Misconfigured):
    settings = {"betas": (0.9, 0.99)}


@caught("update", "wrong_master", "nesterov")
class ForgetsNesterov(Misconfigured):
    settings = {"nesterov": False}


@caught("update", "wrong_master", "adam", "bf16")
class MastersRebuiltFromHalf(Base):
    @torch.no_grad()
    def copy_back(self):
        super().copy_back()
        for name, weight in self.weights.items():
            self.masters[name].copy_(weight)


@caught("update", "step_count", "adam")
class CountsEachStepTwice(Base):
    def update(self):
        super().update()
        for slots in self.optimizer.state.values():
            slots.get("step", torch.zeros(())).add_(1)


@caught("update", "counted_at_start", "adam")
class DummyStep(Base):
    def setup(self, job):
        super().setup(job)
        for master in self.masters.values():
            master.grad = torch.zeros_like(master)
        self.optimizer.step()
        self.optimizer.zero_grad()


@caught("update", "buffer", "buffers")
class CountersThroughFloat(Base):
    def convert(self, model):
        super().convert(model)
        for buffer in model.buffers():
            buffer.copy_(buffer.float())


# updates without masters


class Overshoots(Pure):
    factor = -1

    def step(self, batches):
        before = {name: weight.detach().float() for name, weight in self.parameters.items()}
        super().step(batches)
        for name, weight in self.parameters.items():
            weight.data.copy_(before[name] + self.factor * (weight.float() - before[name]))


@caught("update", "wrong_master", "transformer", "bf16")
class PureClimbs(Overshoots):
    pass


@caught("gradient", "sign", "sgd", "bf16")
class PureClimbsWithoutState(Overshoots):
    pass


@caught("update", "wrong_master", "adam", "bf16")
class PureNeverMoves(Overshoots):
    factor = 0


@caught("update", "wrong_master", "adam", "bf16")
class PureTruncates(InFp32):
    def store(self, weight):
        return (weight.data.view(torch.int32) & -65536).view(torch.float32).bfloat16()


@caught("update", "wrong_master", "adam", "bf16")
class RoundsAtRandomUndeclared(Stochastic):
    def policy(self, precision):
        return replace(super().policy(precision), rounding="nearest")


@caught("update", "biased_rounding", "stochastic_rounding", "bf16")
class OnlyClaimsToRoundAtRandom(Stochastic):
    store = InFp32.store


@caught("update", "biased_rounding", "adam", "bf16")
class OneTensorNeverRoundsAway(Stochastic):
    def adapt(self, scenario, precision, ranks):
        return replace(scenario, optimizer=replace(scenario.optimizer, lr=2**-12), steps=60)

    def store(self, weight):
        return weight.bfloat16() if weight is next(iter(self.wide.values())) else super().store(weight)


@caught("update", "wrong_master", "strong_decay", "bf16")
class PureForgetsDecay(Pure):
    def setup(self, job):
        super().setup(job)
        self.optimizer.param_groups[0]["weight_decay"] = 0


# scaler


class OddScaler(Base):
    def setup(self, job):
        super().setup(job)
        self.scaler.update = lambda overflow: self.move(self.scaler, overflow)


@caught("scaler", "grew_early", "growth")
class GrowsAStepEarly(Base):
    def setup(self, job):
        super().setup(job)
        self.scaler.clean = 1


@caught("scaler", "not_grown", "growth")
class GrowsAStepLate(Base):
    def setup(self, job):
        super().setup(job)
        self.scaler.clean = -1


@caught("scaler", "wrong_start", "exact_sgd")
class StartsAtItsOwnScale(Base):
    def setup(self, job):
        super().setup(job)
        self.scaler.scale /= 4


@caught("scaler", "wrong_growth", "growth")
class GrowsFourfold(OddScaler):
    def move(self, scaler, overflow):
        before = scaler.scale
        LossScaler.update(scaler, overflow)
        scaler.scale *= 2 if scaler.scale > before else 1


@caught("scaler", "not_lowered", "backoff")
class NeverBacksOff(OddScaler):
    def move(self, scaler, overflow):
        if not overflow:
            LossScaler.update(scaler, overflow)


@caught("scaler", "grew_early", "backoff")
class OverflowKeepsTheCount(OddScaler):
    def move(self, scaler, overflow):
        clean = scaler.clean
        LossScaler.update(scaler, overflow)
        scaler.clean = clean if overflow else scaler.clean


@caught("scaler", "wrong_backoff", "floor")
class IgnoresTheFloor(Base):
    def setup(self, job):
        super().setup(job)
        self.scaler.settings = replace(self.scaler.settings, floor=None)


@caught("scaler", "floor_passed", "floor")
class SilentAtTheFloor(Base):
    def policy(self, precision):
        policy = super().policy(precision)
        return replace(policy, scaler=policy.scaler and replace(policy.scaler, floor_error="at minimum"))


@caught("scaler", "not_lowered", "hysteresis")
class HysteresisNeverRunsOut(NeverBacksOff):
    def policy(self, precision):
        return replace(super().policy(precision), features=frozenset({"hysteresis"}))


# skip


@caught("skip", "not_skipped", "nan")
class MissesNan(Base):
    def overflowed(self):
        return any(gradient.isinf().any() for gradient in self.gradients())


@caught("skip", "not_skipped", "negative_element")
class MissesNegativeInfinity(Base):
    def overflowed(self):
        return not all(gradient.max().isfinite() for gradient in self.gradients())


@caught("skip", "not_skipped", "one_element")
class ChecksAllButTheLastTensor(Base):
    def overflowed(self):
        return not all(gradient.isfinite().all() for gradient in self.gradients()[:-1])


@caught("skip", "not_skipped", "inf", "bf16")
class ZeroesNonFiniteGradients(Base):
    def overflowed(self):
        for gradient in self.gradients():
            gradient.nan_to_num_(0, 0, 0)
        return False


@caught("skip", "state_moved", "inf")
class MomentsMoveOnASkip(Base):
    def zero_grad(self):
        super().zero_grad()
        for slots in self.optimizer.state.values() if self.skipped else ():
            slots.get("exp_avg", torch.zeros(())).mul_(0.9)


@caught("skip", "state_moved", "inf")
class CountsSkippedSteps(Base):
    def zero_grad(self):
        super().zero_grad()
        for slots in self.optimizer.state.values() if self.skipped else ():
            slots.get("step", torch.zeros(())).add_(1)


@caught("skip", "unreported", "inf")
class HidesItsSkips(Base):
    def state(self):
        return replace(super().state(), skipped=False)


@caught("skip", "healthy_skipped", "inf")
class KeepsGradientsAfterASkip(Base):
    def zero_grad(self):
        if not self.skipped:
            super().zero_grad()


@caught("skip", "not_taken", "adam")
class StopsStepping(Base):
    def update(self):
        if not self.scaler.clean:
            super().update()


@caught("skip", "state_created", "overflow_first")
class StartsMomentsOnASkip(Base):
    def zero_grad(self):
        super().zero_grad()
        for master in self.masters.values() if self.skipped and not self.optimizer.state else ():
            moments = {key: torch.ones_like(master) for key in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[master] = {"step": torch.zeros(()), **moments}


# schedule


@caught("schedule", "not_advanced", "scheduler")
class NeverStepsItsScheduler(Base):
    def update(self):
        self.optimizer.step()


@caught("schedule", "advanced_on_skip", "scheduler_skip")
class SchedulerIgnoresSkips(Base):
    def zero_grad(self):
        super().zero_grad()
        if self.skipped and self.scheduler:
            self.scheduler.step()


@caught("schedule", "wrong_lr", "scheduler")
class SchedulerCountsMicroBatches(Base):
    def update(self):
        super().update()
        for _ in range(self.job.scenario.accumulation - 1 if self.scheduler else 0):
            self.scheduler.step()


# ranks


@caught("ranks", "skipped_differs", "one_element")
class OverflowSeenOnOneRank(Base):
    def all_reduce(self):
        self.local = not all(w.grad.isfinite().all() for w in self.weights.values() if w.grad is not None)
        super().all_reduce()

    def overflowed(self):
        return self.local


@caught("ranks", "masters_differ", "exact_sgd")
class NeverAllReduces(Base):
    def all_reduce(self):
        pass


@caught("ranks", "scale_differs", "one_element")
class FsdpWithAPlainScaler(Fsdp1):
    def make_scaler(self, job):
        return grad_scaler(job)


@caught("ranks", "lrs_differs", "scheduler")
class SchedulerOnRankZeroAlone(Base):
    def setup(self, job):
        super().setup(job)
        self.scheduler = None if job.rank else self.scheduler


class RankOneMeddles(Base):
    def update(self):
        super().update()
        for slots in self.optimizer.state.values() if self.job.rank else ():
            slots.get(self.slot, torch.zeros(())).add_(1)


@caught("ranks", "moments_differ", "adam")
class MomentsDriftApart(RankOneMeddles):
    slot = "exp_avg"


@caught("ranks", "counts_differ", "adam")
class CountsDriftApart(RankOneMeddles):
    slot = "step"


# resume


@caught("resume", "counts_differ", "resume_adam")
class CountLostOnResume(Base):
    def load(self, folder):
        super().load(folder)
        for slots in self.optimizer.state.values():
            slots.get("step", torch.zeros(())).zero_()


@caught("resume", "skipped_differs", "resume_adam", "bf16")
class SkipsAfterResume(Base):
    def overflowed(self):
        return self.job.resuming or super().overflowed()


class Forgetful(Base):
    def parts(self):
        return {name: part for name, part in super().parts().items() if name != self.forgets}


@caught("resume", "scale_differs", "resume_after_overflow")
class ScalerLostOnResume(Forgetful):
    forgets = "scaler"


@caught("resume", "moments_differ", "resume_adam")
class MomentsLostOnResume(Forgetful):
    forgets = "optimizer"


@caught("resume", "lrs_differs", "resume_adam")
class SchedulerLostOnResume(Forgetful):
    forgets = "scheduler"


@caught("resume", "scale_differs", "resume_mid_window")
class GrowthCountLostOnResume(Base):
    def load(self, folder):
        super().load(folder)
        self.scaler.clean = 0


@caught("resume", "masters_differ", "resume_adam")
class MasterBitsLostOnResume(Base):
    @torch.no_grad()
    def load(self, folder):
        super().load(folder)
        for name, weight in self.weights.items():
            self.masters[name].copy_(weight)


# drift, and the run itself


@caught("drift", "drifted", "drift")
class GoesWrongLate(Base):
    def unscale(self):
        super().unscale()
        self.times(0.9 if self.scaler.clean > 20 else 1)


@caught("run", "diverged", "adam", "bf16")
class BlowsUp(NativeAmp):
    @torch.no_grad()
    def setup(self, job):
        super().setup(job)
        for weight in self.parameters.values():
            weight.mul_(2.0**80)


@caught("run", "nothing_judged", "sgd")
class ScaleBeyondReach(Base):
    def adapt(self, scenario, precision, ranks):
        return replace(scenario, scaling=replace(scenario.scaling, initial=2.0**40))


@caught("run", "miscounted", "sgd")
class StopsEarly(Base):
    def train(self, job):
        steps = list(job.steps())
        job.steps = lambda: steps[:-1]
        super().train(job)


@caught("run", "incomplete_record", "sgd")
class RecordsShards(Base):
    def state(self):
        state = super().state()
        return replace(state, masters={name: value.flatten()[:1] for name, value in state.masters.items()})


# practices


class Practising(Base):
    offers_all = True

    def policy(self, precision):
        policy = super().policy(precision)
        return replace(policy, features=policy.features | {"export"})


@caught("gradient", "left_over", "idle_steps")
class KeepsAnIdleLayersGradient(Base):
    def zero_grad(self):
        self.model.zero_grad()


@caught("update", "untied", "tied_weights")
class UntiesSharedWeights(NativeAmp):
    def wrap(self, job):
        for module in job.model().modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(weight.detach().clone()))
        return super().wrap(job)


@caught("gradient", "no_gradient", "sgd")
class LosesOneGradient(Base):
    def clip(self):
        self.masters["0.weight"].grad = None


@caught("gradient", "wrong_mean", "tokens_padded")
class PromisesTokensAndAveragesBatches(Base):
    def policy(self, precision):
        return replace(super().policy(precision), objective="tokens")


@caught("gradient", "wrong_mean", "window_short")
class DividesAShortWindowByTheFullCount(Practising):
    def step(self, batches):
        self.share = len(batches) / self.job.scenario.accumulation
        super().step(batches)

    def clip(self):
        self.times(self.share)


@caught("gradient", "unexplained", "evaluation")
class StaysInEvalMode(Practising):
    def evaluate(self, batch):
        super().evaluate(batch)
        self.model.eval()


@caught("gradient", "not_clipped", "norm_overflow", "bf16")
class TakesAnInfiniteNormForNone(Base):
    def clip(self):
        if nn.utils.get_total_norm(self.gradients()).isfinite():
            super().clip()


@caught("gradient", "accumulation_summed", "rmsprop")
class SumsBeforeRmsprop(Practising):
    def clip(self):
        self.times(self.job.scenario.accumulation)


@caught("update", "wrong_master", "rmsprop")
class ForgetsRmspropsAverage(Practising):
    def update(self):
        super().update()
        for state in self.optimizer.state.values():
            state["square_avg"].zero_()


@caught("update", "not_orthogonal", "muon")
class TakesTwoRoundsOfMuon(Practising):
    def update(self):
        self.optimizer.param_groups[0]["ns_steps"] = 2
        super().update()


@caught("resume", "not_loaded", "load_weights")
class LoadsOnlyTheHalfWeights(Practising):
    def load(self, folder):
        self.model.load_state_dict(torch.load(folder / "state.pt")["model"])


@caught("resume", "moments_differ", "load_weights")
class LoadsTheOptimizerUnasked(Practising):
    def load(self, folder):
        super().load(folder)
        self.optimizer.load_state_dict(torch.load(folder / "state.pt")["optimizer"])


@caught("resume", "wrong_export", "export")
class ExportsTheHalfWeights(Practising):
    def state(self):
        return replace(super().state(), exported=self.model.state_dict() if self.job.should_export else None)


@caught("gradient", "unexplained", "resume_other_ranks")
class KeepsTheOldNumberOfRanks(Practising):
    def clip(self):
        self.times(self.job.world_size / 2)


ALL = {name: kind for name, kind in globals().items() if "caught" in getattr(kind, "__dict__", ())}

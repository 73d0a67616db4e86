"""What a case's policy and scenario promise for each of its steps."""

from halfcheck.spec.case import Case
from halfcheck.spec.expectations import DeclaredDtypes, DeclaredResume, DeclaredSchedule, Expectations
from halfcheck.spec.objective import Promise
from halfcheck.spec.precision import name_of
from halfcheck.spec.scaler import ScalerModel
from halfcheck.suite.reading import working
from halfcheck.suite.reading.model import ModelInfo


def of_step(case: Case, model: ModelInfo, number: int) -> Expectations:
    """Return the expectations for a step, but for the loss weights, which depend on its targets."""
    policy, scenario = case.policy, case.scenario
    groups = scenario.optimizer.split(model.trainable)
    resume = None
    if scenario.save_after is not None:
        resume = DeclaredResume(
            saved_after=scenario.save_after, bitwise=policy.bitwise_resume, weights_only=scenario.load == "weights"
        )
    return Expectations(
        dtype=case.dtype,
        seed=case.seed,
        exact=model.exact,
        ranks=case.ranks,
        micro_batches=scenario.window(max(number, 1)),
        full_window=scenario.accumulation,
        groups=[names for _, names in groups],
        clip_norm=scenario.clip_norm,
        clip_value=scenario.clip_value,
        skips_overflows=scenario.is_guarded_by(policy),
        planned_overflow=any(event.step == number for event in scenario.events),
        ranks_never_part=True,
        stochastic_rounding=policy.rounding == "stochastic",
        may_round_buffers=policy.may_round_buffers,
        dtypes=_dtypes(case, model),
        scaler=ScalerModel.start(scenario.scaling, policy.scaler) if policy.scaler else None,
        schedule=DeclaredSchedule(
            base_rates=[settings.lr for settings, _ in groups],
            factors=scenario.schedule,
            steps_per_rank=policy.scheduler_per_rank,
            holds_on_skip=policy.scheduler_on_skip == "holds",
        ),
        resume=resume,
    )


def promise_of(case: Case) -> Promise:
    """Return a policy's objective as the promise that each backward pass is under."""
    objective = case.policy.objective
    if objective != "batches":
        return Promise(by=case.strategy, over_tokens=True, across_ranks=objective == "tokens")
    weight = 1 / case.scenario.accumulation if case.policy.short_window == "full" else None
    return Promise(by=case.strategy, weight=weight)


def _dtypes(case: Case, model: ModelInfo) -> DeclaredDtypes:
    return DeclaredDtypes(
        masters="fp32" if case.policy.masters else case.precision,
        created=case.precision if case.policy.created_in_half else "fp32",
        working={name: list(map(name_of, working.allowed_dtypes(case, model, name))) for name in model.dtypes},
        stored={name: name_of(dtype) for name, dtype in model.dtypes.items()},
        fp32_weights=frozenset(name for name, owner in model.owners.items() if case.policy.keeps_in_fp32(owner)),
        half_layers=model.half_layers,
        fp8_layers=model.fp8_layers,
    )

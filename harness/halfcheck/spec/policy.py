"""What a strategy promises. The judge holds it to this, and knows nothing else about it."""

from dataclasses import dataclass
from typing import Literal

from torch import nn

FEATURES = {
    "clip_norm": "clips by the global norm",
    "clip_value": "clips each element",
    "scheduler": "steps a learning-rate scheduler",
    "resume": "saves and loads a checkpoint",
    "half_init": "creates the model in its own context",
    "own_adam": "has an Adam kernel of its own",
    "static_scale": "can hold the scale fixed",
    "scaler_off": "can run fp16 with the scaler disabled",
    "scaler_pickle": "has a scaler that can be pickled between steps",
    "hysteresis": "can put up with several overflows before it lowers the scale",
    "floor": "has a lowest scale",
}
# These ask more of an adapter's loop, so a subclass of a built-in adapter has to declare them itself.
PRACTICES = {
    "epochs": "trains in epochs whose last window may be short",
    "evaluation": "evaluates between steps",
    "side_loss": "adds a loss term that bypasses the model's wrapper",
    "two_optimizers": "steps two optimizers on one loss",
    "idle_ranks": "lets a layer be idle on some ranks only",
    "half_base": "trains fp32 adapters on a frozen half model",
    "compile": "runs compiled layers",
    "any_optimizer": "takes any optimizer that treats each element alone",
    "shaped_optimizer": "takes optimizers that need each weight's shape",
    "load_weights": "loads only the weights from a checkpoint",
    "export": "exports an fp32 model from a checkpoint",
    "other_ranks": "resumes on another number of ranks",
    "zero_bubble": "splits each backward pass of a pipeline in two, for the input and for the weights",
}
ALL_FEATURES = FEATURES | PRACTICES
Objective = Literal["batches", "tokens", "rank_tokens"]
SCALER_FEATURES = ("static_scale", "scaler_off", "scaler_pickle", "hysteresis", "floor")
CHOICES = {
    "weights": ("fp32", "half"),
    "buffers": ("kept", "half", None),
    "rounding": ("nearest", "stochastic"),
    "scheduler_on_skip": ("holds", "advances"),
    "objective": ("batches", "tokens", "rank_tokens"),
    "short_window": ("mean", "full"),
}


@dataclass(frozen=True, kw_only=True)
class ScalerPolicy:
    """How a dynamic loss scaler differs from `torch.amp.GradScaler`."""

    grows_late: bool = False
    """The first growth after the start or an overflow comes one clean step after the interval."""
    ceiling: float | None = None
    floor_error: str | None = None
    """Part of the message that an overflow at the floor raises. None: the scale just stays there."""


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The promises of one strategy in one precision. The defaults describe autocast without a scaler."""

    weights: Literal["fp32", "half"] = "fp32"
    """The dtype of the weights that layers are handed."""
    fp32_layers: tuple[str, ...] = ()
    """Parts of class names, such as "BatchNorm": those layers keep fp32 weights."""
    buffers: Literal["kept", "half"] | None = None
    """Whether float buffers keep their values or may be rounded to half. By default they may be if the weights are."""
    masters: bool = True
    """The optimizer updates fp32 values. False: it updates the half weights themselves."""
    rounding: Literal["nearest", "stochastic"] = "nearest"
    """How an update is rounded where there are no masters."""
    created_in_half: bool = False
    """The framework's init context gives weights that are half from their creation."""
    scaler: ScalerPolicy | None = None
    skips_without_scaler: bool = False
    """A non-finite step is skipped even where there is no scaler, as in bf16."""
    scheduler_on_skip: Literal["holds", "advances"] = "holds"
    scheduler_per_rank: bool = False
    """Each optimizer step advances the scheduler once for every rank."""
    bitwise_resume: bool = True
    """False for a kernel that rounds differently after a restart. Resumed steps are then judged one by one."""
    features: frozenset[str] = frozenset()
    """Keys of ALL_FEATURES. A scenario that needs another one is not collected."""
    objective: Objective = "batches"
    """What counts alike in a step: each micro-batch, each target, or each target within its rank and then each rank."""
    short_window: Literal["mean", "full"] = "mean"
    """An epoch's short last window is divided by its own number of micro-batches, or by the full number."""
    fp8_multiple: int | None = None
    """Each plain `nn.Linear` whose two sizes are multiples of this number multiplies in fp8. None: no layer does.

    Inputs and weights are cast to e4m3 and gradients to e5m2, each with a scale that fits its present values.
    """

    def __post_init__(self) -> None:
        for field, allowed in CHOICES.items():
            if getattr(self, field) not in allowed:
                raise ValueError(f"Policy.{field} must be one of {allowed}, not {getattr(self, field)!r}")
        if not isinstance(self.scaler, ScalerPolicy | None):
            raise ValueError(f"Policy.scaler must be a ScalerPolicy or None, not {self.scaler!r}")
        if self.fp8_multiple is not None and (type(self.fp8_multiple) is not int or self.fp8_multiple < 1):
            raise ValueError(f"Policy.fp8_multiple must be a positive integer or None, not {self.fp8_multiple!r}")
        if unknown := set(self.features) - set(ALL_FEATURES):
            raise ValueError(f"unknown features {sorted(unknown)}; the known ones are {', '.join(ALL_FEATURES)}")

    @property
    def may_round_buffers(self) -> bool:
        return (self.buffers or self.weights) == "half"

    def keeps_in_fp32(self, layer: str) -> bool:
        """Tell whether layers with this class name are exempt from half weights."""
        return any(part in layer for part in self.fp32_layers)

    def fp8_layers(self, model: nn.Module) -> frozenset[str]:
        """Return the names of the layers that multiply in fp8, in a model as the workload has made it."""
        if not (multiple := self.fp8_multiple):
            return frozenset()
        return frozenset(
            name
            for name, layer in model.named_modules()
            if type(layer) is nn.Linear and layer.in_features % multiple == 0 and layer.out_features % multiple == 0
        )

"""What `halfcheck profile` has found, as report.json stores it under the key "profile". Errors are shares of 1."""

from dataclasses import dataclass

from halfcheck.record.kernels import Fp8Cast

KEY, PAGE = "profile", "profile.html"


@dataclass(frozen=True, kw_only=True)
class Figures:
    """A distance from the gradient of the same script wholly in fp32."""

    whole: float
    worst: float
    worst_tensor: str


@dataclass(frozen=True, kw_only=True)
class PlaceCost:
    """One place that rounds."""

    place: str
    line: int
    """0 for a place that is no line, such as the sum over the ranks."""
    source: str
    context: dict[int, str]
    """The lines around it, by their numbers."""
    modules: list[str]
    dtypes: list[str]
    is_weightless: bool
    """Nothing that it rounds depends on a weight that trains."""
    share: float
    """Of the sum over the tensors of their squared errors."""
    alone: Figures
    """The distance if nothing else rounded."""
    without: Figures
    """The distance if this place computed in fp32."""


@dataclass(frozen=True, kw_only=True)
class Proportion:
    """The error of rounding over several steps. All figures but the first are of the worst tensor."""

    steps: int
    between_batches: float
    """How far the fp32 gradients of two steps in a row are apart."""
    worst_between_batches: float
    repeated: float
    """The share of the squared error that all steps have in common."""
    gradient_repeated: float
    """The same share of the fp32 gradient itself."""
    shrinkage: float
    """The share by which rounding makes the gradient shorter along its own direction. 0 if the steps disagree."""


@dataclass(frozen=True, kw_only=True)
class Span:
    """The magnitudes of some tensors, beside the limits of fp16."""

    smallest: float
    """All but a hundredth of the elements other than zeros are larger."""
    largest: float
    headroom: float
    """In bits. Below 0, the largest overflows."""
    flushed: float


@dataclass(frozen=True)
class LayerRange:
    """One layer's values in half precision. Its gradients are under the loss scale."""

    name: str
    activations: Span | None
    gradients: Span | None


@dataclass(frozen=True, kw_only=True)
class Ranges:
    """How one step sits in the range of fp16."""

    survives: bool
    """No activation overflows, or none whose infinity changes the gradient."""
    scale: float
    lowest_scale: float
    highest_scale: float
    layers: list[LayerRange]


@dataclass(frozen=True, kw_only=True)
class GradientProfile:
    """The cost of rounding to one optimizer's gradient, on one step."""

    optimizer: str
    step: int
    dtype: str
    is_predicted: bool
    """The script ran in another format, and a replay rounded in this one."""
    keeps_choices: bool
    """A `max`, `topk` or `sort` chooses in every replay as it did in the script."""
    has_free_kinks: bool = False
    """An `abs`, `clamp`, `amax` or their like may take another side in each replay."""
    distance: Figures
    replayed: Figures
    """The distance of a replay that rounds at all places. It is less if some rounding is on no tape."""
    places: list[PlaceCost]
    other_places: int
    other_share: float
    layers: dict[str, float]
    ranges: Ranges
    proportion: Proportion | None = None


@dataclass(frozen=True, kw_only=True)
class HalfTensor:
    """A tensor that is updated in half precision, and the share of its update that it loses."""

    kind: str
    """"weight", a key of the optimizer's state, or "average at" and a line."""
    name: str
    dtype: str
    lost: float
    rate: float | None = None
    """For a weight, the peak of the learning rate, at which `lost` holds."""
    end_rate: float | None = None
    lost_at_end: float | None = None
    depends_on_size: bool = False


@dataclass(frozen=True, kw_only=True)
class Profile:
    """All of a script's profile."""

    as_format: str | None
    is_autocast_forced: bool
    is_compiled: bool
    gradients: list[GradientProfile]
    overflow: Ranges | None
    """The ranges of a step whose forward pass overflows fp16."""
    state: list[HalfTensor]
    fp8_casts: list[Fp8Cast]

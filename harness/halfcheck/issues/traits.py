"""What a known issue can ask about a run, whether that is a case of the suite or a user's script."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from halfcheck.spec.case import Case
from halfcheck.spec.policy import PRACTICES
from halfcheck.spec.scenario import Optim, Scenario

SCRIPT = "script"
CONTENTS = (
    *("sgd", "adam", "adamw", "rmsprop", "adafactor", "muon", "other", "momentum", "weight_decay", "groups"),
    *("default", "foreach", "fused", "own"),
    *("accumulation", "clip_norm", "clip_value", "scheduler", "resume", SCRIPT),
    *("inf", "nan", "element", "huge", "tiny", "zero", "vast"),
    *("own_loss", "non_causal", "label_smoothing"),
    *PRACTICES,
)


@dataclass(frozen=True, kw_only=True)
class RunTraits:
    """The names, the size and the contents of a run."""

    scenario: str
    about: str = ""
    strategy: str
    other_strategies: tuple[str, ...] = ()
    """Further strategies whose known issues hold for this run."""
    precision: str
    ranks: int
    contents: frozenset[str] = frozenset()
    """The words out of `CONTENTS` for all that the run has."""
    versions: dict[str, str] = field(default_factory=dict)
    factors: tuple[str, ...] | None = None
    """The values of a combination."""

    @property
    def id(self) -> str:
        return f"{self.scenario}-{self.strategy}-{self.precision}"

    @classmethod
    def of_case(cls, case: Case, versions: dict[str, str]) -> "RunTraits":
        return cls(
            scenario=case.scenario.name,
            about=case.scenario.about,
            strategy=case.strategy,
            other_strategies=(case.same_as,) if case.same_as else (),
            precision=case.precision,
            ranks=case.ranks,
            contents=frozenset(_contents_of_scenario(case.scenario)),
            versions=versions,
            factors=case.scenario.factors,
        )


def contents_of_optimizer(groups: Iterable[Optim | None]) -> set[str]:
    """Return the words for an optimizer's parameter groups. None stands for a group whose settings are not known."""
    groups = list(groups)
    known = [group for group in groups if group]
    has = {
        "other": None in groups,
        "groups": len(groups) > 1,
        "momentum": any(group.momentum for group in known),
        "weight_decay": any(group.weight_decay for group in known),
    }
    words = {word for word, present in has.items() if present}
    return words | {group.kind for group in known} | {group.kernel for group in known}


def _contents_of_scenario(scenario: Scenario) -> set[str]:
    optimizer = scenario.optimizer
    groups = [optimizer, *(replace(optimizer, **dict(group.settings)) for group in optimizer.groups)]
    has = {
        "accumulation": scenario.accumulation > 1,
        "clip_norm": scenario.clip_norm,
        "clip_value": scenario.clip_value,
        "scheduler": scenario.schedule,
        "resume": scenario.save_after is not None,
        "epochs": scenario.epoch,
        "load_weights": scenario.load == "weights" and not scenario.option("module_only"),
        "own_loss": scenario.option("loss") == "subclass",
        "non_causal": scenario.option("non_causal"),
        "label_smoothing": dict(scenario.option("settings", ())).get("label_smoothing_factor"),
        "export": scenario.load == "export",
        "other_ranks": scenario.load == "other_ranks",
    }
    words = {word for word, present in has.items() if present}
    return words | set(scenario.needs) | {event.kind for event in scenario.events} | contents_of_optimizer(groups)

"""Asks strategies what they promise, in their templates, and turns the answers into cases."""

import importlib.metadata
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from halfcheck import loading
from halfcheck.errors import BadInput
from halfcheck.processes.launcher import InProcess, Launcher
from halfcheck.processes.template import TemplateLost
from halfcheck.processes.templates import Call
from halfcheck.spec.case import Case
from halfcheck.spec.factors import Combination, spelled
from halfcheck.spec.policy import Policy
from halfcheck.spec.precision import DTYPES
from halfcheck.spec.scenario import Scenario
from halfcheck.suite.adapter.registry import Source
from halfcheck.suite.adapter.strategy import Strategy
from halfcheck.suite.pairs import covering
from halfcheck.suite.pairs.combining import Combiner, PairPlan, Rejection
from halfcheck.words import some


@dataclass(frozen=True)
class Request:
    scenarios: tuple[Scenario, ...]
    precisions: tuple[str, ...]
    """If this is empty, every precision that a strategy supports is wanted."""
    device: str
    ranks: int
    seed: int
    own_scenarios: bool = False
    """Those that a strategy offers itself are wanted too."""
    pairs: bool = False
    triples: int = 0
    """So many combinations follow those that cover the pairs."""
    combinations: tuple[Combination, ...] = ()


@dataclass
class Declaration:
    """What one strategy says about itself, and the cases that follow from it."""

    source: Source
    versions: dict[str, str]
    shims: tuple[str, ...]
    policies: dict[str, Policy] = field(default_factory=dict)
    cases: list[Case] = field(default_factory=list)
    refusals: dict[str, list[str]] = field(default_factory=dict)
    """Scenario names, by the reason that the framework has for rejecting them."""
    notes: list[str] = field(default_factory=list)
    plans: dict[str, PairPlan] = field(default_factory=dict)
    """The pairs to cover, by precision."""

    def for_report(self) -> dict[str, Any]:
        policies = {name: asdict(each) | {"features": sorted(each.features)} for name, each in self.policies.items()}
        return {"policies": policies, "shims": self.shims, "notes": self.notes, "refusals": self.refusals}


def declare(
    launcher: Launcher | InProcess, sources: list[Source], request: Request, meanwhile: Call = lambda: None
) -> list[Declaration]:
    by_template: dict[str, list[Source]] = {}
    for source in sources:
        by_template.setdefault(source.template, []).append(source)
    calls = {key: partial(_declare_all, group, request) for key, group in by_template.items()}
    try:
        answers = launcher.warm(dict(calls), "warming up", meanwhile)
    except TemplateLost as error:
        raise BadInput(f"while importing a strategy, {error}") from None
    for answer in answers.values():
        if isinstance(answer, Exception):
            raise BadInput(str(answer))
    declared = {declaration.source: declaration for answer in answers.values() for declaration in answer}
    return [declared[source] for source in sources]


def _declare_all(sources: list[Source], request: Request) -> list[Declaration]:
    return [_declare(source, request) for source in sources]


def _declare(source: Source, request: Request) -> Declaration:
    strategy = source.load()
    precisions = strategy.precisions
    if not isinstance(precisions, tuple | list) or not precisions or set(precisions) - set(DTYPES):
        raise BadInput(f"strategy {source.name}: precisions is {precisions!r}; give a tuple of {', '.join(DTYPES)}")
    with loading.blaming(f"strategy {source.name}"):
        versions = {package: importlib.metadata.version(package) for package in ("torch", *strategy.packages)}
        declaration = Declaration(source, versions, tuple(strategy.cpu_shims) if request.device == "cpu" else ())
        for precision in precisions:
            policy = declaration.policies[precision] = strategy.policy(precision)
            if not isinstance(policy, Policy):
                raise BadInput(f"strategy {source.name}: policy({precision!r}) gave {policy!r}, not a halfcheck.Policy")
            if request.precisions and precision not in (*request.precisions, "fp32"):
                continue
            for offered in (*request.scenarios, *(strategy.scenarios() if request.own_scenarios else ())):
                made = _case(source, request, precision, offered)
                if isinstance(made, Case) or made.is_refusal:
                    _add(declaration, made, f"{offered.name}-{precision}")
            if request.pairs or request.combinations:
                _add_combinations(declaration, request, precision)
        declaration.notes = list(strategy.notes())
        strategy.warm_up(request.device)
    return declaration


def combined_case(source: Source, request: Request, precision: str, combination: Combination) -> Case | Rejection:
    """Return the case for one combination. Only a template process can call this."""
    with loading.blaming(f"strategy {source.name}"):
        return _combiner(source, request, precision).case(combination)


def require_a_case(combination: Combination, declarations: dict[str, Declaration]) -> None:
    """Raise if no strategy runs a combination that was asked for, since the others would then pass without it."""
    made = (case.scenario.factors or () for each in declarations.values() for case in each.cases)
    if combination in map(frozenset, made):
        return
    refused: dict[str, list[str]] = {}
    for name, declaration in declarations.items():
        for reason, left_out in declaration.refusals.items():
            if any(each.startswith(_name(combination, "")) for each in left_out):
                refused.setdefault(reason, []).append(name)
    if refused:
        reasons = "; ".join(f"{some(names, 3)}: {reason}" for reason, names in refused.items())
        raise BadInput(f"--combine {spelled(sorted(combination))} cannot run. {reasons}")


def _name(combination: Combination, precision: str) -> str:
    return f"with+{spelled(sorted(combination))}-{precision}"


def _combiner(source: Source, request: Request, precision: str) -> Combiner:
    return Combiner(list(source.load().factor_values()), partial(_case, source, request, precision))


def _add_combinations(declaration: Declaration, request: Request, precision: str) -> None:
    combiner = _combiner(declaration.source, request, precision)
    chosen = list(request.combinations)
    if request.pairs:
        plan = declaration.plans[precision] = combiner.plan()
        chosen += covering.covering_array(plan.space, combiner.is_allowed)
        triples = covering.further_triples(plan.space, combiner.is_allowed, list(chosen), request.seed)
        chosen += islice(triples, request.triples)
    for combination in chosen:
        _add(declaration, combiner.case(combination), _name(combination, precision))


def _add(declaration: Declaration, made: Case | Rejection, name: str) -> None:
    if isinstance(made, Case):
        declaration.cases.append(made)
    else:
        declaration.refusals.setdefault(made.reason, []).append(name)


def _case(source: Source, request: Request, precision: str, offered: Scenario) -> Case | Rejection:
    strategy = source.load()
    scenario = strategy.adapt(offered, precision, request.ranks)
    if scenario is None:
        return Rejection("its own settings leave no room for this")
    if lacking := scenario.features_lacking_in(policy := strategy.policy_in(scenario, precision)):
        return Rejection(f"it does not declare the feature {lacking[0]}")
    if not scenario.applies_to(policy):
        return Rejection(f"this needs a loss scaler, or something else that it does not have in {precision}")
    if reason := _refuses_ranks(strategy, request.ranks) or strategy.refuses(scenario, precision):
        return Rejection(reason, is_refusal=True)
    return Case(scenario, source.name, precision, policy, request.ranks, request.seed, strategy.same_as)


def _refuses_ranks(strategy: Strategy, ranks: int) -> str | None:
    if ranks % strategy.rank_multiple == 0:
        return None
    return f"it groups its ranks, so --world-size has to be a multiple of {strategy.rank_multiple}"

"""A session turns options into cases, and cases into outcomes. Every front end and script goes through it."""

import gc
import math
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, takewhile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import torch

from halfcheck import torch_internals
from halfcheck.errors import BadInput, Unavailable
from halfcheck.issues import files, matching
from halfcheck.issues.traits import RunTraits
from halfcheck.judge.verdict import Verdict
from halfcheck.processes import devices, system, torchrun
from halfcheck.processes.host import Host, LocalHost
from halfcheck.processes.launcher import InProcess, Launcher
from halfcheck.processes.messages import RankPosition
from halfcheck.processes.template import TemplateLost
from halfcheck.processes.worker import NoWorker, Worker
from halfcheck.report import document, outcome
from halfcheck.spec import factors
from halfcheck.spec.case import Case
from halfcheck.spec.scenario import Scenario
from halfcheck.suite import trial
from halfcheck.suite.adapter import registry
from halfcheck.suite.catalog import user_scenarios
from halfcheck.suite.catalog.scenarios import SCENARIOS
from halfcheck.suite.catalog.workloads import hf, hf_models
from halfcheck.suite.declaration import Declaration, Request, combined_case, declare, require_a_case
from halfcheck.suite.options import Options
from halfcheck.suite.pairs.shrinking import Shrinker
from halfcheck.suite.runner import Runner, start_ahead

BASE_TIMEOUT = 120.0  # seconds
# Seconds more for each million parameters and micro-batch: most CPUs multiply fp16 matrices without vector units.
TIMEOUT_PER_MILLION = 5.0
LIMIT_AFTER_A_HANG = 20.0  # seconds for each try in shrinking one: built-in models take a second or two
AHEAD = 2  # cases that train while an earlier one is judged
FEWEST_FOR_THREADS = 2**20  # elements of a weight: below that, the judge's threads only get in the ranks' way


class Session:
    def __init__(
        self,
        options: Options,
        progress: Callable[[str], None] = lambda _: None,
        links: dict[int, Connection] | None = None,
        share: int = 0,
        fitted: trial.Fitted | None = None,
    ) -> None:
        """Check the options. `links` lead to the other ranks under torchrun; `share` picks among the GPUs.

        `fitted` is what another session has already found out about the workload.
        """
        torch_internals.check()
        self.options, self._progress = options, progress
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # for module:name
        _check_combining(options)
        self._sources = self._select()
        self.own_issues = [issue for path in options.known_issues for issue in files.load(Path(path))]
        self.issues = self.own_issues + files.load(files.BUILT_IN)
        position = torchrun.position()
        self.device, self.ranks = self._size(position)
        here = position.local_size if position else self.ranks
        gpus = devices.share(self.device, here, share)
        self.sharing_gpus = 0 < len(gpus) < here
        # Only a built-in workload on the CPU is sure to leave nothing behind in this process.
        apart = options.isolation != "none" and (options.workload or self.device != "cpu")
        self._worker = Worker(devices.environment(self.device, gpus), progress) if apart else NoWorker()
        self.launcher = self._launcher(position, links or {}, gpus)
        # transformers imports the frameworks, which must stay out of this process.
        self._hf_worker = Worker(devices.environment(self.device, gpus), progress)
        try:
            self.fitted = fitted or self._fit_workload(position)
        except BaseException:
            self.close()
            raise
        if not self.fitted or self.fitted.size.largest < FEWEST_FOR_THREADS:
            torch.set_num_threads(1)
        self.scenarios = self.fitted.scenarios if self.fitted else SCENARIOS
        self.declarations: dict[str, Declaration] = {}
        self._request = Request((), (), self.device, self.ranks, options.seed)
        self._shrinkers: dict[tuple[str, str], Shrinker] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End every process that the session has started."""
        self._worker.close()
        self._hf_worker.close()
        self.launcher.close()

    @cached_property
    def hardware(self) -> str:
        """The name of the device, with its driver and libraries."""
        return (self._worker if self.device == "cuda" else NoWorker()).call(
            devices.describe, self.device, self.sharing_gpus
        )

    @property
    def versions(self) -> dict[str, str]:
        """The versions of halfcheck, of Python, and of every package that a strategy uses."""
        declared = {name: version for each in self.declarations.values() for name, version in each.versions.items()}
        return document.own_versions() | declared

    def collect(self) -> list[Case]:
        """Return the cases that the options ask for, with those of the wide grid."""
        options = self.options
        if options.combine:
            wanted: dict[str, Any] = {"combinations": tuple(dict.fromkeys(map(factors.parsed, options.combine)))}
        else:
            wanted = {"scenarios": tuple(self.scenarios), "own_scenarios": not self.fitted}
            wanted |= {"pairs": bool(options.pairs or options.triples), "triples": options.triples or 0}
        cases = self._declare(self._sources, options.precision, **wanted)
        for combination in wanted.get("combinations", ()):
            require_a_case(combination, self.declarations)
        if cases:
            return cases
        if refused := [f"{name}: {why}" for name, each in self.declarations.items() for why in each.refusals]:
            raise BadInput(f"no scenario can run. {'; '.join(refused)}")
        has = "; ".join(f"{name} runs in {', '.join(each.policies)}" for name, each in self.declarations.items())
        raise BadInput(f"no scenario applies to these strategies and precisions: {has}")

    def cases(self, strategy: str, scenarios: Iterable[Scenario | str], precisions: Sequence[str] = ()) -> list[Case]:
        """Return other cases than the options ask for. `strategy` is what --strategy takes.

        A name may also be that of a scenario which the strategy offers itself.
        """
        sources, by_name = registry.select([strategy])[0], {scenario.name: scenario for scenario in self.scenarios}
        chosen = [by_name.get(each, each) if isinstance(each, str) else each for each in scenarios]
        given = [each for each in chosen if isinstance(each, Scenario)]
        names = {each if isinstance(each, str) else None for each in chosen} - {None}
        own = self._declare(sources, precisions, own_scenarios=True) if names else []
        named = [case for case in own if case.scenario.name in names]
        return self._declare(sources, precisions, scenarios=tuple(given)) + named

    def judge(self, case: Case, limit: float = math.inf) -> Verdict:
        """Train and judge one case, or raise `Unavailable` if this machine cannot run it. `limit` caps its timeout."""
        scenario = case.scenario
        issues = self._issues_of(case)
        runner = Runner(
            self.launcher,
            self._hf_worker if scenario.workload in hf_models.WORKLOADS else self._worker,
            self.device,
            lambda finding: bool(matching.explain(finding, issues)),
            lambda text: self._progress(f"{case.id}: {text}"),
            self.fitted.backward_trials if self.fitted else (),
        )
        return runner.run(self.declarations[case.strategy].source, case, min(limit, self._timeout(case)))

    def expect(self, cases: Iterable[Case]) -> None:
        """Start the ranks of the cases that come next, so that they train while an earlier one is judged.

        Code or models of a user's may not bear a second case beside them, and GPUs are for one case at a time.
        """
        if self.device != "cpu" or self.fitted or torchrun.position() or not isinstance(self.launcher, Launcher):
            return
        soon = islice(cases, 1 + AHEAD)
        ours = list(takewhile(lambda case: self.declarations[case.strategy].source.is_built_in, soon))
        self.launcher.keep_ahead([case.id for case in ours])
        for case in ours:
            if not self.launcher.is_ahead(case.id):
                start_ahead(self.launcher, self.declarations[case.strategy].source, case, self._timeout(case))

    def run(self, case: Case) -> outcome.Outcome:
        """Judge one case, and set its verdict against the known issues. A combination that fails is shrunk."""
        result = self._run_alone(case)
        if case.scenario.factors is None:
            return result
        if (key := (case.strategy, case.precision)) not in self._shrinkers:
            traits = self.traits(case)
            possible = (issue for issue in self.issues if replace(issue, factors=(), contains=()).applies(traits))
            self._shrinkers[key] = Shrinker(possible)
        hung = any("hung" in finding["signature"] for finding in result["findings"])
        run = partial(self._run_in_place_of, case, LIMIT_AFTER_A_HANG if hung else math.inf)
        return self._shrinkers[key].look_behind(frozenset(case.scenario.factors), result, run)

    def _run_in_place_of(self, case: Case, limit: float, combination: factors.Combination) -> outcome.Outcome | None:
        source = self.declarations[case.strategy].source
        call = partial(combined_case, source, self._request, case.precision, combination)
        if not isinstance(other := self.launcher.ask(source.template, call), Case):
            return None
        self._progress(f"shrinking: {other.id}")
        return self._run_alone(other, limit)

    def _run_alone(self, case: Case, limit: float = math.inf) -> outcome.Outcome:
        try:
            where = "an emulator" if devices.is_emulated(self.device) else self.device  # which confirms no issue
            result = outcome.settle(self.traits(case), self.judge(case, limit), self._issues_of(case), where)
        except Unavailable as error:
            result = outcome.blank(self.traits(case), "skipped")
            result["reason"] = str(error)
        if result["status"] == "skipped" and self.options.forbid_skips:
            result["status"], result["reason"] = "failed", f"{result['reason']}; --forbid-skips makes that a failure"
        result["command"] = self.command(case)
        return result

    def traits(self, case: Case) -> RunTraits:
        return RunTraits.of_case(case, self.declarations[case.strategy].versions)

    def _timeout(self, case: Case) -> float:
        millions = (self.fitted.size.trainable + self.fitted.size.frozen) / 1e6 if self.fitted else 0
        micro_batches = case.scenario.steps * case.scenario.accumulation
        return self.options.case_timeout or BASE_TIMEOUT + TIMEOUT_PER_MILLION * millions * micro_batches

    def _issues_of(self, case: Case) -> list[matching.Issue]:
        traits = self.traits(case)
        return [issue for issue in self.issues if issue.applies(traits)]

    def _declare(self, sources: list[registry.Source], precisions: Sequence[str], **wanted: Any) -> list[Case]:
        request = replace(self._request, precisions=tuple(precisions), **wanted)
        declared = declare(self.launcher, sources, request, self._warm_up)
        self.declarations |= {each.source.name: each for each in declared}
        return [case for each in declared for case in each.cases]

    def _warm_up(self) -> None:
        """Import what checkpointing and optimizers would in the middle of a case, while the templates start."""
        if isinstance(self._worker, NoWorker) and not torch_internals.dynamo_is_imported():
            torch_internals.import_dynamo()
            gc.freeze()

    def _select(self) -> list[registry.Source]:
        options = self.options
        sources: list[registry.Source] = []
        self.not_installed: list[registry.Source] = []
        if options.strategy or not options.deepspeed_config:
            sources, self.not_installed = registry.select(options.strategy)
        if options.deepspeed_config:
            sources.append(registry.configured("deepspeed_config", options.deepspeed_config))
        if options.forbid_skips and self.not_installed:
            missing = sorted({package for source in self.not_installed for package in source.missing})
            raise BadInput(f"--forbid-skips, and some strategies are not installed: pip install {' '.join(missing)}")
        return sources

    def _size(self, position: RankPosition | None) -> tuple[str, int]:
        options = self.options
        asked = options.world_size
        if options.isolation == "none":
            if position or asked not in (None, 1):
                raise BadInput("--isolation none runs one rank in this process; drop --world-size and torchrun")
            asked = 1
        if not position:
            return devices.choose(options.device), asked or devices.DEFAULT_RANKS
        world = int(os.environ["WORLD_SIZE"])
        if asked not in (None, world):
            raise BadInput(f"--world-size {asked} contradicts torchrun's {world} ranks; leave it out")
        return devices.choose(options.device), world

    def _fit_workload(self, position: RankPosition | None) -> trial.Fitted | None:
        options = self.options
        if options.shrink and not (options.workload or "").startswith(hf.PREFIX):
            raise BadInput("--shrink builds a Hugging Face model from its config; give --workload hf:NAME_OR_FOLDER")
        if not options.workload:
            if options.steps:
                raise BadInput("--steps sets the length of a --workload run; built-in scenarios have their own")
            return None
        reference = user_scenarios.absolute(options.workload, options.shrink)
        self._progress(f"trying {options.workload} in fp32")
        here = position.local_size if position else self.ranks
        in_memory = here if self.device == "cpu" else 0
        try:
            system.give_back_freed_memory()
            self._worker.call(system.give_back_freed_memory)
            return self._worker.call(
                trial.fit, reference, self.device, self.ranks, in_memory, options.seed, options.steps
            )
        except TemplateLost as error:
            raise BadInput(f"while trying {options.workload}, {error}") from None

    def _launcher(
        self, position: RankPosition | None, links: dict[int, Connection], gpus: list[str]
    ) -> Launcher | InProcess:
        if self.options.isolation == "none":
            return InProcess(self.device)
        positions = [position] if position else [RankPosition(rank, rank, self.ranks) for rank in range(self.ranks)]
        local = LocalHost(positions, self.device, gpus, self.options.isolation == "spawn", self._progress)
        remote: list[Host] = [torchrun.RemoteHost(rank, link) for rank, link in links.items()]
        # Built-in models are so small that any number of sessions fit on one GPU.
        in_turns = gpus if self.options.workload and not position else []
        return Launcher(local, self.ranks, remote, in_turns, torchrun.own_address(links.values()))

    def command(self, case: Case) -> str:
        """Return the command line that runs this case alone."""
        options, source = self.options, self.declarations[case.strategy].source
        words = ["halfcheck"]
        if source.arguments:
            words += ["--deepspeed-config", str(options.deepspeed_config)]
        else:
            words += ["--strategy", source.given or source.name]
        words += ["--device", self.device, "--world-size", str(self.ranks), "--seed", str(options.seed)]
        for flag, value in (("--workload", options.workload), ("--steps", options.steps)):
            words += [flag, str(value)] if value else []
        if options.shrink:
            words.append("--shrink")
        words += [word for path in options.known_issues for word in ("--known-issues", path)]
        if case.scenario.factors is not None:
            words += [] if case.precision == "fp32" else ["--precision", case.precision]
            return shlex.join([*words, "--combine", factors.spelled(case.scenario.factors)])
        return shlex.join([*words, *(["--wide"] if case.scenario.wide else []), "-k", f"[{case.id}]"])


def _check_combining(options: Options) -> None:
    given = {"--pairs": options.pairs, "--triples": options.triples, "--combine": options.combine}
    flags = [flag for flag, value in given.items() if value]
    if not all(map(str.strip, options.combine)):
        raise BadInput("--combine is empty; give it values such as adam+clip_norm, or `nothing` for plain training")
    if options.combine and len(flags) > 1:
        raise BadInput(f"--combine runs only the values that it is given; leave out {flags[0]}")
    if flags and (options.workload or options.deepspeed_config):
        other = "--workload" if options.workload else "--deepspeed-config"
        raise BadInput(f"{flags[0]} chooses the models and the settings itself; run {other} without it")

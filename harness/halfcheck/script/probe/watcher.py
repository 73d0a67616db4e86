"""The state of the watching in one process, and all that frameworks can tell it."""

import functools
import importlib.metadata
import itertools
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer
from torch.utils._python_dispatch import _disable_current_modes

from halfcheck.errors import BadInput, NoReference
from halfcheck.record.step import Clip, Setup
from halfcheck.script.framework import Engine, Framework
from halfcheck.script.messages import Crashed
from halfcheck.script.probe import places
from halfcheck.script.probe.autograd import setting
from halfcheck.script.probe.frameworks import GROUP, Frameworks
from halfcheck.script.probe.held import Held, weights_in
from halfcheck.script.probe.ledger import Ledger
from halfcheck.script.probe.link import Link
from halfcheck.script.probe.names import Names
from halfcheck.script.probe.optimizers import Tracked, Usage, rate, unwrapped
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.replays import Replays
from halfcheck.script.probe.scalers import TorchScaler
from halfcheck.script.probe.step import Step
from halfcheck.spec.objective import Promise
from halfcheck.suite.catalog import memory

# Loading a checkpoint may step an optimizer on zeros, but not this often.
MOST_EMPTY_STEPS = 32


class Watcher:
    def __init__(self) -> None:
        self.setup = Setup(versions={"torch": torch.__version__})
        self.frameworks = Frameworks()
        self.recorder = ScriptRecorder(self.frameworks, self.setup)
        self.ledger, self.names, self.usage, self.link = Ledger(), Names(), Usage(), Link()
        self.is_plumbing = self.frameworks.is_plumbing
        self.busy = self.recording = self.reentrant = self._clipping = False
        self.scale_read_since: set[str] = set()
        """This holds "step" and "pass" if the script has asked for the loss scale since the last of each."""
        self.promise: Promise | None = None
        self.step: Step | None = None
        self.last_scaler: torch.amp.GradScaler | None = None
        """The scaler that last scaled a loss."""
        self._tracked: weakref.WeakKeyDictionary[Optimizer, Tracked] = weakref.WeakKeyDictionary()
        self._readers: weakref.WeakKeyDictionary[Any, TorchScaler] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._stepped = self._empty_steps = 0

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Do our own work where the script's modes and our wrappers do not see it."""
        try:
            with setting(self, busy=True), _disable_current_modes(), torch.no_grad(), torch._C._DisableAutocast():
                yield
        except (BadInput, NoReference) as error:
            self.cannot_follow(str(error))
        except Exception:
            self.cannot_follow(f"halfcheck failed at {places.place()}; please report this\n{traceback.format_exc()}")

    def attach(self, module: Any) -> None:
        for point in importlib.metadata.entry_points(group=GROUP, name=module.__name__):
            try:
                framework: Framework = point.load()()
                framework.attach(self, module)
            except Exception:
                self.cannot_follow(f"{point.value} cannot attach to {point.name}\n{traceback.format_exc()}")
            self.frameworks.loaded.append(framework)
            for package in framework.packages:
                with suppress(importlib.metadata.PackageNotFoundError):
                    self.setup.versions[package] = importlib.metadata.version(package)

    def track(self, optimizer: Optimizer) -> Tracked:
        """Note an optimizer. Taping begins with the first, so that loading data and models runs at full speed."""
        if not self.recording:
            self.recording = True
            self.recorder.__enter__()
            torch._C._set_graph_executor_optimize(False)  # TorchScript's fused graphs would hide their operators
        if optimizer not in self._tracked:
            rates = [rate(group) for group in optimizer.param_groups]
            self._tracked[optimizer] = Tracked(places.place(), rates)
            held = (x for group in optimizer.param_groups for x in group["params"] if x.requires_grad)
            with self.aside():
                memory.require_room_to_watch(sum(getattr(x, "_local_tensor", x).numel() for x in held))
        return self._tracked[optimizer]

    def optimizers(self) -> Iterator[tuple[Tracked, Engine | None, Held]]:
        for optimizer, tracked in list(self._tracked.items()):
            engine = self.frameworks.engine(optimizer)
            yield tracked, engine, self.held_by(optimizer, engine)

    def held_by(self, optimizer: Optimizer, engine: Engine | None) -> Held:
        if engine:
            return dict(engine.masters)
        tensors = (x for group in optimizer.param_groups for x in group["params"])
        return {x: self.frameworks.pieces(self.ledger.working.get(x, x)) for x in tensors}

    def all_held(self) -> set[Hashable]:
        return {weight for _, _, held in self.optimizers() for weight in weights_in(held)}

    def waiting(self) -> list[str]:
        """Return where the optimizers were made that have yet to step, and alone hold a weight of some model."""
        weights = {tracked: weights_in(held) for tracked, _, held in self.optimizers()}
        stepped = {weight for tracked, own in weights.items() if tracked.number is not None for weight in own}
        due = {tracked: [x for x in own if x not in stepped] for tracked, own in weights.items()}
        self.names.learn(weight for own in due.values() for weight in own)
        known = self.names.homes.keys() | self.usage.reached.keys()
        return [tracked.created_at for tracked, own in due.items() if not known.isdisjoint(own)]

    def reader(self, scaler: Any) -> Any:
        """Return the `LossScaler` for a GradScaler, and any other as it is."""
        if not isinstance(scaler, torch.amp.GradScaler):
            return scaler
        return self._readers.setdefault(scaler, TorchScaler(scaler, next(self._numbers)))

    def look(self) -> None:
        self.ledger.look(list(held) for _, engine, held in self.optimizers() if not engine)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) if self.busy else wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)

    def saw(self, name: str, words: str, precision: str | None = None) -> None:
        self.setup.frameworks[name] = words
        if precision in ("fp16", "bf16"):
            self.setup.asked.setdefault(precision, words)

    @contextmanager
    def promising(self, promise: Promise) -> Iterator[None]:
        outer = self.promise if self.promise and not self.promise.any_caller else None
        with setting(self, promise=outer or promise):
            yield

    @contextmanager
    def stepping(self, optimizer: Any, skipped: Callable[[], bool] | None = None) -> Iterator[None]:
        if self.step:
            yield
            return
        if self.recorder.in_backward:
            self.cannot_follow(f"an optimizer steps inside the backward pass, at {places.place()}")
        optimizer = unwrapped(optimizer)
        tracked = self.track(optimizer)
        with ExitStack() as stack:
            with self.aside():
                self._find_working_weights(optimizer)
                step = Step(self, optimizer, tracked)
                scaled = any(each.loss.scale != 1 for each in step.window.passes)
                self._bind(step, step.engine.scaler if step.engine else self.last_scaler if scaled else None)
                if tracked.scaler and tracked.provoke == "growth":
                    stack.enter_context(tracked.scaler.hastened())
                    step.engine = self.frameworks.engine(optimizer)
            stack.enter_context(setting(self, step=step))
            try:
                yield
            except Exception:
                settings = self.frameworks.settings(optimizer, optimizer.param_groups[0])
                self.link.send(Crashed(traceback.format_exc(), self.setup, settings))
                raise
        with self.aside():
            self._finish(step, skipped)

    def scaled_by(self, scaler: torch.amp.GradScaler) -> None:
        """Note the scaler through which the present step is taken."""
        if self.step and not self.step.tracked.scaler:
            with self.aside():
                self._bind(self.step, scaler)

    def clipping(self, limit: float, clip: Callable[[], Any], by_value: bool = False) -> Any:
        if self._clipping or not self.recording:
            return clip()
        with self.aside():
            self.look()
        with setting(self, _clipping=True):
            norm = clip()
        with self.aside():
            total = None if norm is None or hasattr(norm, "placements") else float(norm)  # a DTensor's is global
            record = Clip(places.place(), float(limit), by_value, total, scale_was_read="step" in self.scale_read_since)
            if not self.ledger.after_clipping(record) and not self.step:
                self.setup.remarks.add(f"the clipping at {record.place} found no gradient that a step had yet to use")
        return norm

    def overflow_is_due(self) -> bool:
        return any(tracked.provoke == "overflow" for tracked in self._tracked.values())

    def rounded(self, name: str, buffer: torch.Tensor) -> None:
        self.recorder.note_rounded(name, buffer)

    def doubt(self, reason: str) -> None:
        self.setup.inconclusive.add(reason)

    def cannot_follow(self, reason: str) -> NoReturn:
        self.link.give_up(reason)

    def _find_working_weights(self, optimizer: Optimizer) -> None:
        """Pair masters that the script keeps by hand with the half weights whose gradients it copies to them."""
        tensors = (x for group in optimizer.param_groups for x in group["params"] if x.grad is not None)
        if (unheld := self.usage.reached.keys() - self.all_held()) and not self.frameworks.engine(optimizer):
            self.ledger.pair([x for x in tensors if x not in self.usage.reached], list(filter(torch.is_tensor, unheld)))

    def _bind(self, step: Step, scaler: Any) -> None:
        reader = scaler and self.reader(scaler)
        step.tracked.scaler, step.scaler_state = reader, reader and reader.read()

    def _finish(self, step: Step, skipped: Callable[[], bool] | None) -> None:
        tracked, passes = step.tracked, step.window.passes
        if step.window.is_empty:
            self._empty_steps += 1
            if self._empty_steps > MOST_EMPTY_STEPS and not self.usage.last_pass:
                self.cannot_follow(f"the optimizer steps at {places.place()}, without any backward pass")
            # Every step is like this if the optimizer's weights have been replaced, or are cut off from the loss.
            if not (self.usage.last_pass and self.usage.reached.keys().isdisjoint(step.shapes)):
                return
        if tracked.number is None:
            tracked.number, self._stepped = self._stepped, self._stepped + 1
        record = step.record(tracked.number)
        record.says_skipped = bool(skipped()) if skipped else None
        tracked.provoke, tracked.has_injected_inf = self.link.report(record, Replays(passes, self.names)).provoke, False
        for taped in passes:
            taped.used_in = self.recorder.steps if taped.used_in is None else taped.used_in
        tracked.passes, tracked.sites, tracked.last_step = [], {x.site for x in passes}, self.recorder.steps
        self.ledger.after_step(id(tracked), () if step.engine else step.held)
        self.recorder.end_step()
        self.scale_read_since.clear()
        tracked.last_rates = [group.lr for group in record.groups]

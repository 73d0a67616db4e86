"""Follows each gradient from the backward passes that made it to the step that uses it.

It goes by the values in `.grad`, so it sees a change however the script made it.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

from halfcheck.record.step import Clip, Edit
from halfcheck.script.probe.passes import TapedPass
from halfcheck.spec.precision import HALF
from halfcheck.tensors.store import LazyTensor, TensorFile, load
from halfcheck.tensors.values import is_empty, local, norm, same, wide


@dataclass(eq=False)
class Account:
    """The history of one tensor's gradient since it was last cleared or used."""

    seen: LazyTensor | None = None
    """The gradient as it was at the last look."""
    passes: list[TapedPass] = field(default_factory=list)
    total: LazyTensor | None = None
    """The gradient straight after the last of those passes."""
    foreign: LazyTensor | None = None
    """The part of that total which the passes did not make."""
    divisor: float = 1.0
    """What a scaler has since divided it by."""
    unscaled: bool = False
    clips: list[Clip] = field(default_factory=list)
    edit: Edit | None = None
    left_over: str | None = None
    """The place of a backward pass whose gradient was used in a step, and never cleared."""
    used_by: set[int] = field(default_factory=set)
    cleared: list[TapedPass] = field(default_factory=list)

    def gradient(self, file: TensorFile) -> LazyTensor | None:
        """Return what the passes have added up to, unscaled as the script did it."""
        if self.total is None or (self.foreign is None and self.divisor == 1):
            return self.total
        return file.copy((wide(self.total) - _or_zero(self.foreign)) / self.divisor)

    def note_edit(self, now: LazyTensor | None) -> None:
        if (limit := _clamped_at(self.seen, now)) is not None and self.passes and not self.used_by:
            scaled = self.passes[-1].loss.scale != 1 and not (self.unscaled or self.edit)
            self.clips.append(Clip(f"a line after {self.passes[-1].place}", limit, True, None, scaled, True, True))
        before, after = (0.0 if each is None else norm(each) for each in (self.seen, now))
        if self.edit and self.edit.after:  # a scaler or a clip may have come between the two
            before = before / self.edit.factor if self.edit.before else 0.0
        self.edit, self.seen = Edit(before, after, not self.unscaled), now


class Ledger:
    def __init__(self) -> None:
        self.accounts: dict[torch.Tensor, Account] = {}
        self.working: dict[torch.Tensor, torch.Tensor] = {}
        """For each master that the script keeps by hand, the half weight in which its gradient arises."""
        self.computed: dict[torch.Tensor, tuple[TapedPass, LazyTensor]] = {}
        """What `autograd.grad` last returned for each tensor, which the script may go on to put into `.grad`."""

    def pair(self, masters: list[torch.Tensor], weights: list[Any]) -> None:
        """Match each master to a weight that is its rounded value and, among equal ones, has the likest gradient."""
        for master in (each for each in masters if each not in self.working):
            copies = [x for x in weights if x.dtype in HALF and same(local(master).to(x.dtype), local(x))]
            if copies := [x for x in copies if x.grad is not None]:
                own = _flat_gradient(master)
                self.working[master] = max(copies, key=lambda x: float(F.cosine_similarity(own, _flat_gradient(x), 0)))
                self.accounts.pop(master, None)

    def look(self, optimizers: Iterable[list[torch.Tensor]]) -> None:
        """Note what the script itself has done to the gradients of these optimizers' tensors."""
        file = TensorFile()
        for tensors in optimizers:
            accounts = {tensor: self.accounts.setdefault(tensor, Account()) for tensor in tensors}
            filled = [tensor for tensor, account in accounts.items() if not is_empty(account.seen)]
            # Clearing does not show on a gradient that was zero, or of which this rank holds no part.
            all_cleared = bool(filled) and all(is_empty(self._gradient(tensor)) for tensor in filled)
            for tensor, account in accounts.items():
                now = self._gradient(tensor)
                if is_empty(now) and (all_cleared or not same(now, account.seen)):
                    lost = [] if account.used_by else account.cleared + account.passes
                    self.accounts[tensor] = Account(_copy(now, file), cleared=lost)
                elif not same(now, account.seen) and not self._adopt(tensor, now, file):
                    account.note_edit(_copy(now, file))

    def before_pass(self) -> None:
        file = TensorFile()
        for tensor, account in self.accounts.items():
            empty = is_empty(account.seen)
            start = None if empty else account.seen
            if account.used_by:
                place = account.passes[-1].place if account.passes else account.left_over
                # A script that scales down the last step's gradient means to keep some of it.
                left_over = None if empty or account.edit else place
                self.accounts[tensor] = Account(account.seen, foreign=start, left_over=left_over, edit=account.edit)
            elif not same(account.seen, account.total):
                foreign = _or_zero(account.foreign) + _or_zero(start) - _or_zero(account.total)
                account.foreign = file.copy(foreign) if isinstance(foreign, torch.Tensor) else None

    def after_pass(self, taped: TapedPass, reached: Iterable[torch.Tensor]) -> None:
        for tensor in reached:
            self.accounts[tensor].passes.append(taped)
        file = TensorFile()
        for tensor, account in self.accounts.items():
            account.seen = account.total = _copy(self._gradient(tensor), file)

    def after_unscaling(self, tensors: Iterable[torch.Tensor]) -> None:
        for account, before, after in self._changes():
            account.divisor *= ratio if 0 < (ratio := norm(before) / (norm(after) or math.nan)) < math.inf else 1
        for tensor in tensors:
            self.accounts.get(tensor, Account()).unscaled = tensor not in self.working

    def after_clipping(self, clip: Clip) -> bool:
        """Tell whether there was any gradient left to clip."""
        waiting = [account for account in self.accounts.values() if account.passes and not account.used_by]
        cut = [account for account, _, _ in self._changes() if account in waiting]
        clip.cut = any(not account.edit for account in cut)
        clip.scaled = any(x.passes[-1].loss.scale != 1 and not (x.unscaled or x.edit) for x in cut)
        for account in cut or waiting:
            account.clips.append(clip)
        return bool(waiting)

    def after_step(self, optimizer: int, tensors: Iterable[torch.Tensor]) -> None:
        file = TensorFile()
        for tensor in tensors:
            if account := self.accounts.get(tensor):
                if not same(now := self._gradient(tensor), account.seen):  # some optimizers work in its memory
                    account.seen = _copy(now, file)
                account.used_by.add(optimizer)
                account.edit = None

    def _adopt(self, tensor: torch.Tensor, now: torch.Tensor | None, file: TensorFile) -> bool:
        """Tell whether the script has stored or added a computed gradient, and if so count that as a pass."""
        account, (taped, gradient) = self.accounts[tensor], self.computed.pop(tensor, (None, None))
        if taped is None or gradient is None:
            return False
        if same(now, gradient):
            account = self.accounts[tensor] = Account()
        else:
            untouched = None if account.used_by or account.edit else account.seen
            if untouched is None or not same(now, load(untouched) + load(gradient)):
                return False
        account.passes.append(taped)
        account.seen = account.total = _copy(now, file)
        return True

    def _gradient(self, tensor: torch.Tensor) -> torch.Tensor | None:
        gradient = self.working.get(tensor, tensor).grad
        return None if gradient is None else local(gradient)

    def _changes(self) -> Iterator[tuple[Account, LazyTensor, torch.Tensor]]:
        file = TensorFile()
        for tensor, account in self.accounts.items():
            before, after = account.seen, self._gradient(tensor)
            if before is not None and after is not None and not same(before, after):
                account.seen = file.copy(after)
                yield account, before, after


def _clamped_at(old: LazyTensor | None, new: LazyTensor | None) -> float | None:
    """Return the limit, if the one gradient is the other clipped by value."""
    if old is None or new is None or is_empty(old) or not new.dtype.is_floating_point:
        return None
    before, after = load(old), load(new)
    limit, sizes = after.abs().max().item(), before[before != 0].abs()
    # Where all elements are alike in size, as in the bias of two classes, any division would look the same.
    return limit if 2 * sizes.min() < sizes.max() < math.inf and same(before.clamp(-limit, limit), after) else None


def _flat_gradient(tensor: Any) -> torch.Tensor:
    return local(tensor.grad).double().flatten()


def _copy(gradient: torch.Tensor | None, file: TensorFile) -> LazyTensor | None:
    return None if gradient is None else file.copy(gradient)


def _or_zero(gradient: LazyTensor | None) -> torch.Tensor | float:
    return 0.0 if gradient is None else wide(gradient)

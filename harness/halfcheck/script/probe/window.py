"""What led up to an optimizer step: its backward passes, its gradients, and what the script did to them."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from halfcheck.record.step import Clip, Edit
from halfcheck.script.probe.held import Held, weights_in
from halfcheck.script.probe.ledger import Account, Ledger
from halfcheck.script.probe.passes import TapedPass
from halfcheck.tensors.store import LazyTensor, TensorFile
from halfcheck.tensors.values import is_empty, local, norm


@dataclass
class Window:
    passes: dict[TapedPass, set[Hashable]] = field(default_factory=dict)
    """Each pass, with the weights for which it counts."""
    gradients: dict[torch.Tensor, LazyTensor | None] = field(default_factory=dict)
    unseen: set[Hashable] = field(default_factory=set)
    left_over: dict[Hashable, str] = field(default_factory=dict)
    cleared: list[TapedPass] = field(default_factory=list)
    clips: list[Clip] = field(default_factory=list)
    edit: Edit | None = None
    unscaled: bool = False

    @property
    def is_empty(self) -> bool:
        from_other_ranks = not all(map(is_empty, self.gradients.values()))
        return not (self.passes or self.cleared or self.unseen or self.left_over or from_other_ranks)

    def lost_micro_batches(self, weights: set[Hashable]) -> list[TapedPass]:
        """Return the cleared passes that were made just as those which count, and that nothing else has used."""
        kept = {(each.site, frozenset(each.leaves)) for each in self.passes}
        unused = (each for each in self.cleared if each.used_in is None and each.reached <= weights)
        unused = (each for each in unused if each not in self.passes)  # it was dropped for some weights only
        return [each for each in unused if not kept or (each.site, frozenset(each.leaves)) in kept]


def from_ledger(ledger: Ledger, held: Held, optimizer: int, all_held: set[Hashable]) -> Window:
    window, edits, file = Window(), [], TensorFile()
    for tensor, pieces in held.items():
        account, weights = ledger.accounts.get(tensor) or Account(), {piece.weight for piece in pieces}
        if optimizer in account.used_by:  # no backward pass since its last step
            if account.edit:
                window.unseen |= weights
            elif not is_empty(account.seen) and account.passes:
                window.left_over |= dict.fromkeys(weights, account.passes[-1].place)
            window.gradients[tensor] = None
            continue
        for taped in account.passes:
            window.passes.setdefault(taped, set()).update(weights)
        window.gradients[tensor] = account.gradient(file)
        window.left_over |= dict.fromkeys(weights if account.left_over else (), account.left_over or "")
        window.unseen |= weights if account.edit and not account.passes and account.total is None else set()
        window.cleared += (each for each in account.cleared if each not in window.cleared)
        window.clips += (each for each in account.clips if each not in window.clips)
        window.unscaled |= account.unscaled
        if tensor in ledger.working and account.seen is not None and tensor.grad is not None:
            edits.append(Edit(norm(account.seen), norm(local(tensor.grad)), False))
        elif account.edit and account.passes:
            edits.append(account.edit)
    if edits:
        before, after = math.hypot(*(x.before for x in edits)), math.hypot(*(x.after for x in edits))
        window.edit = Edit(before, after, all(x.scaled for x in edits))
    own = set(weights_in(held))
    # A generator's pass also fills its discriminator's gradients, and those have to be cleared.
    for spent, weights in window.passes.items():
        later = (x for x in window.passes if spent.used_in is not None and x.steps_before > spent.used_in)
        if (spent.reached & all_held) - own and any(each.reached & all_held <= own for each in later):
            window.left_over |= dict.fromkeys(weights, spent.place)
    return window

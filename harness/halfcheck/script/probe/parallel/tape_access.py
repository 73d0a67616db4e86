"""What the taping of collectives needs of the script's recorder."""

from typing import Any, Protocol

import torch

from halfcheck.script.probe.scopes import Scope
from halfcheck.tape.tape import Operator, Value
from halfcheck.tensors.store import LazyTensor


class TapeAccess(Protocol):
    """`ScriptRecorder` has these members, and says what they do."""

    operators: list[Operator]
    scope: Scope

    def is_taped(self, x: Any) -> bool: ...

    def is_weight(self, tensor: torch.Tensor) -> bool: ...

    def value_of(self, tensor: torch.Tensor) -> Value: ...

    def value_or_constant(self, tensor: torch.Tensor, past_detach: bool) -> Value: ...

    def writable(self, tensor: torch.Tensor, past_detach: bool) -> Value: ...

    def assign(self, tensor: torch.Tensor, value: Value) -> None: ...

    def replace_memory(self, tensor: torch.Tensor, value: Value) -> bool: ...

    def copy_of(self, tensor: torch.Tensor) -> LazyTensor: ...

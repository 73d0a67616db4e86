"""set_state_dict raises on what get_state_dict gave, if some weight has not had a gradient yet.

Adam has no state for such a weight, and the load insists on one.
"""

import sys

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict


def start() -> tuple[torch.nn.ModuleDict, torch.optim.Optimizer]:
    model = torch.nn.ModuleDict({name: torch.nn.Linear(1, 1, bias=False) for name in ("used", "idle")})
    return model, torch.optim.Adam(model.parameters())


model, optimizer = start()
model.used(torch.ones(1)).backward()
optimizer.step()
saved = dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer), strict=True))

try:
    set_state_dict(*start(), **saved)
    sys.exit("fault not shown: the load does not raise")
except RuntimeError as error:
    print(f"observed RuntimeError: {str(error)[:70]}, expected it to load")

model, optimizer = start()
set_state_dict(model, optimizer, **saved, options=StateDictOptions(strict=False))
optimizer.state.pop(model.idle.weight, None)
print("workaround (strict=False): loaded")
assert optimizer.state[model.used.weight]["step"] == 1, "the workaround failed"

"""set_state_dict raises on what get_state_dict gave, if some weight has not had a gradient yet.

Adam has no state for such a weight, and the load insists on one.
"""

import sys
import tempfile

import torch
from torch.distributed import checkpoint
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

with tempfile.TemporaryDirectory() as folder:
    checkpoint.save({"optimizer": saved["optim_state_dict"]}, checkpoint_id=folder, no_dist=True)
    try:
        checkpoint.load({"optimizer": get_state_dict(*start())[1]}, checkpoint_id=folder, no_dist=True)
        sys.exit("fault not shown: the distributed checkpoint loads")
    except checkpoint.CheckpointException as error:
        print(f"a distributed checkpoint raises too: {str(error).splitlines()[-1]}")

model, optimizer = start()
set_state_dict(model, optimizer, **saved, options=StateDictOptions(strict=False))
optimizer.state.pop(model.idle.weight, None)
print("workaround (strict=False): loaded")
assert optimizer.state[model.used.weight]["step"] == 1, "the workaround failed"

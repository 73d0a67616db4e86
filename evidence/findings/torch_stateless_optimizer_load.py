"""set_state_dict cannot load the full state dict that get_state_dict gave, if the optimizer is SGD without momentum.

It looks among the optimizer's tensors for the device to load to, and there are none.
"""

import sys

import torch
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import fully_shard

torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = fully_shard(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters())
whole = states.StateDictOptions(full_state_dict=True)
weights, state = states.get_state_dict(model, optimizer, options=whole)
try:
    states.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=whole)
except AssertionError as error:
    print(f"set_state_dict raises {error!r}, expected it to load")
else:
    sys.exit("fault not shown: the state dict loads")
missing = states.set_model_state_dict(model, weights, options=whole).missing_keys
print(f"workaround (load only the model): {len(missing)} keys are missing")
assert not missing, "the workaround failed"

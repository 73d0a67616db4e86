"""The stand-in for cuDNN's recurrent kernel is the same network in torch's own operators."""

from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.errors import NoReference
from halfcheck.tape.tape import Operator

NETWORKS: tuple[Any, ...] = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)  # by cuDNN's mode
WEIGHTS_WITH_BIASES = 4  # of one layer; a projection adds one, with or without biases


def unrolled(_: Operator, given: dict[str, Any]) -> Any:
    """Compute from the single weights. The kernel reads their flat copy, for which torch has no derivative."""
    if given["dropout"] and given["train"] and given["num_layers"] > 1:
        raise NoReference(
            "cuDNN's recurrent kernel keeps its dropout masks to itself. Call the module and not its `forward`, "
            "or set torch.backends.cudnn.enabled = False"
        )
    network = NETWORKS[given["mode"]]
    state = (given["hx"], given["cx"]) if network is torch.lstm else given["hx"]
    has_biases = given["weight_stride0"] >= WEIGHTS_WITH_BIASES
    shared = (state, given["weight"], has_biases, given["num_layers"], 0.0, given["train"], given["bidirectional"])
    with torch_internals.without_cudnn():
        if given["batch_sizes"]:
            return network(given["input"], torch.tensor(given["batch_sizes"], device="cpu"), *shared)
        return network(given["input"], *shared, given["batch_first"])

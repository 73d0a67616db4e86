"""Supplies cuDNN's recurrent kernel, and the fused cells that a GPU uses where cuDNN is switched off."""

from contextlib import contextmanager
from functools import cache, partial

import torch
from emulated_kernels import aten, register, register_choices, to_host, torchs_choice, uses_tf32

MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # in cuDNN's order
LSTM = MODES.index("lstm")


def choose(mode, is_packed, *args):
    operator = getattr(getattr(aten, MODES[mode]), "data" if is_packed else "input")
    if not torch.backends.cudnn.enabled:
        return torchs_choice(operator, *args)
    if is_packed:
        x, sizes, state, weights, _, layers, dropout, train, both_ways = args
        sizes, batch_first = sizes.tolist(), False
    else:
        x, state, weights, _, layers, dropout, train, both_ways, batch_first = args
        sizes = []
    hidden, cell = state if mode == LSTM else (state, None)
    size = (hidden if cell is None else cell).shape[-1]
    projection = 0 if hidden.shape[-1] == size else hidden.shape[-1]
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        x, hidden, cell = (None if each is None else each.to(dtype) for each in (x, hidden, cell))
        buffer, weights = flattened(weights, dtype)
    else:
        with torch.no_grad():
            buffer = torch.cat([weight.flatten() for weight in weights])
    per_layer = len(weights) // layers // (1 + both_ways)
    generator = dropout_state(x.device) if dropout and train else None
    settings = (mode, size, projection, layers, batch_first, dropout, train, both_ways, sizes, generator)
    with torch._C._DisableAutocast():
        results = aten._cudnn_rnn(x, weights, per_layer, buffer, hidden, cell, *settings)
    return results[: 3 if mode == LSTM else 2]


def flattened(weights, dtype):
    """Copy the weights into one buffer as autocast does: through aliases that autograd does not know as views."""
    buffer = weights[0].new_zeros(sum(weight.numel() for weight in weights), dtype=dtype)
    aliases, start = [], 0
    for weight in weights:
        alias = buffer.new_empty(0).set_(buffer.untyped_storage(), start, weight.shape)
        aliases.append(alias.copy_(weight))
        start += weight.numel()
    return buffer, aliases


@cache
def dropout_state(device):
    """cuDNN has a generator of its own, which each call advances in place."""
    return torch.zeros(1, dtype=torch.uint8, device=device)


def unrolled(x, weights, per_layer, hidden, cell, settings, seed):
    mode, _, _, layers, batch_first, dropout, train, both_ways, sizes = settings
    operator = getattr(aten, MODES[mode])
    shared = ([hidden, cell] if mode == LSTM else hidden, weights, per_layer >= 4, layers, dropout, train, both_ways)
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(int(to_host(seed)[0]))
    try:
        if sizes:
            return torchs_choice(operator.data, x, torch.tensor(sizes, device="cpu"), *shared)
        return torchs_choice(operator.input, x, *shared, batch_first)
    finally:
        torch.set_rng_state(state)


@contextmanager
def cudnns_precision():
    """Make the matrix products follow cuDNN's setting for TF32."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32" if uses_tf32(torch.backends.cudnn.rnn) else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def rnn(x, weights, per_layer, buffer, hidden, cell, *rest):
    *settings, generator = rest
    seed = x.new_zeros(1, dtype=torch.uint8) if generator is None else generator.add_(1).clone()
    with cudnns_precision(), torch.no_grad():
        results = unrolled(x, weights, per_layer, hidden, cell, settings, seed)
    last_cell = x.new_empty(0) if cell is None else results[2]
    return results[0], results[1], last_cell, seed, buffer


def rnn_backward(x, weights, per_layer, buffer, hidden, cell, result, *rest):
    gradients, settings, seed = rest[:3], rest[3:-3], rest[-2]
    # A kernel runs below autograd, so that has to be switched on again.
    included, excluded = (
        torch._C._dispatch_tls_local_include_set(),
        torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCUDA),
    )
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad(), cudnns_precision():
        leaves = [each.detach().requires_grad_() for each in (x, hidden, hidden if cell is None else cell, *weights)]
        results = unrolled(leaves[0], leaves[3:], per_layer, leaves[1], leaves[2], settings, seed)
        roots = [(each, gradient) for each, gradient in zip(results, gradients, strict=False) if gradient is not None]
        found = torch.autograd.graph._engine_run_backward(
            *zip(*roots, strict=True), False, False, tuple(leaves), allow_unreachable=True, accumulate_grad=False
        )
    return *found[:3], list(found[3:])


def with_bias(gates, bias):
    return gates.float() if bias is None else gates.float() + bias


def lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    enter, forget, new, leave = (with_bias(from_input, input_bias) + with_bias(from_hidden, hidden_bias)).chunk(4, 1)
    gates = enter, forget, new, leave = enter.sigmoid(), forget.sigmoid(), new.tanh(), leave.sigmoid()
    next_cell = forget * cell + enter * new
    return tuple(x.to(cell.dtype) for x in (leave * next_cell.tanh(), next_cell, torch.cat(gates, 1)))


def lstm_cell_backward(of_hidden, of_cell, cell, next_cell, gates, has_bias):
    of_hidden, of_cell = (0.0 if x is None else x.float() for x in (of_hidden, of_cell))
    enter, forget, new, leave = gates.float().chunk(4, 1)
    squashed = next_cell.float().tanh()
    of_cell = of_cell + of_hidden * leave * (1 - squashed**2)
    parts = (
        of_cell * new * enter * (1 - enter),
        of_cell * cell * forget * (1 - forget),
        of_cell * enter * (1 - new**2),
        of_hidden * squashed * leave * (1 - leave),
    )
    of_gates = torch.cat(parts, 1).to(cell.dtype)
    return of_gates, (of_cell * forget).to(cell.dtype), of_gates.sum(0) if has_bias else None


def gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    inputs, hiddens = with_bias(from_input, input_bias).chunk(3, 1), with_bias(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    new = (inputs[2] + reset * hiddens[2]).tanh()
    saved = torch.cat([reset, keep, new, hidden.float(), hiddens[2]], 1)
    return (new + keep * (hidden - new)).to(hidden.dtype), saved.to(hidden.dtype)


def gru_cell_backward(gradient, saved, has_bias):
    reset, keep, new, hidden, from_hidden = saved.float().chunk(5, 1)
    of_new = gradient * (1 - keep) * (1 - new**2)
    of_gates = [of_new * from_hidden * reset * (1 - reset), gradient * (hidden - new) * keep * (1 - keep)]
    sides = [torch.cat([*of_gates, last], 1).to(saved.dtype) for last in (of_new, of_new * reset)]
    biases = [side.sum(0) if has_bias else None for side in sides]
    return *sides, (gradient * keep).to(saved.dtype), *biases


def install():
    for mode, name in enumerate(MODES):
        register_choices({f"{name}.input": partial(choose, mode, False), f"{name}.data": partial(choose, mode, True)})
    register(
        {
            "_cudnn_rnn": rnn,
            "_cudnn_rnn_backward": rnn_backward,
            "_thnn_fused_lstm_cell": lstm_cell,
            "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
            "_thnn_fused_gru_cell": gru_cell,
            "_thnn_fused_gru_cell_backward": gru_cell_backward,
        }
    )
    torch.nn.RNNBase.flatten_parameters = lambda _: None  # it would warn that this build has no cuDNN

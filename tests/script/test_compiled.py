"""Compiled code really runs, its gradient is the one judged, and a wrong one is put down to it."""

import pytest

from tests.support.loops import ADAM, SCALED_STEP, STEP, line_of, write_loop
from tests.support.scripts import check_warm

pytestmark = pytest.mark.slow
BACKWARD = "loss_of(model, batch).backward()"
# This backend builds a forward and a backward graph as Inductor does, but needs no C++ compiler.
COMPILE = "model = torch.compile(model, backend='aot_eager', fullgraph=True)"
# A backend that changes the first call of one operator, in the forward or the backward graph.
MISCOMPILING = [
    "from functorch.compile import make_boxed_func",
    "from torch._dynamo.backends.common import aot_autograd",
    "aten = torch.ops.aten",
    "def replacing(old=None, new=None):",
    "    def compile_graph(graph, _):",
    "        for node in [node for node in graph.graph.nodes if node.target is old][:1]: node.target = new",
    "        graph.recompile()",
    "        return make_boxed_func(graph)",
    "    return compile_graph",
]
WRONG_GRAPHS = {
    "a derivative that is left out": "replacing(), replacing(aten.gelu_backward.default, lambda g, x: g)",
    "a mask that is left out": "replacing(), replacing(aten.native_dropout_backward.default, lambda g, *_: g)",
    "another activation": "replacing(aten.gelu.default, aten.tanh.default), replacing()",
}
RIGHT = {
    "graph breaks around a write in place": [
        "model[0].register_forward_hook(lambda _, x, y: (print(end=''), y.relu_(), print(end=''), None)[-1])",
        COMPILE,
    ],
    "a checkpoint inside": [
        "from torch.utils.checkpoint import checkpoint",
        "model = (lambda layers: lambda x: checkpoint(layers, x, use_reentrant=False))(model)",
        COMPILE,
    ],
    "a checkpoint around": [
        COMPILE,
        "from torch.utils.checkpoint import checkpoint",
        "model = (lambda layers: lambda x: checkpoint(layers, x, use_reentrant=False))(model)",
    ],
    "2 ranks under DDP": [
        "model.forward = lambda x, forward=model.forward: forward(x)",
        "model = parallel(model)",
        COMPILE,
    ],
    "2 ranks under FSDP2": [
        "join_ranks()",
        "from torch.distributed.fsdp import fully_shard",
        COMPILE,
        "fully_shard(model, mesh=torch.distributed.init_device_mesh('cpu', (2,)))",
        "weights = list(model.parameters())",
    ],
}


def check(folder, before, body=(BACKWARD, STEP), **options):
    return check_warm(folder, write_loop(folder, body, [*before, ADAM]), **{"steps": 2, "strict": True} | options)


@pytest.mark.parametrize("name", RIGHT)
def test_right_compiled_code_is_judged(tmp_path, name):
    result, output = check(tmp_path, RIGHT[name], world_size=2 if name.startswith("2 ranks") else None)
    assert (result.exit_code, "by torch.compile" in result.text) == (0, True), output + result.text
    assert not any("ran eagerly" in each or "differs" in each for each in result.not_judged)


@pytest.mark.parametrize("name", WRONG_GRAPHS)
def test_a_wrong_graph_fails_with_its_place_and_passes_eagerly(tmp_path, name):
    before = [
        *MISCOMPILING,
        f"forward, backward = {WRONG_GRAPHS[name]}",
        "compiled = torch.compile(model, backend=aot_autograd(fw_compiler=forward, bw_compiler=backward))",
        "model = lambda x: compiled(x)  # here",
    ]
    result, output = check(tmp_path, before)
    assert result.exit_code == 1, output + result.text
    assert f"compiled code at {line_of(tmp_path / 'train.py')}" in result.findings[0].text
    assert "--eager should pass" in result.findings[0].text
    assert result.findings[0].signature == ("miscompiled" if name == "another activation" else "unexplained",)
    result, _ = check(tmp_path, before, eager=True)
    assert (result.exit_code, any("which ran eagerly" in each for each in result.not_judged)) == (0, True)


def test_a_backend_that_chooses_fewer_bits_is_not_blamed(tmp_path):
    before = [
        *MISCOMPILING,
        "in_half = replacing(aten.addmm.default, lambda *args: aten.addmm(*(x.bfloat16() for x in args)).float())",
        "model = torch.compile(model, backend=aot_autograd(fw_compiler=in_half, bw_compiler=replacing()))",
    ]
    result, _ = check(tmp_path, before, ["F.cross_entropy(model(batch[0]), batch[1]).backward()", STEP], steps=1)
    assert (result.findings, "fewer bits" in " ".join(result.text.split())) == ((), True), result.text


def test_the_eager_twin_leaves_no_trace(tmp_path):
    """The script holds the compiled model against a copy that runs eagerly on the same random numbers."""
    before = ["model.append(nn.BatchNorm1d(5))", "plain, layers = copy.deepcopy(model), model", COMPILE]
    body = [
        "plain.load_state_dict(layers.state_dict()); state = torch.get_rng_state()",
        "with torch.no_grad(): loss_of(plain, batch)",
        "after = torch.get_rng_state(); torch.set_rng_state(state)",
        BACKWARD,
        "assert torch.equal(after, torch.get_rng_state())",
        "torch.testing.assert_close(plain.state_dict(), layers.state_dict())",
        STEP,
    ]
    result, output = check(tmp_path, before, body)
    assert result.exit_code == 0, output + result.text


def test_a_compiled_step_still_shows_its_calls(tmp_path):
    before = [
        "@torch.compile(backend='aot_eager')",
        "def train(batch):",
        "    scaler.scale(half_loss(batch)).backward()",
        "    clip(weights, 0.1)  # here",
        f"    {SCALED_STEP}",
    ]
    result, _ = check(tmp_path, before, "train(batch)", provoke=False)
    assert result.findings[0].signature == ("clipped_while_scaled",), result.text
    assert line_of(tmp_path / "train.py") in result.findings[0].text


def test_code_that_cannot_be_taped_when_compiled_runs_eagerly_and_is_named(tmp_path):
    before = ["model[0].register_forward_hook(lambda _, x, y: y.register_hook(lambda g: g / 2) and None)", COMPILE]
    result, output = check(tmp_path, before)
    assert (result.exit_code, any("ran eagerly" in each for each in result.not_judged)) == (0, True), output


def test_inductor_is_judged_with_dropout_and_fails_when_an_input_is_refilled_too_soon(tmp_path):
    """Eager code raises for that input. Inductor's backward pass reads the new values: pytorch issue 197887."""
    before = ["model = torch.compile(model)", "buffer = torch.empty(8, 9)"]
    body = [
        "loss = loss_of(model, (buffer.copy_(batch[0]), batch[1]), torch.float32)",
        "if step > 2: buffer.data.normal_()",
        "loss.backward()",
        STEP,
    ]
    result, output = check(tmp_path, before, body, steps=3)
    assert [finding.step for finding in result.findings] == [3], output + result.text
    assert "the compiled code at" in result.findings[0].text

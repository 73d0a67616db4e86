"""What lets the judge take a large model: tensors in files, sketches, weights that are widened at their use."""

import os
import pickle
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from halfcheck import BadInput, State, Workload
from halfcheck.judge.gradient.comparison import Comparison, Hypothesis
from halfcheck.optimizers.rule import Recovered
from halfcheck.replay import sketch, weights
from halfcheck.replay.interface import Result
from halfcheck.replay.step import TapedStep
from halfcheck.script.probe.constants import Constants
from halfcheck.spec.expectations import Expectations
from halfcheck.suite.catalog import memory
from halfcheck.suite.recording import records
from halfcheck.suite.recording.observer import Observation
from halfcheck.tape.model_recorder import ModelRecorder
from halfcheck.tensors import store
from halfcheck.tensors.store import FileTensor, TensorFile, TensorStore
from halfcheck.tensors.values import digest
from halfcheck_strategies.common import gathering

SHAPE = (1100, 1000)  # more than one part, and more than one block of a sketch


def drawn(seed, shape=SHAPE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize("view", [lambda x: x, torch.t, lambda x: x[::2, 1:]])
def test_a_stored_tensor_comes_back_as_a_clone_would(dtype, view):
    tensor = view(drawn(0).to(dtype))
    stored = TensorFile().copy(tensor)
    assert isinstance(stored, FileTensor)
    for loaded in (store.load(stored), store.load(pickle.loads(pickle.dumps(stored)))):
        assert torch.equal(loaded, tensor) and loaded.stride() == tensor.clone().stride()
    assert digest(stored) == digest(tensor) and store.equal(stored, tensor)


def test_copying_a_weight_leaves_its_memory_free_to_be_released_as_fsdp_does():
    weight = drawn(0)
    TensorFile().copy(weight), digest(weight), store.bytes_of(weight)
    assert weight.untyped_storage().resize_(0).nbytes() == 0


def test_a_file_goes_with_its_last_tensor():
    before, tensors = len(os.listdir("/proc/self/fd")), TensorStore()
    tensors.update(a=drawn(0), b=drawn(1))
    assert len(os.listdir("/proc/self/fd")) == before + 1
    del tensors
    assert len(os.listdir("/proc/self/fd")) == before


def test_a_state_travels_in_messages_far_smaller_than_itself():
    slots = {"exp_avg": drawn(1, (4000, 1000)), "step": 3}
    state, sent = State(masters={"w": drawn(0, (4000, 1000)).t()}, optimizer={"w": slots}, lrs=[0.1]), []
    records.send(sent.append, 0, 0, state, Observation(), {"none": torch.zeros(0, 3), "count": torch.tensor(7)})
    assert max(len(pickle.dumps(message)) for message in sent) < state.masters["w"].nbytes / 2
    (step,) = records.read(((0, message) for message in sent), 1)
    assert torch.equal(step.tensors["master"]["w"], state.masters["w"])
    assert torch.equal(step.tensors["exp_avg"]["w"], slots["exp_avg"])
    assert (step.tensors["buffer"]["none"].shape, step.tensors["buffer"]["count"].item()) == ((0, 3), 7)


def test_a_sharded_state_is_gathered_a_few_parameters_at_a_time_and_each_once():
    sizes, asked = {str(at): gathering.MOST_ELEMENTS // 2 for at in range(5)}, []

    def gather(names):
        asked.append(names)
        return {name: (torch.ones(1), {"exp_avg": torch.ones(1)}) for name in names}

    records.send(lambda _: None, 0, 1, gathering.state(sizes, gather, lrs=[]), Observation(), {})
    assert asked == [["0", "1"], ["2", "3"], ["4"]]


@settings(max_examples=30)
@given(st.integers(0, 10_000), st.sampled_from(["all", "constant", "rows", "column", "one"]))
def test_a_sketch_is_linear_and_keeps_the_norm_within_its_stated_error(seed, kind):
    x, rows = drawn(seed), torch.randperm(SHAPE[0], generator=torch.Generator().manual_seed(seed))[:3]
    mask = torch.zeros(SHAPE)
    mask[{"rows": rows, "column": (slice(None), seed % 1000), "one": (rows[0], 5)}.get(kind, slice(None))] = 1
    x = mask * (1 if kind == "constant" else x)
    assert sketch.sketch(x).norm() == pytest.approx(x.double().norm().item(), rel=sketch.ERROR)
    torch.testing.assert_close(sketch.sketch(x + mask), sketch.sketch(x) + sketch.sketch(mask), atol=1e-4, rtol=1e-4)


class Noisy:
    """One large tensor with an error of 1%."""

    def __init__(self):
        self.true, self.samples = drawn(0, (400, 500)), 0

    def noisy(self, seed):
        return self.true + 0.01 * drawn(seed, self.true.shape)

    def run(self, noise=None, scale=1.0, kept=None):
        self.samples += bool(noise)
        gradient = self.noisy(self.samples) if noise else self.true
        gradient = sketch.sketch(gradient) if noise and noise.sketched else gradient
        return Result(TensorStore({"w": gradient}), 0.0, {}, set(), set(), False, False)

    def compare(self, applied, value_limit):
        expected, recovered = Expectations(dtype=torch.bfloat16), {"w": Recovered(applied, 1e-9)}
        return Comparison(expected, self, 1, self.run(), recovered, 1.0, value_limit, False, print, lambda: False)


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_sketched_samples_give_the_budget_of_whole_ones_and_miss_no_wrong_row(rows):
    applied = Noisy().noisy(1000)
    applied[200 : 200 + rows] = 0
    sketched, whole = (Noisy().compare(applied, limit) for limit in (None, 1e9))  # clipping by value needs them whole
    fits = [each.fit(Hypothesis(None)) for each in (sketched, whole)]
    assert fits[0].errors == fits[1].errors
    assert fits[1].budgets <= fits[0].budgets <= fits[1].budgets * (1 + 2 * sketch.ERROR)
    assert sketched.holds(Hypothesis(None)) == whole.holds(Hypothesis(None)) == (not rows)


def test_an_error_beyond_the_reach_of_steady_samples_does_not_take_them_all():
    reference = Noisy()
    assert not reference.compare(reference.true + 0.06 * drawn(1000, (400, 500)), None).holds(Hypothesis(None))
    assert reference.samples < 12


class Sketched(Noisy):
    """The same tensor as a script's ranks report it, times a factor."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def run(self, noise=None, scale=1.0, kept=None):
        gradient = sketch.sketch(super().run(noise).gradients["w"]) * self.factor
        return Result(TensorStore({"w": gradient}), 0.0, {}, set(), set(), False, False, sketched=True)

    def judge(self, applied, earlier=None, scale=1.0):
        expected = Expectations(dtype=torch.bfloat16)
        recovered = {"w": Recovered(sketch.sketch(applied) * self.factor, 1e-9)}
        return Comparison(expected, self, 1, self.run(), recovered, scale, None, False, print, bool, earlier=earlier)


@pytest.mark.parametrize("factor", [0.1, 1.0, 1.5])
def test_one_steps_samples_clear_the_next_with_a_budget_that_is_no_wider(factor):
    first, later, applied = Sketched(1.0), Sketched(factor), Noisy().noisy(1000)
    before = first.judge(applied)
    after = later.judge(applied, before.noise)
    assert after.holds(Hypothesis(None)) and later.samples == 0
    old, new = before.fit(Hypothesis(None)), after.fit(Hypothesis(None))
    assert new.budgets / new.sizes <= old.budgets / old.sizes * (1 + 1e-6)


@pytest.mark.parametrize(("wrong_rows", "factor", "scale"), [(1, 1.0, 1.0), (0, 100.0, 1.0), (0, 1.0, 2.0)])
def test_a_step_that_earlier_samples_do_not_clear_is_judged_on_its_own(wrong_rows, factor, scale):
    later, applied = Sketched(factor), Noisy().noisy(1000)
    earlier = Sketched(1.0).judge(applied).noise
    applied[:wrong_rows] = 0
    assert later.judge(applied, earlier, scale).holds(Hypothesis(None)) == (not wrong_rows)
    assert later.samples > 0


@pytest.mark.parametrize("autocast", [False, True])
def test_a_replay_holds_a_few_widened_weights_however_many_there_are(autocast, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(400, 400), nn.Tanh())))
    model.bfloat16().to(torch.float32 if autocast else torch.bfloat16)
    x, recorder = drawn(0, (4, 400)).bfloat16(), ModelRecorder(model)
    with torch.autocast("cpu", enabled=autocast), recorder.recording():
        loss = model(x).float().square().mean()
    stored, alive, most = TensorStore(), weakref.WeakSet(), []
    stored.update((name, value.detach()) for name, value in model.named_parameters())
    step = TapedStep([[recorder.finish(loss)]], stored, set(stored), torch.bfloat16)

    def counting(self, save):
        alive.update(self._recipes)
        most.append(len(alive))
        return saving(self, save)

    saving = weights.ReplayWeights.saving
    monkeypatch.setattr(weights.ReplayWeights, "saving", counting)
    gradients = step.run().gradients
    assert 0 < max(most) <= 3
    model.float()(x.float()).square().mean().backward()
    torch.testing.assert_close(dict(gradients), {name: value.grad for name, value in model.named_parameters()})


def test_a_frozen_weight_is_not_copied_until_it_is_written_to():
    weight, constants = nn.Parameter(drawn(0), requires_grad=False), Constants(lambda _: False)
    kept = constants.keep(weight.t())
    assert kept.value.data_ptr() == weight.data_ptr()
    constants.before_writing([weight])
    weight.zero_()
    assert torch.equal(store.load(kept.value), drawn(0).t())


def test_a_weight_that_is_gathered_for_each_pass_is_copied_once():
    constants, other = Constants(lambda _: True), drawn(0)
    other[-1, -1] += 1
    first, again, changed = (constants.keep(nn.Parameter(x, False)) for x in (drawn(0), drawn(0), other))
    assert isinstance(first.value, FileTensor) and again is first and changed is not first


def test_the_estimate_covers_activations_and_the_refusal_says_what_would_fit(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 16 * memory.GIB)
    model = nn.Linear(10, 10_000, device="meta")
    small, large = (
        memory.Size.of(Workload(model, [torch.empty(rows, 10, device="meta")], lambda model, x: model(x).sum()))
        for rows in (10, 10**6)
    )
    memory.require_room(small, 2)
    assert large.activations == 4 * (10**10 + 1)
    with pytest.raises(BadInput, match=r"149.0 of them for activations.* What would fit: smaller batches"):
        memory.require_room(large, 2)
    with pytest.raises(
        BadInput, match=r"would fit: --shrink, .*; or --world-size 1; or a model like it with 2\d\d mil"
    ):
        monkeypatch.setattr(memory, "free_room", lambda: 2**50)
        memory.require_room(memory.Size(4 * 10**8, 0, 0, 1, 0), 2, can_shrink=True)

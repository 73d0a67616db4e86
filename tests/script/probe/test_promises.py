"""Which promise holds for a backward pass, and that a framework whose promise is missing gives no verdict."""

import textwrap
from types import SimpleNamespace

import pytest

from halfcheck import Promise
from halfcheck.script.probe.promises import Promises
from tests.support.paths import SCRIPTS
from tests.support.scripts import judge_script

TRAINER = Promise(by="trainer")
ENGINE = Promise(by="engine")
AMBIENT = Promise(by="ambient", any_caller=True)
MISSING = "without calling the method that halfcheck wraps"


@pytest.mark.parametrize(
    ("outer", "inner", "started_by_framework", "holds"),
    [
        (TRAINER, ENGINE, True, TRAINER),
        (TRAINER, AMBIENT, True, TRAINER),
        (AMBIENT, TRAINER, True, TRAINER),
        (AMBIENT, TRAINER, False, None),
        (AMBIENT, AMBIENT, False, AMBIENT),
    ],
)
def test_the_outermost_promise_holds_unless_it_is_for_any_caller(outer, inner, started_by_framework, holds):
    promises = Promises()
    with promises.promising(outer), promises.promising(inner):
        assert promises.begin_backward_pass(started_by_framework) is holds
    assert promises.begin_backward_pass(started_by_framework) is None


def test_only_the_frameworks_own_promise_around_a_backward_pass_meets_the_expectation():
    promises = Promises()
    optimizer = object()
    with promises.expecting("trainer", lambda: [SimpleNamespace(optimizer=optimizer)]):
        with promises.promising(TRAINER):
            assert promises.missing_for(optimizer) == "trainer"
        with promises.promising(AMBIENT):
            promises.begin_backward_pass(True)
        assert promises.missing_for(optimizer) == "trainer"
        assert promises.missing_for(object()) is None
        with promises.promising(TRAINER):
            promises.begin_backward_pass(False)
        assert promises.missing_for(optimizer) is None


def judge_changed(folder, name, before, lines):
    """Judge one of the fixtures' scripts, with further lines before the one that begins with `before`."""
    source = (SCRIPTS / name).read_text()
    assert source.count(f"\n{before}") == 1
    (folder / "train.py").write_text(source.replace(f"\n{before}", f"\n{textwrap.dedent(lines)}\n{before}"))
    return judge_script(folder, "train.py")


def judge_lightning(folder, lines):
    return judge_changed(folder, "with_lightning.py", "if __name__", lines)


def judge_trainer(folder, lines):
    return judge_changed(folder, "with_trainer.py", "sizes =", lines)


def test_lightning_without_its_wrapped_loop_gives_no_verdict(tmp_path):
    lines = """
    loop = lightning.pytorch.loops._AutomaticOptimization
    loop.run = loop.run.__wrapped__
    """
    result = judge_lightning(tmp_path, lines)
    assert (result.code, "Lightning took a step" in result.output, MISSING in result.output) == (5, True, True)


def test_accelerates_promise_does_not_stand_in_for_the_trainers(tmp_path):
    result = judge_trainer(
        tmp_path, "transformers.Trainer.training_step = transformers.Trainer.training_step.__wrapped__"
    )
    assert (result.code, "the Trainer took a step" in result.output, MISSING in result.output) == (5, True, True)


LEGITIMATE_IN_LIGHTNING = {
    "own backward": "Classifier.backward = lambda self, loss: loss.backward()",
    "plain loop first": """
        warm = network()
        optimizer = torch.optim.SGD(warm.parameters(), 0.1)
        warm(torch.randn(8, 9)).square().mean().backward()
        optimizer.step()
        del optimizer
        """,
    "own optimizer in a hook": """
        def on_train_start(self):
            probe = network()
            optimizer = torch.optim.SGD(probe.parameters(), 0.1)
            probe(torch.randn(8, 9)).square().mean().backward()
            optimizer.step()
        Classifier.on_train_start = on_train_start
        """,
    "manual optimization from setup": """
        class Manual(Classifier):
            def setup(self, stage):
                self.automatic_optimization = False
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
            def training_step(self, batch, number):
                self.optimizers().zero_grad()
                self.manual_backward(super().training_step(batch, number))
                self.optimizers().step()
        data = torch.utils.data.DataLoader(list(batches(16)), batch_size=None)
        lightning.Trainer(accelerator="cpu", precision="bf16-mixed", max_epochs=20, barebones=True).fit(Manual(), data)
        """,
}


@pytest.mark.parametrize("name", LEGITIMATE_IN_LIGHTNING)
def test_a_lightning_script_may_take_steps_without_a_promise(tmp_path, name):
    result = judge_lightning(tmp_path, LEGITIMATE_IN_LIGHTNING[name])
    assert (result.code, result.cases["script"]["checks"]["gradient"]) == (0, "passed"), result.output


def test_a_subclass_may_replace_the_trainers_training_step(tmp_path):
    lines = """
    class OwnStep(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = model(**inputs).loss
            self.accelerator.backward(loss)
            return loss.detach()
    OwnLoss = OwnStep
    WORDS.add("own")
    """
    result = judge_trainer(tmp_path, lines)
    assert (result.code, "as the Trainer promises" in result.output) == (0, False), result.output

import re
import subprocess
import sys

import pytest

from halfcheck import Policy
from halfcheck.errors import BadInput
from halfcheck.spec.case import Case
from halfcheck.suite import trial
from halfcheck.suite.catalog import memory
from halfcheck.suite.references import TapedReferences
from tests.support import launch
from tests.support.paths import ROOT, WORKLOADS
from tests.support.rig import BY_NAME


def scenarios(function):
    fitted = trial.fit(f"{WORKLOADS / 'own_workloads.py'}:{function}", "cpu", 2, 2, 0, None)
    return {scenario.name: scenario for scenario in fitted.scenarios}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("strategy", ["native_amp", "deepspeed_zero3"])
@pytest.mark.parametrize("function", ["from_a_loader_with_groups", "bare_tensors_as_a_tuple"])
def test_a_correct_stack_passes(rig, function, strategy, precision):
    verdict = rig.verdict(strategy, scenarios(function)["model_plain"], precision)
    assert (verdict.findings, verdict.not_judged) == ([], [])


def test_a_swallowed_gradient_is_listed_as_not_judged(rig):
    verdict = rig.verdict("apex_o2", scenarios("with_a_swallowed_gradient")["model_plain"], "bf16")
    assert (verdict.findings, verdict.not_judged) == ([], ["0.bias"])


def test_a_model_that_fp16_cannot_run_fails_and_names_the_module(rig):
    (finding,) = rig.verdict("apex_o2", scenarios("too_large_for_fp16")["model_accumulate"]).findings
    assert finding.signature == ("nothing_judged",)
    assert "first in the output of 0" in finding.message


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("returns_only_a_model", "returned a Sequential; it must return halfcheck.Workload"),
        ("raises", "KeyError: 'no such data set' ("),
        ("no_batches", "gave no batches"),
        ("loss_per_row", "a tensor of shape [4]"),
        ("unseeded_forward", "Draw random numbers from the global generators"),
        ("detached_loss", "no trainable weight has a part in"),
        ("with_a_backward_hook", "does not give the gradient of 0."),
        ("rate_of_zero", "has a learning rate of 0"),
        ("absent", "has no 'absent'; it defines: pairs"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        scenarios(function)


def test_a_model_that_will_not_fit_is_refused_with_the_estimate():
    with pytest.raises(BadInput, match=r"1,000,000 million parameters need about [\d,.]+ GiB"):
        memory.require_room(memory.Size(10**12, 0, 0, 1, 0), 2)


def test_the_example_runs_and_reports_ranges(tmp_path):
    workload = f"{ROOT / 'examples' / 'my_model.py'}:classifier"
    result = launch.run(tmp_path, "--workload", workload, "--strategy", "apex_o2", "--steps", 7)
    assert result.code == 0, result.output
    assert re.search("model_overflow-apex_o2-fp16 - .* step 1 overflowed.* of [03]", " ".join(result.output.split()))
    plain = result.cases["model_plain-apex_o2-fp16"]
    assert ([layer["name"] for layer in plain["layers"]], plain["series"]["step"][-1]) == (["0", "3"], 7)


def run_own(folder, function):
    options = ["--workload", f"{WORKLOADS / 'own_workloads.py'}:{function}", "--strategy=native_amp"]
    return launch.start(folder, *options, *launch.only("model_plain"))


@pytest.mark.slow
def test_a_workload_never_runs_in_the_judges_process(tmp_path):
    process = run_own(tmp_path, "tells_its_process")
    assert launch.finish(process, tmp_path).code == 0
    marks = {path.name for path in tmp_path.glob("loaded-in-*")}
    assert len(marks) == 5 and f"loaded-in-{process.pid}" not in marks  # its own, and two ranks for each case


def test_a_workload_that_exits_is_named(tmp_path):
    result = launch.finish(run_own(tmp_path, "exits"), tmp_path)
    assert (result.code, "the workload's process exited with code 3" in result.output) == (4, True), result.output


def test_a_case_without_a_reference_fails_and_the_next_one_runs(tmp_path):
    result = launch.finish(run_own(tmp_path, "dies_in_the_reference"), tmp_path)
    assert "exited with code 3 before it had finished [no_reference]" in result.text("model_plain-native_amp-fp16")
    assert (result.code, result.cases["model_plain-native_amp-bf16"]["status"]) == (1, "passed")


@pytest.mark.slow
def test_a_hugging_face_folder(tmp_path):
    make = (
        "import transformers as t; config = t.GPT2Config(vocab_size=300, n_embd=16, n_layer=1, n_head=2); "
        "t.GPT2LMHeadModel(config).bfloat16().save_pretrained('tiny')"
    )
    subprocess.run([sys.executable, "-c", make], cwd=tmp_path, check=True, capture_output=True)
    (config := tmp_path / "tiny" / "config.json").write_text(config.read_text(), "utf-8-sig")
    result = launch.run(tmp_path, "--workload=hf:tiny", "--strategy=native_amp", *launch.only("model_plain"))
    assert (result.code, len(result.cases)) == (0, 2), result.output
    assert "the bf16 checkpoint is loaded in fp32" in result.output


def test_the_drift_scenario_really_learns():
    losses = TapedReferences(Case(BY_NAME["drift"], "", "fp16", Policy(), 2, 0), "cpu").curve(None)
    assert losses[-10:].mean() < losses[0] / 10

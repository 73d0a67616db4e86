"""--shrink: large models of several families, from their config.json alone."""

import json
import re

import pytest

from halfcheck import BadInput
from halfcheck.processes.worker import Worker
from halfcheck.suite.catalog.workloads import hf
from tests.support import launch
from tests.support.paths import DATA

CONFIGS = json.loads((DATA / "large_configs.json").read_text())
KEPT = ("tie_word_embeddings", "rope_parameters", "num_local_experts", "n_routed_experts", "num_experts_per_tok")


def folder_of(family, tmp_path):
    (folder := tmp_path / family).mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIGS[family] | {"model_type": family}))
    return folder


def outline(name):
    """Return what has to be the same in a model and in its small form, and its size."""
    model = hf.on_meta(name).model
    config, tied = model.config, model.get_input_embeddings().weight is model.get_output_embeddings().weight
    group = config.num_attention_heads // getattr(config, "num_key_value_heads", config.num_attention_heads)
    kinds = {type(module).__name__ for module in model.modules()} | set(getattr(config, "layer_types", None) or ())
    return (kinds, tied, group, [getattr(config, key, None) for key in KEPT]), model.num_parameters()


@pytest.fixture(scope="module")
def worker():
    yield (apart := Worker({}, lambda _: None))  # transformers must stay out of this process
    apart.close()


@pytest.mark.parametrize("family", CONFIGS)
def test_the_architecture_is_kept(family, tmp_path, worker):
    folder = folder_of(family, tmp_path)
    (large, before), (small, after) = (worker.call(outline, f"{prefix}{folder}") for prefix in ("", hf.SHRUNK))
    assert small == large and after < 10**7 < 6 * 10**9 < before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_may_come_from_any_editor(encoding, tmp_path, worker):
    clean = folder_of("llama", tmp_path)
    text = json.dumps(json.loads((clean / "config.json").read_text()), indent=2)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    assert worker.call(outline, f"{hf.SHRUNK}{tmp_path}") == worker.call(outline, f"{hf.SHRUNK}{clean}")


@pytest.mark.parametrize(
    ("text", "folder", "message"),
    [
        ('{"model_type": "llama",\n,}', ".", "line 2 column 1"),
        ("[]", ".", 'has no "model_type"'),
        (None, ".", "config.json: it cannot be read: No such file"),
        (None, "absent", "there is no folder"),
    ],
)
def test_a_folder_without_a_usable_config_is_named(text, folder, message, tmp_path):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(BadInput, match=re.escape(message)):
        hf.absolute(f"hf:{tmp_path / folder}", shrunk=True)


@pytest.mark.slow
def test_a_shrunk_model_passes_under_zero3(tmp_path):
    family = "llama"  # evidence/proofs/shrunk_models.py has the other families
    workload = ["--workload", f"hf:{folder_of(family, tmp_path)}", "--shrink", "-k", "model_"]
    result = launch.run(tmp_path, "--strategy", "deepspeed_zero3", "--precision", "bf16", *workload)
    assert result.code == 0 and {case["status"] for case in result.cases.values()} == {"passed"}, result.output
    assert f"workload: {family}, shrunk from" in result.output and "vocab_size" in result.output
    assert all("--shrink" in case["command"] for case in result.cases.values())


@pytest.mark.slow
def test_experts_that_each_rank_calls_in_its_own_way_pass_only_with_whole_weights(tmp_path):
    workload = ["--workload", f"hf:{folder_of('dbrx', tmp_path)}", "--shrink", "--steps=1", *launch.only("model_plain")]
    result = launch.run(tmp_path, "--strategy", "deepspeed_zero2,deepspeed_zero3", "--precision", "bf16", *workload)
    assert [case["status"] for case in result.cases.values()] == ["passed", "failed"], result.output
    assert "Ranks that run different layers" in result.text("model_plain-deepspeed_zero3-bf16")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--workload", "hf:mixtral"], "What would fit: --shrink"), (["--shrink"], "give --workload hf:NAME_OR_FOLDER")],
)
@pytest.mark.slow
def test_the_flag_and_a_large_model_point_to_each_other(arguments, message, tmp_path):
    folder_of("mixtral", tmp_path)
    result = launch.run(tmp_path, "--strategy", "native_amp", *arguments)
    assert result.code == 4 and message in result.output and "Traceback" not in result.output, result.output

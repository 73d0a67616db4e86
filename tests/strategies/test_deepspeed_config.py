"""Reading, validating and filling a DeepSpeed config. Nothing here imports DeepSpeed."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from torch import nn

from halfcheck import BadInput, Optim, Policy, ScalerPolicy, Scaling, Scenario
from halfcheck.spec.policy import FEATURES
from halfcheck.spec.scenario import Group
from halfcheck.suite.catalog.scenarios import SCENARIOS
from halfcheck_strategies.deepspeed.config import filling, fitting
from halfcheck_strategies.deepspeed.config.changes import Changes
from halfcheck_strategies.deepspeed.config.reading import nest, read
from halfcheck_strategies.deepspeed.config.settings import Settings

BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}
POLICY = Policy(scaler=ScalerPolicy(), skips_without_scaler=True, features=frozenset(FEATURES))
USERS = Scenario("model_plain", "", Optim(kind="adamw", lr=1e-5), "mine.py:build", 5, subject="plain")
ZERO = "zero_optimization"
TEXT = """{
  "train_batch_size": 8,
  "note": "a // b, # c, }",
  "zero_optimization": {"stage": 2, "reduce_bucket_size": 500000000}
}
"""
ACCELERATE = "compute_environment: LOCAL_MACHINE\ndistributed_type: DEEPSPEED\ndeepspeed_config:\n"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "ds.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def load(saved):
    base = {"train_micro_batch_size_per_gpu": 1, "fp16.enabled": True}
    return lambda flat: Settings(saved(json.dumps(nest(base | flat))))


def run(settings, scenario, precision="fp16", rates=None):
    """The fitted scenario and its config, on two ranks."""
    fitted = fitting.fit(settings, BY_NAME.get(scenario, scenario), POLICY, 2, rates)
    return fitted, fitted and filling.fill(settings, fitted, precision, 2, 10)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        ("// gr\xf6\xdfer\n" + TEXT).encode("cp1252"),
        TEXT.replace("\n", " # it's {\r\n"),
        TEXT.replace("\n", " // x\r"),
        TEXT.replace("8,", '8, /* "note":\n 1 */'),
        TEXT.replace("0}", "0,}, // last"),
        TEXT.replace("500000000", "5e8"),
        TEXT.replace("  ", "\xa0 "),
        TEXT.replace('"train_batch_size": 8,', "train_batch_size: 8"),
    ],
    ids=["bom", "utf16", "utf16be", "cp1252", "crlf", "cr", "block", "trailing", "exponent", "nbsp", "hjson"],
)
def test_a_file_reads_the_same_however_it_was_saved(saved, content):
    assert repr(nest(read(saved(content)))) == repr(json.loads(TEXT))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("// nothing\n", "empty"),
        ("[1]", "one object"),
        (TEXT[:-2], "brace missing"),
        ("<html><body>{</body></html>", "one JSON object in braces"),
        (TEXT.replace("2,", "2"), "line 4, column 34"),
        (TEXT.replace("8,", "True,"), "line 2"),
        (TEXT.replace('"note"', "\u201cnote\u201d"), "note. stands in curly quotes"),
        (TEXT.replace('"note"', '"train_batch_size"'), '"train_batch_size" is set twice'),
        (TEXT.replace('"reduce_bucket_size"', "stage"), '"zero_optimization.stage" is set twice'),
        (TEXT.replace("8,", "8, /* open"), "ends inside a comment"),
        (TEXT.replace("8,", "1e400,"), "too large"),
        ('{"a":' * 40 + "1" + "}" * 40, "more than 32 levels"),
        ("[" * 200_000, "more than 32 levels"),
        (TEXT + " " * 2**20, "larger than 1 MiB"),
        (ACCELERATE + "  zero_stage: 3\n", "config of Accelerate's.*--strategy deepspeed_zero3"),
        (ACCELERATE + "  deepspeed_config_file: 'my ds.json'\n", "--deepspeed-config 'my ds.json'"),
        ('{"compute_environment": "LOCAL_MACHINE"}', "config of Accelerate's.*--strategy accelerate"),
        ("fp16:\n  enabled: true\n", "line 2"),
        ('{"fp16.enabled": true}', "nested sections"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_file_is_refused(saved, content, message):
    with pytest.raises(BadInput, match=message):
        read(saved(content))


@pytest.mark.parametrize(
    "flat",
    [
        {"tensor_parallel.autotp_size": 2},
        {"pipeline.stages": 4},
        {"sequence_parallel_size": 2},
        {f"{ZERO}.offload_param.device": "nvme"},
        {f"{ZERO}.zero_quantized_gradients": True},
        {"quantization.subchannel.enabled": True},
        {f"{ZERO}.stage": 4},
        {f"{ZERO}.cpu_offload": True, f"{ZERO}.offload_optimizer.device": "cpu"},
        {"bf16.enabled": True},
        {"bf16": True},
        {"bfloat16": {"enabled": False}, "bf16.enabled": False},
        {"torch_autocast.enabled": True, "torch_autocast.dtype": "bfloat16"},
        {"train_batch_size": 10, "gradient_accumulation_steps": 4},
        {"gradient_accumulation_steps": 0},
        {"gradient_clipping": "1.0"},
        {"fp16.initial_scale_power": 65536},
        {"fp16.min_loss_scale": 2**20},
        {"communication_data_type": "bf16"},
        {"data_types.grad_accum_dtype": "fp32"},
        {"optimizer.type": "Lamb"},
        {"optimizer.params.max_grad_norm": 1, "optimizer.type": "Adam"},
        {"optimizer.params.betas": 0.9, "optimizer.type": "Adam"},
        {"optimizer.params.bias_correction": False, "optimizer.type": "Adam"},
        {"zero_allow_untested_optimizer": False, "optimizer.type": "SGD", f"{ZERO}.stage": 1},
        {"steps_per_print": "auto"},
    ],
    ids=lambda flat: next(iter(flat)),
)
def test_a_refusal_names_the_key(load, flat):
    with pytest.raises(BadInput, match=next(iter(flat))):
        run(load(flat), "sgd")


@pytest.mark.parametrize(
    ("content", "who"),
    [
        (TEXT.encode("utf-16"), "DeepSpeed"),
        (("// gr\xf6\xdfer\n" + TEXT).encode("cp1252"), "DeepSpeed"),
        (TEXT.replace("  ", "\xa0 "), "DeepSpeed"),
        (TEXT.replace("  ", "\xa0 ").encode("cp1252"), "DeepSpeed"),
        (TEXT.replace("8,", '"auto", // filled'), "Hugging Face"),
        (TEXT.replace("8,", "8, // mine").encode("utf-8-sig"), None),
        (TEXT.replace("8,", '"auto",'), None),
    ],
)
def test_a_file_that_the_framework_would_reject_opens_with_a_warning(saved, content, who):
    notes = Settings(saved(content)).notes
    assert [note.startswith(f"warning: {who}") for note in notes] == [True] * bool(who)


def test_settings_that_no_case_can_use_are_switched_off_and_told(load):
    settings = load({"deterministic_mode": True, "checkpoint.load_universal": True})
    assert not {"deterministic_mode", "checkpoint"} & set(nest(run(settings, "resume_adam")[1]))
    assert (
        all(note.startswith("switched off, and so not tested") for note in settings.notes) and len(settings.notes) == 2
    )


def test_features_that_are_off_are_accepted(load):
    load({"tensor_parallel.autotp_size": 1, f"{ZERO}.zero_quantized_weights": "false"})


def test_older_names_mean_the_same(load):
    old = load({"fp16.enabled": False, "bfloat16.enabled": True, f"{ZERO}.cpu_offload": True})
    new = load({"fp16.enabled": False, "bf16.enabled": True, f"{ZERO}.offload_optimizer.device": "cpu"})
    assert old.flat == new.flat
    assert load({ZERO: True}).stage == 1


def test_outputs_are_switched_off_and_misspellings_told(load):
    settings = load({"wandb.enabled": True, "csv_monitor.output_path": "logs", "gradient_cliping": 1})
    assert not {"wandb", "csv_monitor"} & set(nest(run(settings, "sgd")[1]))
    assert "wandb, csv_monitor" in settings.notes[0]
    assert "did you mean gradient_clipping" in settings.notes[1]


@pytest.mark.parametrize(
    ("fp16", "bf16", "more", "precisions"),
    [
        ("auto", "auto", {}, ("fp16", "bf16")),
        (True, "auto", {}, ("fp16",)),
        (False, "auto", {}, ("bf16",)),
        (False, False, {}, ("fp32",)),
        ("auto", "auto", {"communication_data_type": "bf16"}, ("bf16",)),
        ("auto", False, {"torch_autocast.enabled": True, "torch_autocast.dtype": "bfloat16"}, ("bf16",)),
    ],
)
def test_precisions_follow_the_file(load, fp16, bf16, more, precisions):
    assert load({"fp16.enabled": fp16, "bf16.enabled": bf16} | more).precisions == precisions


@pytest.mark.parametrize(
    ("params", "kind", "kernel", "decay"),
    [
        ({}, "adamw", "own", 0),
        ({"adam_w_mode": False}, "adam", "own", 0),
        ({"torch_adam": True}, "adamw", "default", 0.01),
    ],
)
def test_adam_is_what_deepspeed_would_build(load, params, kind, kernel, decay):
    fitted, _ = run(load({"optimizer.type": "Adam", "optimizer.params": params}), "inf")
    assert fitted.optimizer == Optim(kind=kind, lr=1e-3, kernel=kernel, weight_decay=decay)


def test_auto_is_filled_from_the_scenario(load):
    wanted = {
        "fp16.enabled": False,
        "bf16.enabled": True,
        "train_batch_size": 4,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 2**-5,
        "optimizer.params.lr": 2**-7,
        "optimizer.params.betas": [0.9, 0.999],
        f"{ZERO}.reduce_bucket_size": 100,
        f"{ZERO}.stage3_prefetch_bucket_size": 90,
        f"{ZERO}.stage3_param_persistence_threshold": 100,
    }
    fixed = {f"{ZERO}.stage": 3, "optimizer.type": "AdamW"}
    assert run(load(dict.fromkeys(wanted, "auto") | fixed), "clip_accumulated", "bf16")[1] == wanted | fixed


def test_the_hidden_size_comes_from_the_models_config():
    model = nn.Sequential(nn.Linear(5, 7))
    assert filling.hidden_size(USERS, model) == 5
    model[0].config = SimpleNamespace(text_config=SimpleNamespace(hidden_sizes=[32, 64]))
    assert filling.hidden_size(USERS, model) == 64


def test_a_scenario_overrides_only_what_it_is_about(load):
    settings = load({"train_batch_size": 6, "gradient_clipping": 0.5, "fp16.initial_scale_power": 10})
    plain, config = run(settings, "sgd")
    assert (plain.accumulation, plain.clip_norm) == (3, 0.5)
    assert plain.scaling == Scaling(initial=2**10, hysteresis=2, floor=1)
    assert config == settings.flat
    changes = Changes(settings.flat)
    changes.add(BY_NAME["growth"], *run(settings, "growth"))
    assert changes.lines() == ["overridden: fp16.loss_scale_window (not set) = 2 in growth"]


def test_a_high_scale_gets_steps_to_come_down_unless_steps_are_counted(load):
    settings = load({"fp16.initial_scale_power": 32})
    plain, _ = run(settings, "sgd")
    assert (plain.scaling.initial, plain.steps) == (2**32, 4 + 22 + 1)
    for counted in ("inf", "resume_adam", replace(USERS, name="model_clip", subject=None)):
        assert run(settings, counted)[1]["fp16.initial_scale_power"] == 10


def test_a_warm_up_from_zero_still_shows_a_gradient(load):
    def rates(scenario):
        return [max(0, at - 1) * 2**-20 for at in range(scenario.steps + 1)]

    fitted, _ = run(load({"scheduler.type": "WarmupLR", "fp16.loss_scale": 128}), "exact_sgd", rates=rates)
    assert fitted.steps == 4 + 2
    assert fitted.schedule[:4] == (0, 0, 2**-17, 2**-16)
    assert fitted.optimizer.momentum


def test_scenarios_about_other_settings_are_dropped(load):
    assert run(load({}), "static_scale")[0] is None
    assert run(load({"fp16.loss_scale": 128}), "growth")[0] is None
    assert run(load({"optimizer.type": "AdamW"}), "nesterov")[0] is None


def test_offload_gets_cpu_adam_in_every_group(load):
    offload = {f"{ZERO}.stage": 2, f"{ZERO}.offload_optimizer.device": "cpu"}
    groups = (Group(("bias",), (("kind", "sgd"), ("kernel", "fused"), ("weight_decay", 0.5))),)
    mine = replace(USERS, optimizer=Optim(kind="sgd", lr=1e-3, groups=groups))
    split = run(load(offload), mine)[0].optimizer.split(["bias", "weight"])
    assert [(each.kind, each.kernel, each.weight_decay) for each, _ in split] == [
        ("adamw", "own", 0.5),
        ("adamw", "own", 0),
    ]
    assert run(load(offload | {"zero_force_ds_cpu_optimizer": False}), mine)[0].optimizer == mine.optimizer


def test_a_file_with_none_of_deepspeeds_keys_is_taken_for_another_file(saved):
    with pytest.raises(BadInput, match="is this another file"):
        Settings(saved('{"model_type": "llama"}'))

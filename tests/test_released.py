"""Programs and files that were made for a release still work. tests/fixtures/releases/README.md lists them."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

import halfcheck
from halfcheck import cli
from halfcheck.issues import files as issue_files
from halfcheck.issues.matching import explain
from halfcheck.issues.traits import RunTraits
from halfcheck.report import markdown
from tests.support import interface
from tests.support.launch import HALFCHECK, only, run, run_script, signatures, users_environment
from tests.support.paths import FIXTURES

FIRST = FIXTURES / "releases" / "d48c327"
SECOND = FIXTURES / "releases" / "123bf64"
each_release = pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda release: release.name)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def install(folder, name, entry_points):
    """Write a distribution's metadata, and return an environment in which Python finds it first."""
    metadata = folder / "site" / f"{name}-0.1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 0.1.0\n")
    (metadata / "entry_points.txt").write_text(entry_points)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(metadata.parent), os.environ.get("PYTHONPATH")]))}


def statuses(result):
    return {name: case["status"] for name, case in result.cases.items()}


# Names


def accepts_the_same_calls(old, new):
    """Tell whether every call that suits the old parameters means the same with the new ones."""
    by_position = [parameter for parameter in old if not parameter.endswith("(by name)") and "**" not in parameter]
    added = [parameter for parameter in new if parameter not in old]
    return (
        new[: len(by_position)] == by_position
        and set(old) <= set(new)
        and all("=" in parameter or parameter.startswith("*") for parameter in added)
    )


@each_release
def test_the_public_classes_keep_their_fields_and_signatures(release):
    now = interface.describe()
    broken = []
    for name, then in json.loads((release / "interface.json").read_text()).items():
        assert name in halfcheck.__all__
        assert set(now[name]["abstract"]) <= set(then["abstract"]), f"a subclass of {name} has more to define"
        members = now[name]["members"]
        for member, parameters in then["members"].items():
            if (name, member) == ("Job", "__init__"):
                continue  # only the suite makes a Job, out of private objects
            if member not in members:
                broken.append(f"{name}.{member} is gone")
            elif parameters is not None and not accepts_the_same_calls(parameters, members[member] or []):
                broken.append(f"{name}.{member} took {parameters}, and takes {members[member]}")
    assert broken == []


@pytest.mark.parametrize("command", ["", "compare", "run"], ids=["suite", "compare", "run"])
def test_the_commands_keep_their_flags(command):
    line = [*HALFCHECK, *command.split(), "--help"]
    shown = subprocess.run(line, env=users_environment(), capture_output=True, text=True, check=True).stdout
    offered = set()
    for heading in re.findall(r"^  (-.*?)(?:  |$)", shown, re.MULTILINE):
        offered.update(re.findall(r"(?<!\S)-[\w-]+", heading))
    for release in (FIRST, SECOND):
        assert set(json.loads((release / "flags.json").read_text()).get(command, ())) <= offered


def released_ids(release):
    for line in (release / "test_ids.txt").read_text().splitlines():
        if not line.startswith("#"):
            yield from itertools.product(*(column.split() for column in line.split("|")))


@pytest.mark.parametrize("strategy", ["native_amp", slow("all")])
def test_every_test_id_is_still_collected(tmp_path, strategy):
    collected = run(tmp_path, "--strategy", strategy, "--wide", "--collect-only", "-q").output.splitlines()
    ids = [parts for release in (FIRST, SECOND) for parts in released_ids(release) if strategy in ("all", parts[1])]
    assert ids
    assert {f"test_suite.py::test_case[{'-'.join(parts)}]" for parts in ids} - set(collected) == set()


# Entry points

COMPARE_TARGETS = """
import sys
from importlib.metadata import Distribution, entry_points

for release in sys.argv[1:]:
    for old in Distribution.at(release).entry_points:
        new = entry_points(group=old.group)[old.name]
        assert old.load() is new.load() and old.extras == new.extras, (old, new)
        print("same:", old.value)
"""


@pytest.mark.slow
def test_every_entry_point_target_loads_what_its_name_loads_now():
    done = subprocess.run([sys.executable, "-c", COMPARE_TARGETS, FIRST, SECOND], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    targets = sum((release / "entry_points.txt").read_text().count(" = ") for release in (FIRST, SECOND))
    assert done.stdout.count("same:") == targets


@pytest.mark.slow
def test_an_editable_install_works_with_its_old_entry_points(tmp_path):
    env = install(tmp_path, "halfcheck", (SECOND / "entry_points.txt").read_text())
    suite = run(tmp_path, "--strategy", "lightning_fsdp", "--precision", "bf16", *only("exact_sgd"), env=env)
    assert statuses(suite) == {"exact_sgd-lightning_fsdp-bf16": "passed"}, suite.output
    (tmp_path / "train.py").write_text(f"import torch.distributed.fsdp\n{(SECOND / 'train.py').read_text()}")
    script = run_script(tmp_path, "train.py", env=env)
    assert script.code == 0, script.output


# Adapters and workloads


def test_an_adapter_and_a_built_in_strategys_module_run_through_the_suite(tmp_path):
    chosen = f"{FIRST / 'bf16_stack.py'}:Bf16Stack,halfcheck_strategies.native:NativeAmp"
    result = run(tmp_path, "--strategy", chosen, "--precision", "bf16", *only("clip_active"))
    assert statuses(result) == {"clip_active-Bf16Stack-bf16": "passed", "clip_active-NativeAmp-bf16": "passed"}


def test_a_workload_runs_through_the_suite(tmp_path):
    workload = ["--workload", f"{FIRST / 'my_model.py'}:classifier"]
    result = run(tmp_path, "--strategy", "native_amp", "--precision", "bf16", *workload, *only("model_plain"))
    assert statuses(result) == {"model_plain-native_amp-bf16": "passed"}, result.output


# Framework plug-ins

PLUG_INS = "[halfcheck.frameworks]\nlooper = looper_watch:Looper\nflat_engine = flat_engine_watch:Flat\n"


@pytest.mark.parametrize(
    ("how", "code", "faults", "words"),
    [
        ("looper", 0, set(), "as Looper promises"),
        ("engine", 0, set(), "a growth of the scale on step 5, without clipping, and an overflow on step 6"),
        slow("rounded_buffer", 0, set(), "as FlatEngine promises"),
        slow("no_engine", 0, set(), "by norm at 0.125"),
        slow("unscaled", 1, {"unscaled_loss", "accumulation_summed", "accumulation_twice"}, "FlatEngine takes the"),
        slow("noise", 5, set(), "but FlatEngine adds noise"),
        slow("pipeline", 5, set(), "FlatEngine is set up as a pipeline"),
    ],
)
def test_a_framework_plug_in_gets_the_verdict_that_the_release_gave(tmp_path, how, code, faults, words):
    result = run_script(tmp_path, SECOND / "train_with_plug_ins.py", how, env=install(tmp_path, "own", PLUG_INS))
    assert result.code == code, result.output
    assert words in result.output
    assert signatures(result) == faults


# Reports and known issues


@pytest.fixture(scope="module")
def suite_report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    cases = only("exact_sgd", "overflow_first_fused_sgd")
    known_issues = ["--known-issues", FIRST / "known_issues.toml", "--known-issues", SECOND / "known_issues.toml"]
    result = run(folder, "--strategy", "native_amp", "--precision", "fp16", *cases, *known_issues)
    assert result.code == 0, result.output
    return folder / "report"


@each_release
def test_a_suites_report_is_compared_with_a_new_one(release, suite_report, capsys):
    assert cli.main(["compare", str(release / "suite_report.json"), str(suite_report)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == ["old: Affected: 1 with known issues, 1 passed", "new: Affected: 1 with known issues, 1 passed"]
    assert lines[-1] == "No regression"


def test_a_scripts_report_is_compared_with_a_new_one(tmp_path, capsys):
    (tmp_path / "examples").mkdir()
    shutil.copy(SECOND / "train.py", tmp_path / "examples")
    assert run_script(tmp_path, "examples/train.py", "--clip-first").code == 1
    assert cli.main(["compare", str(SECOND / "script_report.json"), str(tmp_path / "report")]) == 0
    output = capsys.readouterr().out
    assert output.endswith("No regression: 1 still failing\n")
    assert "[clipped_while_scaled]" in output


@pytest.mark.parametrize(
    ("report", "words"),
    [
        (FIRST / "suite_report.json", "torch-fused-sgd-first-overflow"),
        (SECOND / "suite_report.json", "torch-fused-sgd-first-overflow"),
        (SECOND / "script_report.json", "clipped_while_scaled"),
    ],
)
def test_a_report_has_a_markdown_summary(report, words, capsys):
    assert markdown.main([str(report)]) == 0
    assert words in capsys.readouterr().out.replace("\\", "")


@pytest.mark.parametrize(
    ("issue", "case"),
    [
        ("torch-fused-sgd-first-overflow", "overflow_first_fused_sgd-native_amp-fp16"),
        ("torch-fsdp-fused-clipping", "clip_fused-fsdp1-fp16"),
        ("torch-stateless-optimizer-load", "export_tied-fsdp2-bf16"),
        slow("deepspeed-growth-step", "growth-deepspeed_zero2-fp16"),
        slow("deepspeed-stage1-export-drops-frozen", "export-deepspeed_zero1-bf16"),
        slow("deepspeed-bf16-optimizer-no-export", "export-deepspeed_zero1_fp32_accum-bf16"),
        slow("deepspeed-bf16-optimizer-drops-side-loss", "side_loss-deepspeed_zero1_fp32_accum-bf16"),
        slow("deepspeed-muon-clipping", "own_muon_clip-deepspeed_zero2-bf16"),
        slow("deepspeed-autocast-muon-unscaled", "own_muon-deepspeed_autocast-fp16"),
        slow("deepspeed-zero3-compiled-wrapper", "compiled_wrapper-deepspeed_zero3-bf16"),
        slow("fabric-deepspeed-step", "accumulate_2-fabric_deepspeed_zero2-bf16"),
        slow("lightning-bf16-fused-clipping", "clip_fused-lightning_amp-bf16"),
        slow("lightning-manual-step-under-autocast", "adafactor-lightning_manual-fp16"),
        slow("lightning-manual-step-under-autocast", "adafactor-lightning_manual-bf16"),
        slow("accelerate-fsdp2-embedding-twice", "head_bert_classification-hf_trainer_fsdp2-bf16"),
        slow("accelerate-fsdp2-unties", "head_t5_seq2seq-hf_trainer_fsdp2-bf16"),
    ],
)
def test_an_entry_copied_from_a_built_in_known_issues_file_still_matches(rig, issue, case):
    scenario, strategy, precision = case.split("-")
    (declared,) = rig.cases(strategy, [scenario], [precision])
    findings = rig.judge(declared).findings
    for release in (FIRST, SECOND):
        entries = issue_files.load(release / "known_issues.toml")
        if release == FIRST and issue not in {entry.id for entry in entries}:
            continue
        traits = RunTraits.of_case(declared, {entry.package: version(entry.package) for entry in entries})
        applying = [entry for entry in entries if entry.applies(traits)]
        explanations = [explain(finding, applying) for finding in findings]
        assert all(explanations), [str(finding) for finding in findings]
        assert issue in {entry.id for explanation in explanations for entry in explanation}

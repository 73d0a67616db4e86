"""The command line, the page, the stored format, and what a user can get wrong."""

import base64
import html
import json
import re
import shutil
import subprocess

import pytest

import halfcheck
from halfcheck import cli
from tests.support.browser import CHROMIUM, shown_by_browser
from tests.support.launch import HALFCHECK
from tests.support.paths import DATA, FIXTURES
from tests.support.scripts import check_warm
from tests.support.two_runs import PAIRS, report_of

# Made by `halfcheck run` from the row "halved-layer" of the proof. Later releases must go on reading both.
ONE, TWO = DATA / "fingerprint_format_1_one.json", DATA / "fingerprint_format_1_two.json"
RELEASED = FIXTURES / "releases" / "123bf64"
HOSTILE = "</td><img src=x onerror=alert(1)>"
DRAWS = """
import random, numpy
print("drawn", random.random(), numpy.random.rand(), hash("a"))
import torch
print("drawn", torch.rand(1).item(), torch.nn.Dropout(0.9)(torch.ones(50)).sum().item())
"""


def edited(folder, change):
    report = json.loads(TWO.read_text())
    change(report["fingerprint"])
    (folder / "edited.json").write_text(json.dumps(report))
    return folder / "edited.json"


def test_stored_fingerprints_of_format_1_are_compared(capsys):
    assert cli.main(["diff", str(ONE), str(TWO)]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert "gradient: step 1: the gradient differs by 50% in network.0.weight" in printed
    assert "precision fp32 compute, fp32 weights | bf16 compute, fp32 weights" in printed
    assert cli.main(["diff", str(ONE), str(ONE)]) == 0
    assert "The runs agree bit for bit" in capsys.readouterr().out


def test_a_new_run_agrees_with_a_stored_baseline(tmp_path):
    result = halfcheck.diff_runs(ONE, report_of(tmp_path, PAIRS["halved-layer"].commands()["one"]))
    result.assert_ok()
    assert 0 < result.sensitivity < 1e-3
    with pytest.raises(AssertionError, match="DIFFERENCE"):
        halfcheck.diff_runs(TWO, tmp_path / "one").assert_ok()


def test_a_fingerprint_has_far_fewer_numbers_than_the_weights():
    fingerprint = json.loads(ONE.read_text())["fingerprint"]
    for name, weight in fingerprint["steps"][0]["weights"].items():
        size = fingerprint["shapes"][name][0] * (fingerprint["shapes"][name] + [1])[1]
        assert len(base64.b64decode(weight["before"]["numbers"])) // 4 - 1 <= min(32, size / 4)


@pytest.mark.parametrize(
    "change, words",
    [
        (
            lambda fingerprint: fingerprint.update(version=2),
            "has fingerprint format 2, and this halfcheck reads up to 1",
        ),
        (lambda fingerprint: fingerprint.pop("version"), "damaged"),
        (lambda fingerprint: fingerprint["steps"][1].update(number=3), "do not fit together"),
        (lambda fingerprint: fingerprint.pop("shapes"), "damaged"),
        (lambda fingerprint: fingerprint["shapes"].popitem(), "do not fit together"),
        (lambda fingerprint: fingerprint["steps"][0].update(groups=[]), "do not fit together"),
        (lambda fingerprint: fingerprint["steps"][0].update(computed_in="fp4"), "damaged"),
        (lambda fingerprint: fingerprint["steps"][0]["rows"].update(totals=[]), "do not fit together"),
        (lambda each: each["steps"][1]["weights"]["network.0.bias"]["before"].update(numbers="AAAA"), "do not fit"),
    ],
)
def test_a_damaged_fingerprint_is_refused(tmp_path, capsys, change, words):
    assert cli.main(["diff", str(ONE), str(edited(tmp_path, change))]) == 4
    assert words in capsys.readouterr().err


def test_other_files_are_refused_with_the_fix(tmp_path, capsys):
    (tmp_path / "cut.json").write_bytes(TWO.read_bytes()[:9000])
    for path, words in {
        tmp_path / "cut.json": "is cut off or damaged",
        tmp_path / "none": "cannot be read",
        RELEASED / "script_report.json": "has no fingerprint",
        RELEASED / "suite_report.json": "`halfcheck compare` compares those",
    }.items():
        assert cli.main(["diff", str(ONE), str(path)]) == 4
        error = capsys.readouterr().err
        assert words in error and ("halfcheck run --report" in error or "suite" in error)


def test_a_report_as_windows_saves_it_gives_the_same_result(tmp_path):
    (tmp_path / "saved.json").write_text(json.dumps(json.loads(ONE.read_text()), indent=2), "utf-16", newline="\r\n")
    assert halfcheck.diff_runs(ONE, tmp_path / "saved.json").bit_for_bit


def test_a_run_without_a_step_cannot_be_compared(tmp_path):
    (tmp_path / "train.py").write_text("import torch")
    check_warm(tmp_path, "train.py", report=tmp_path / "none")
    result = halfcheck.diff_runs(ONE, tmp_path / "none")
    assert (result.exit_code, result.cause) == (5, "no_steps") and "took no optimizer" in " ".join(result.text.split())


@pytest.mark.parametrize("seed", [-1, 2**32, 1.5, True])
def test_a_seed_that_cannot_work_is_refused(seed):
    with pytest.raises(halfcheck.BadInput, match="give a whole number from 0"):
        halfcheck.check_script([__file__], seed=seed)


@pytest.mark.slow
def test_a_seed_reaches_what_a_script_draws_before_it_imports_torch(tmp_path):
    (tmp_path / "draws.py").write_text(DRAWS)

    def drawn(seed):
        command = [*HALFCHECK, "run", "--seed", seed, "--no-dropout", "draws.py"]
        printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
        return [word for line in printed.splitlines() if line.startswith("drawn") for word in line.split()[1:]]

    first, other = drawn("5"), drawn("6")
    assert first == drawn("5") and first[-1] == "50.0"
    assert all(one != two for one, two in zip(first[:4], other[:4], strict=True))


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
@pytest.mark.slow
def test_the_page_frames_the_layer_that_differs_and_text_stays_text(tmp_path):
    (tmp_path / "one.json").write_text(ONE.read_text().replace("network.3", HOSTILE))
    shutil.copy(TWO, tmp_path / "<b>two.json")
    halfcheck.diff_runs(tmp_path / "one.json", tmp_path / "<b>two.json", report=tmp_path / "page")
    shown = shown_by_browser(tmp_path / "page" / "diff.html", tmp_path)
    assert shown.count(html.escape(HOSTILE)) == 3 and "<img" not in shown and "<b>two" not in shown
    assert re.findall(r'<th>([\w.]+)</th><td class="level\d beyond">', shown) == ["network.0"]

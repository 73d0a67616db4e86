"""`--known-issues` lets a team accept a finding that it has reviewed, and still gate on the exit code."""

import pytest

from tests.support.paths import SCRIPTS
from tests.support.scripts import check_warm

ENTRY = """
[[issue]]
id = "ours"
description = "Reviewed."
package = "torch"
signatures = "{signature}"
"""


def judge(folder, entries, *command, **options):
    (file := folder / "accepted.toml").write_text(entries)
    result, _ = check_warm(folder, SCRIPTS / command[0], *command[1:], known_issues=file, **options)
    return result, " ".join(result.text.split())


def test_an_accepted_finding_is_shown_and_exits_0(tmp_path):
    result, text = judge(tmp_path, ENTRY.format(signature="gradient:clipped_while_scaled"), "clip_order.py", "wrong")
    assert (result.exit_code, result.verdict) == (0, "affected"), text
    assert "ACCEPTED gradient: step 1" in text
    assert "FAULT" not in text


def test_a_second_fault_behind_an_accepted_one_still_fails(tmp_path):
    entries = ENTRY.format(signature="scaler:grew_early")
    result, text = judge(tmp_path, entries, "seeded_torch.py", "grew_early", "state_moved")
    assert (result.exit_code, text.count("ACCEPTED"), text.count("FAULT skip")) == (1, 1, 1), text


def test_an_entry_that_matches_nothing_is_warned_of(tmp_path):
    result, text = judge(tmp_path, ENTRY.format(signature="gradient:left_over"), "clip_order.py")
    assert (result.exit_code, result.verdict) == (0, "passed")
    assert "your known issue ours matched nothing in this run" in text


@pytest.mark.parametrize(("name", "code"), [("deepspeed-growth-step", 0), ("deepspeed-muon-clipping", 1)])
def test_a_built_in_issue_is_accepted_by_its_id(tmp_path, name, code):
    result, text = judge(tmp_path, f'[[issue]]\nid = "{name}"', "with_deepspeed.py", "2", "fp16", world_size=1)
    assert (result.exit_code, result.findings[0].known_issues) == (code, ("deepspeed-growth-step",)), text


def test_an_own_entry_with_a_built_in_id_accepts_only_what_it_matches(tmp_path):
    entries = ENTRY.format(signature="gradient:sign").replace("ours", "deepspeed-growth-step")
    result, text = judge(tmp_path, entries, "with_deepspeed.py", "2", "fp16", world_size=1)
    assert result.exit_code == 1, text


def test_what_an_accepted_finding_hides_is_said(tmp_path):
    result, text = judge(tmp_path, ENTRY.format(signature="gradient:unscaled_loss"), "unscaled_term.py", "wrong")
    assert result.exit_code == 0, text
    assert "any gradient, since a known issue left none to judge" in result.not_judged

import base64
import gzip
import json
import os
import re

import pytest

from halfcheck.errors import BadInput
from halfcheck.report import files, markdown, overview, page, terminal
from tests.support.paths import DATA

STORED = DATA / "report_format_1.json"
HOSTILE = "</script><img src=x onerror=alert(1)><!-- $data | `a` [b](c) \x1b[2J \ud800 é"


@pytest.fixture
def report():
    return json.loads(STORED.read_text())


def summary(tmp_path, capsys, report):
    files.write(tmp_path, report)
    assert markdown.main([str(tmp_path)]) == 0
    return capsys.readouterr().out


def test_format_1_opens_in_every_release(tmp_path, capsys):
    """Never regenerate the stored file: it stands for the reports that users have kept."""
    report = files.read(STORED)
    assert overview.headline(report) == ("failed", "Failed: 1 failed, 1 with known issues, 3 passed")
    assert "deepspeed-growth-step" in summary(tmp_path, capsys, report)


def test_write_then_read(tmp_path, report):
    folder = tmp_path / "new" / "folder"
    assert files.write(str(folder), report) == folder / "report.html"
    assert sorted(os.listdir(folder)) == ["report.html", "report.json"]
    assert files.read(folder) == files.read(folder / "report.json") == report
    (tmp_path / "plain").touch()
    assert (folder / "report.html").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_full_disk_leaves_the_earlier_report_whole(tmp_path, report, monkeypatch):
    files.write(tmp_path, report)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    room = [None]

    def fsync(_):
        if not room:
            raise OSError(28, "No space left on device")
        room.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError):
        files.write(tmp_path, report | {"cases": []})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_followed(tmp_path, report, encoding):
    (tmp_path / "report.json").write_text(json.dumps(report), encoding=encoding)
    assert files.read(tmp_path) == report


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file.*; give the report.json"),
        (b"", "is empty; copy it again"),
        (STORED.read_bytes()[:2000], "cut off.*; copy it again"),
        (b'{"a":' * 100_000, "nested more than 32 levels"),
        (b"<!doctype html>", "not JSON; give the report.json"),
        (b"\x1f\x8b\x08\xff\xfe", "not JSON"),
        (b"[]", "not a halfcheck report"),
        (b'{"version": 1, "tests": []}', "not a halfcheck report"),
        (b'{"format": "halfcheck-report", "version": 99}', "format 99.*; upgrade halfcheck"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_cause_and_fix(tmp_path, content, words):
    if content is not None:
        (tmp_path / "report.json").write_bytes(content)
    with pytest.raises(BadInput, match=f"report.json.*{words}"):
        files.read(tmp_path)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda report: report.update(version=True), "got `bool` - at `$.version`"),
        (lambda report: report.update(cases={}), "Expected `array`, got `object` - at `$.cases`"),
        (lambda report: report["environment"].pop("seed"), "missing required field `seed` - at `$.environment`"),
        (lambda report: report["cases"][1].update(status="ok"), "'ok' - at `$.cases[1].status`"),
        (lambda report: report["cases"][0].update(checks={"run": []}), "got `array` - at `$.cases[0].checks"),
        (lambda report: report["cases"][0].update(findings=[None]), "got `null` - at `$.cases[0].findings[0]`"),
        (lambda report: report["cases"].append(report["cases"][0]), "is there 2 times"),
    ],
)
def test_a_malformed_report_names_the_place(tmp_path, report, damage, words):
    damage(report)
    (tmp_path / "report.json").write_text(json.dumps(report))
    with pytest.raises(BadInput, match=re.escape(words)):
        files.read(tmp_path)


def test_added_keys_and_checks_are_let_through(tmp_path, report):
    report["added"] = report["cases"][0]["added"] = 1
    report["cases"][0]["checks"]["added"] = "passed"
    files.write(tmp_path, report)
    assert overview.table(files.read(tmp_path))["columns"][-1] == "added"


@pytest.mark.parametrize(
    ("code", "statuses", "state"),
    [
        (0, ["passed", "skipped"], "passed"),
        (0, ["passed", "known", "skipped"], "affected"),
        (1, ["known", "failed"], "failed"),
        (5, ["skipped"], "incomplete"),
        (1, ["passed", "failed"], "failed"),
        (0, ["failed"], "failed"),
        (1, ["passed"], "incomplete"),
        (2, ["passed"], "incomplete"),
        (3, ["passed"], "incomplete"),
        (5, [], "incomplete"),
        (0, [], "incomplete"),
        (0, ["skipped"], "incomplete"),
    ],
)
def test_only_a_whole_clean_run_is_green(report, code, statuses, state):
    cases = [case | {"status": status} for case, status in zip(report["cases"], statuses, strict=False)]
    html = page.render(report | {"exit_code": code, "cases": cases})
    assert f'id="headline" class="{state}">{state.capitalize()}' in html


def test_a_known_issue_is_told_once_with_what_to_do(tmp_path, capsys, report):
    known = next(case for case in report["cases"] if case["status"] == "known")
    advice = {"package": "deepspeed", "workaround": "Use a fixed scale.", "free_in": ["0.1.0"]}
    report |= {"exit_code": 0, "known_issues": {"deepspeed-growth-step": advice}}
    report["cases"] = [known | {"id": f"copy{number}"} for number in range(3)]
    lines = list(terminal.TerminalSummary(report, 80, verbose=False).lines())
    assert max(map(len, lines)) <= 80
    assert overview.headline(report) == ("affected", "Affected: 3 with known issues")
    for text in (" ".join(" ".join(lines).split()), summary(tmp_path, capsys, report)):
        for fact in (
            "How often: in 3 of 3 cases",
            "How much: 0.5 of the true gradient",
            "Workaround: Use a fixed scale.",
            "Free of it: deepspeed 0.1.0",
        ):
            assert text.count(fact) == 1, text


def test_the_page_is_self_contained_and_repeatable(report):
    html = page.render(report)
    assert html == page.render(report)
    assert re.findall(r'(?:src|href)="([^"]*)"', html) == ["data:,"]
    assert "default-src 'none'" in html


def test_users_text_reaches_the_page_only_as_data(report):
    report["cases"][0]["about"] = HOSTILE
    html = page.render(report)
    assert "onerror" not in html
    data = re.search(r'id="data"[^>]*>([^<]*)<', html)[1]
    assert json.loads(gzip.decompress(base64.b64decode(data)))["cases"][0]["about"] == HOSTILE


def test_markdown_escapes_users_text(tmp_path, capsys, report):
    report["cases"][0].update(id=HOSTILE, strategy="a|b\n# c", status="failed", reason=HOSTILE)
    text = summary(tmp_path, capsys, report)
    assert text.isascii() and "\x1b" not in text and "\n# c" not in text
    assert "img" in text and not re.search(r"(?<!\\)[<>`\[]", text)
    assert len({len(re.findall(r"(?<!\\)\|", row)) for row in text.splitlines() if row.startswith("|")}) == 1


def test_markdown_is_bounded_and_keeps_every_headline(tmp_path, capsys, report):
    failed = report["cases"][0] | {"status": "failed"}
    report["cases"] = [failed | {"id": str(n), "reason": "x" * n + "<" * 5000} for n in range(40)]
    files.write(tmp_path, report)
    markdown.main([str(tmp_path)] * 20)
    text = capsys.readouterr().out
    assert len(text) <= markdown.MOST_BYTES and text.endswith(markdown.CUT)
    assert text.count("Failed: 40 failed") == 20


def test_markdown_names_an_unreadable_report_and_goes_on(tmp_path, capsys):
    assert markdown.main([str(tmp_path), str(STORED)]) == 4
    text = capsys.readouterr().out
    assert "Unreadable" in text and "**FAIL**" in text

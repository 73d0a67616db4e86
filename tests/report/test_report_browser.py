"""The page's script, run in Chromium."""

import html
import json

import pytest

from halfcheck.report import page
from tests.support.browser import CHROMIUM, shown_by_browser
from tests.support.paths import DATA

STORED = DATA / "report_format_1.json"
HOSTILE = "</script><img src=x onerror=alert(1)><!--"


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
@pytest.mark.slow
def test_the_first_failure_opens_with_plots_and_text_stays_text(tmp_path):
    report = json.loads(STORED.read_text())
    known = next(case for case in report["cases"] if case["status"] == "known")
    layers = [{"name": HOSTILE, "weight_flushed": 0.25, "output_flushed": 0, "headroom_bits": None}]
    report["cases"] = [case for case in report["cases"] if case["status"] == "passed"]
    report["cases"].append(known | {"status": "failed", "id": HOSTILE, "reason": HOSTILE, "layers": layers})
    known["series"]["loss"][1] = known["series"]["scale"][0] = None
    known["series"]["budget_used"][-1] = 0
    report["known_issues"] = {name: {"package": "x", "workaround": HOSTILE, "free_in": []} for name in known["known"]}
    (tmp_path / "report.html").write_text(page.render(report), encoding="utf-8")
    shown = shown_by_browser(tmp_path / "report.html", tmp_path)
    assert shown.count("<svg") == 3 and 'class="skip"' in shown and "NaN" not in shown
    assert shown.count(html.escape(HOSTILE)) == 5 and "<img" not in shown
    assert shown.count("Workaround") == 1 and "0.5 of the true gradient is applied" in shown
    assert shown.index("badge failed") < shown.index("badge passed")

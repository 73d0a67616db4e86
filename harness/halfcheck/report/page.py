"""Renders report.html, which holds the report and the script that draws it."""

import base64
import gzip
import hashlib
import html
import json
from importlib import resources
from string import Template

from halfcheck.report import effects, fingerprint, gaps, overview, profile
from halfcheck.report.document import Report

SCRIPTS = ("elements.js", "plots.js", "case.js", "setup.js", "page.js")


def render(report: Report) -> str:
    cases = [case | {"checks": overview.checks(case)} for case in report["cases"]]
    digest = {
        "table": overview.table(report),
        "effects": effects.of(report),
        "swallowed": overview.lost_to_rounding(report),
        "gaps": gaps.of(report),
    }
    shown = {key: part for key, part in report.items() if key not in (fingerprint.KEY, profile.KEY)}
    data = json.dumps(shown | {"cases": cases} | digest, allow_nan=False, separators=(",", ":"))
    state, headline = overview.headline(report)
    style, script = asset("page.css"), "\n".join(map(asset, SCRIPTS))
    return Template(asset("page.html")).substitute(
        policy=f"default-src 'none'; img-src data:; style-src {policy_hash(style)}; script-src {policy_hash(script)}",
        state=state,
        headline=html.escape(headline),
        style=style,
        script=script,
        # Cases repeat themselves, so they compress well, and no text in base64 can close a tag.
        data=base64.b64encode(gzip.compress(data.encode(), compresslevel=6, mtime=0)).decode(),
    )


def asset(name: str) -> str:
    return (resources.files("halfcheck.report") / "assets" / name).read_text(encoding="utf-8")


def policy_hash(text: str) -> str:
    """Return the words with which a content security policy admits this style or script."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

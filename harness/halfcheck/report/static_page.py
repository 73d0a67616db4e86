"""Builds pages that need no script. Whatever is passed as markup must have been escaped."""

from collections.abc import Iterable
from html import escape
from string import Template

from halfcheck.report.page import asset, policy_hash


def render(title: str, state: str, headline: str, parts: Iterable[str]) -> str:
    """`state` is the class that colours the headline, and `parts` are the markup below that."""
    style = asset("page.css") + asset("static.css")
    page = Template(asset("static.html")).substitute(
        policy=f"default-src 'none'; img-src data:; style-src {policy_hash(style)}",
        title=title,
        state=state,
        headline=escape(headline),
        style=style,
        body="\n".join(parts),
    )
    return page.encode(errors="backslashreplace").decode()  # a path may hold bytes that are no text


def element(tag: str, markup: str, classes: str = "") -> str:
    attribute = f' class="{classes}"' if classes else ""
    return f"<{tag}{attribute}>{markup}</{tag}>"


def table(head: list[str] | None, rows: Iterable[list[str]]) -> str:
    lines = [element("tr", "".join(element("th", cell) for cell in head))] if head else []
    lines += [element("tr", "".join(element("td", cell) for cell in row)) for row in rows]
    return element("div", element("table", "".join(lines)), "scroll")

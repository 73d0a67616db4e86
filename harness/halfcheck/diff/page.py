"""Renders diff.html, a page without scripts that shows how far apart two runs are by step and layer."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable
from html import escape

from halfcheck.diff import gaps, settings, text
from halfcheck.diff.gaps import Gap
from halfcheck.diff.pair import StepPair
from halfcheck.diff.walk import Walk
from halfcheck.report import static_page
from halfcheck.report.faults import percent
from halfcheck.report.static_page import element, table

LEVELS = (1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 0.5)  # the shares at which a cell gets darker


def render(walk: Walk) -> str:
    state = "failed" if walk.partings else "passed" if walk.told else "incomplete"
    runs = [
        [escape(run.label), element("code", escape(run.report["cases"][0]["command"]))] for run in (walk.one, walk.two)
    ]
    parts = [element("p", escape(text.finding(walk, parting))) for parting in walk.partings]
    parts += [element("p", escape(note), "dim") for note in text.notes(walk)]
    parts.append(table(None, runs))
    if walk.pairs:
        parts += [element("h2", "The difference by step and layer"), _legend(), _pictures(walk)]
    if changed := settings.differences(walk):
        rows = [list(map(escape, (key, *values))) for key, values in changed.items()]
        head = ["", escape(walk.one.label), escape(walk.two.label)]
        parts += [element("h2", "Versions and settings that differ"), table(head, rows)]
    return static_page.render("halfcheck diff", state, text.verdict(walk), parts)


def _legend() -> str:
    words = "Each cell is the distance between the runs, as a share of the tensor's norm. "
    return element("p", words + element("span", "A framed cell", "beyond") + " is where they first differ.", "dim")


def _pictures(walk: Walk) -> str:
    pictures = [
        _picture(walk, "Gradient", ("data", "random numbers", "loss", "gradient"), _gaps_of("gradient")),
        _picture(walk, "Update", ("clipping", "learning rate", "optimizer state", "update"), _gaps_of("update")),
        _picture(walk, "Weights before the step", ("start",), _gaps_of("before")),
    ]
    return element("div", "".join(pictures), "pictures")


def _gaps_of(part: str) -> Callable[[StepPair], list[Gap]]:
    def measure(pair: StepPair) -> list[Gap]:
        if part != "before" and not pair.both_taken:
            return []
        factor = pair.hand_factors[0] / pair.hand_factors[1] if part == "gradient" else 1.0
        marks = {name: [getattr(weight, part) for weight in pair.weights(name)] for name in pair.sizes}
        return [gaps.between(name, pair.sizes[name], one, two, math.inf, factor) for name, (one, two) in marks.items()]

    return measure


def _picture(walk: Walk, title: str, stages: Iterable[str], measure: Callable[[StepPair], list[Gap]]) -> str:
    first = next((parting for parting in walk.partings[:1] if parting.stage in stages), None)
    layers: dict[str, dict[int, list[Gap]]] = defaultdict(lambda: defaultdict(list))
    for column, pair in enumerate(walk.pairs):
        for gap in measure(pair):
            layers[gap.name.rpartition(".")[0] or gap.name][column].append(gap)
    rows = []
    for layer, columns in layers.items():
        cells = [element("th", escape(layer))]
        for column, pair in enumerate(walk.pairs):
            names = {gap.name for gap in columns[column]}
            is_first = first and pair is walk.parted_at and (not first.weights or not names.isdisjoint(first.weights))
            cells.append(_cell(columns[column], bool(is_first)))
        rows.append(element("tr", "".join(cells)))
    head = element(
        "tr", "".join(element("th", each) for each in ("Step", *(str(text.step_number(pair)) for pair in walk.pairs)))
    )
    picture = element("div", element("table", head + "".join(rows), "heat"), "scroll")
    return element("figure", element("figcaption", element("b", title)) + picture)


def _cell(found: list[Gap], is_first: bool) -> str:
    if not found:
        return element("td", "")
    share = gaps.total_share(found)
    words = "0" if not share else percent(share) if share >= 1e-4 else f"{share:.0e}"
    return element("td", words, f"level{bisect(LEVELS, share)}{' beyond' if is_first else ''}")

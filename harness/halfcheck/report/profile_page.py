"""Renders profile.html: the dearest lines in their source, the cost by layer, and the ranges against fp16's limits."""

import math
import textwrap
from collections.abc import Iterable, Iterator
from html import escape

from halfcheck.report import profile_words as words
from halfcheck.report import static_page
from halfcheck.report.faults import percent
from halfcheck.report.profile import Figures, GradientProfile, HalfTensor, PlaceCost, Profile, Ranges, Span
from halfcheck.report.static_page import element, table
from halfcheck.spec.formats import FP16

WIDTH, HEIGHT = 240, 14  # of a bar, in pixels
LEFT, RIGHT = -40, 24  # the powers of two at the ends of a range's bar
LIMITS = (FP16.flushed_below, FP16.smallest_normal, FP16.largest)


def render(profile: Profile, command: str) -> str:
    remarks = list(words.remarks(profile))
    headline = words.headline(profile.gradients[0]) if profile.gradients else remarks.pop()
    parts = [element("pre", escape(command), "command"), *_paragraphs(remarks)]
    for index, gradient in enumerate(profile.gradients):
        if index:
            parts += [element("h2", escape(f"The {gradient.optimizer}")), *_paragraphs([words.headline(gradient)])]
        parts += _gradient(gradient)
    if profile.overflow:
        parts += _ranges(profile.overflow, is_in_fp16=False)
    if profile.fp8_casts:
        parts += [element("h2", "Casts to fp8"), *_paragraphs(words.fp8_casts(profile))]
    if profile.state:
        parts += [element("h2", "State in half precision"), *_paragraphs(words.state(profile.state))]
        parts.append(_state(profile.state))
    return static_page.render("halfcheck profile", "skipped", headline, parts)


def _gradient(gradient: GradientProfile) -> Iterator[str]:
    yield from _paragraphs([" ".join(words.proportion(gradient))])
    largest = max(gradient.layers.values(), default=0.0) or 1.0
    rows = [[escape(name), percent(error), _bar(error / largest)] for name, error in gradient.layers.items()]
    places = element("h2", f"The dearest places on step {gradient.step}")
    places += "".join(_place(place, gradient.distance) for place in gradient.places)
    layers = element("h2", "Cost by layer") + table(["Layer", "Its gradient's error", ""], rows)
    yield element("div", element("section", places) + element("section", layers), "columns")
    yield from _ranges(gradient.ranges, gradient.dtype == "fp16")


def _place(place: PlaceCost, distance: Figures) -> str:
    inside = f", in {words.modules(place)}" if place.modules else ""
    title = element("b", escape(f"{place.share:.0%} {place.place}")) + escape(f", {' and '.join(place.dtypes)}{inside}")
    figures = (
        f"Alone it costs {words.both(place.alone)} (whole gradient / worst tensor). "
        f"With it in fp32, {words.remainder(place, distance)}."
    )
    texts = textwrap.dedent("\n".join(place.context.values())).split("\n")
    source = [
        element("mark" if number == place.line else "span", escape(f"{number:4}  {text}"))
        for number, text in zip(place.context, texts, strict=False)
    ]
    listing = element("pre", "\n".join(source)) if source else ""
    return element("p", title) + listing + element("p", escape(figures), "dim")


def _ranges(ranges: Ranges, is_in_fp16: bool) -> list[str]:
    rows = [[escape(layer.name), *_span(layer.activations), *_span(layer.gradients)] for layer in ranges.layers]
    head = ["Layer", "Activations", "Headroom", "Flushed", "Scaled gradients", "Headroom", "Flushed"]
    legend = "Each bar is on a log scale. The marks are where fp16 flushes to zero, turns subnormal and overflows."
    parts = [element("h2", "Range"), *_paragraphs(words.ranges(ranges, is_in_fp16))]
    return [*parts, element("p", legend, "dim"), table(head, rows)] if rows else []


def _span(span: Span | None) -> list[str]:
    if span is None:
        return ["", "", ""]
    start, end = _position(span.smallest), _position(span.largest)
    marks = "".join(f'<path class="limit" d="M{_position(limit):.1f},0V{HEIGHT}"/>' for limit in LIMITS)
    bar = _rectangle(start, end - start, "over" if span.headroom < 0 else "run")
    return [_picture(bar + marks), f"{span.headroom:.1f} bits", f"{span.flushed:.1%}"]


def _position(magnitude: float) -> float:
    exponent = math.log2(magnitude) if magnitude > 0 else LEFT
    return WIDTH * (min(max(exponent, LEFT), RIGHT) - LEFT) / (RIGHT - LEFT)


def _state(tensors: list[HalfTensor]) -> str:
    rows = []
    for tensor in tensors:
        at_end = "" if tensor.lost_at_end is None else f"{tensor.lost_at_end:.0%}"
        rows.append(
            [*map(escape, (tensor.name, tensor.kind, tensor.dtype)), f"{tensor.lost:.0%}", _bar(tensor.lost), at_end]
        )
    return table(["Tensor", "Kind", "Dtype", "Lost", "", "At the schedule's end"], rows)


def _bar(share: float) -> str:
    return _picture(_rectangle(0, WIDTH * share, "run"))


def _rectangle(start: float, width: float, colour: str) -> str:
    return f'<rect class="{colour}" x="{start:.1f}" y="3" width="{max(width, 1):.1f}" height="{HEIGHT - 6}"/>'


def _picture(shapes: str) -> str:
    return f'<svg class="bar" viewBox="0 0 {WIDTH} {HEIGHT}" aria-hidden="true">{shapes}</svg>'


def _paragraphs(texts: Iterable[str]) -> list[str]:
    return [element("p", escape(text[:1].upper() + text[1:] if text.startswith("the ") else text)) for text in texts]

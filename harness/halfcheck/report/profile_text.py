"""How a profile reads in a terminal."""

from collections.abc import Iterator

from halfcheck.report import profile_words as words
from halfcheck.report.faults import counted, line
from halfcheck.report.profile import GradientProfile, Profile
from halfcheck.report.terminal import wrap

INDENT = " " * 9


def lines(profile: Profile, width: int) -> Iterator[str]:
    yield from ("", "What half precision costs:")
    for remark in words.remarks(profile):
        yield from wrap(remark, width, "  ")
    for gradient in profile.gradients:
        if len(profile.gradients) > 1:
            yield from ("", *wrap(f"For the {gradient.optimizer}:", width, "  "))
        yield from wrap(" ".join([words.headline(gradient), *words.proportion(gradient)]), width, "  ")
        yield from _places(gradient, width)
        yield from _section("Range", list(words.ranges(gradient.ranges, gradient.dtype == "fp16")), width)
    if profile.overflow:
        yield from _section("Range", list(words.ranges(profile.overflow, is_in_fp16=False)), width)
    yield from _section("Casts to fp8", list(words.fp8_casts(profile)), width)
    yield from _section("State in half precision", list(words.state(profile.state)), width)


def _places(gradient: GradientProfile, width: int) -> Iterator[str]:
    yield from ("", f"The dearest places on step {gradient.step}, with distances as whole gradient / worst tensor:")
    for place in gradient.places:
        inside = f", in {words.modules(place)}" if place.modules else ""
        yield from wrap(f"{place.place}, {' and '.join(place.dtypes)}{inside}", width, f"  {place.share:5.0%}  ")
        if place.source:
            yield INDENT + line(place.source, width - len(INDENT))
        remainder = words.remainder(place, gradient.distance)
        yield from wrap(f"alone it costs {words.both(place.alone)}; with it in fp32, {remainder}", width, INDENT)
    if gradient.other_places:
        yield f"  {gradient.other_share:5.0%}  {counted(gradient.other_places, 'other place')}"


def _section(title: str, items: list[str], width: int) -> Iterator[str]:
    if items:
        yield from ("", f"{title}:")
    for item in items:
        yield from wrap(item, width, "- ")

"""The checks on a model that a script's ranks share. `gradient/across_ranks.py` explains its wrong gradients."""

import math
from collections.abc import Iterator

from halfcheck.judge.copies import unequal_copies
from halfcheck.judge.facts import Facts
from halfcheck.judge.gradient.across_ranks import SUM_IT
from halfcheck.judge.verdict import Finding
from halfcheck.record.parallel import Mesh
from halfcheck.spec.objective import SAME_FACTOR, is_same_factor

FEWEST_STEPS = 3
STEADY = 2.0**-14  # a norm that clipping holds at its limit varies by no more than this in fp32


def has_mesh(facts: Facts) -> bool:
    return facts.first.mesh is not None


def copies_get_the_same_gradient(facts: Facts) -> Iterator[Finding]:
    """The gradient check sees only the mean of the copies' gradients, which may well be right."""
    if not facts.has_gradient or facts.found_in("gradient"):
        return
    for name, axis in unequal_copies(facts.records, _mesh(facts).rounding):
        if name not in facts.gradient.unseen:
            message = (
                f"its copies along {axis} get different gradients{facts.in_the_step}, so they drift apart. {SUM_IT}"
            )
            yield facts.finding("not_summed", message, name)


def clipping_counts_each_weight_once(facts: Facts) -> Iterator[Finding]:
    """A norm that matches no known mistake may be that of other weights, and is left alone."""
    mesh = _mesh(facts)
    if not facts.has_gradient or facts.found_in("gradient") or facts.loop.has_engine:
        return
    for clip in (each for each in facts.loop.clips if not each.by_value and each.scale == 1 and each.limit < math.inf):
        used = clip.limit / clip.kept if 0 < clip.kept < 1 else clip.norm
        if used is None or math.isclose(used, mesh.norm, rel_tol=2 * SAME_FACTOR):
            continue
        if miscount := next((each for each in mesh.miscounts if is_same_factor(each.norm, used)), None):
            message = f"the clipping at {clip.place} takes the norm for {used:.3g}, and it is {mesh.norm:.3g}: it"
            yield facts.finding("wrong_norm", f"{message} {miscount.words}", ratio=used / mesh.norm)


def clipping_by_hand_counts_each_weight_once(facts: Facts) -> Iterator[Finding]:
    """Such clipping shows in that it holds some norm at its limit, step after step. That has to be the true one."""
    records = [each[0] for each in facts.steps if each[0].is_natural and each[0].loop and each[0].loop.edit]
    meshes = [record.mesh for record in records if record.mesh]
    if len(meshes) < FEWEST_STEPS or any(each.check == "gradient" for each in facts.earlier_findings):
        return
    for index, miscount in enumerate(meshes[0].miscounts):
        norms = {mesh.norm: mesh.miscounts[index].norm for mesh in meshes if index < len(mesh.miscounts)}
        limit = max(norms.values())
        true = [norm for norm, held in norms.items() if math.isclose(held, limit, rel_tol=STEADY)]
        if len(true) >= FEWEST_STEPS and not math.isclose(min(true), max(true), rel_tol=16 * STEADY):
            assert records[0].loop and records[0].loop.edit
            message = (
                f"the script clips the gradient at {records[0].loop.edit.place or facts.loop.place} to a norm of "
                f"{limit:.3g}, and leaves one of {min(true):.3g} to {max(true):.3g}: it {miscount.words}"
            )
            yield facts.finding("wrong_norm", message, step=None)
            return


def _mesh(facts: Facts) -> Mesh:
    assert facts.first.mesh
    return facts.first.mesh

"""Builds the evidence for each step of a script, with a joint replay if its forward passes cross ranks."""

from dataclasses import replace

from halfcheck.errors import NoReference
from halfcheck.judge import objective as promises
from halfcheck.judge.copies import pairs_of_copies, unequal_copies
from halfcheck.judge.evidence import Evidence
from halfcheck.judge.gradient import sketches
from halfcheck.record.parallel import Mesh, RankGraph
from halfcheck.record.step import StepRecord
from halfcheck.replay import noise
from halfcheck.script import evidence
from halfcheck.script.evidence import AskRanks, loop_of
from halfcheck.script.messages import ReplayRequest
from halfcheck.script.parallel import axes, edits, norms, objective
from halfcheck.script.parallel import records as rewriting
from halfcheck.script.parallel.layout import LayoutFinder
from halfcheck.script.parallel.plan import ReplayPlan
from halfcheck.script.parallel.reference import JointReference
from halfcheck.words import some


class EvidenceBuilder:
    """Is shown each step in turn."""

    def __init__(self, ask: AskRanks) -> None:
        self._ask = ask
        self._layouts = LayoutFinder()
        self._rounded_apart: set[str] = set()

    def of_step(self, records: list[StepRecord]) -> Evidence:
        if not any(loop_of(record).has_exchanges for record in records):
            return evidence.of_step(records, self._ask)
        graphs: list[RankGraph] = self._ask([ReplayRequest("together", ("graph",))] * len(records))
        if opaque := [name for graph in graphs for name in graph.opaque]:
            if any(graph.holdings != graphs[0].holdings for graph in graphs):
                raise NoReference(
                    f"the ranks share one model, and {some(dict.fromkeys(opaque))} talks to other ranks beside a "
                    "kernel that bypasses torch's operators, so its forward pass cannot be differentiated"
                )
            return evidence.of_step(records, self._ask)
        plan = ReplayPlan.of(graphs)
        names = {group: name for record in records for group, name in loop_of(record).declared_axes.items() if name}
        names |= {group: name for graph in graphs for group, name in graph.axes.items() if name}
        model_axes = axes.model_axes(plan, names)
        if not (model_axes and plan.rounds):
            return evidence.of_step(records, self._ask)
        replicas = axes.replicas(model_axes, len(records))
        losses = objective.distinct_losses(plan, replicas)
        mesh = Mesh(
            axes=model_axes + axes.data_axis(replicas, names),
            replicas=replicas,
            first_losses=[rank for own in losses for rank in own],
        )
        return self._of_shared_model(rewriting.with_losses(records, plan, replicas), plan, mesh)

    def _of_shared_model(self, records: list[StepRecord], plan: ReplayPlan, mesh: Mesh) -> Evidence:
        precision = evidence.precision_of(records)
        mesh.rounding = noise.MARGIN * noise.unit(precision)
        means = [replace(record, loop=replace(loop_of(record), rank_divisors={})) for record in records]
        reference = JointReference(
            ask=self._ask,
            plan=plan,
            loss_weights=promises.as_run(means),
            precision=precision,
            copies=sum(bool(plan.losses_of(rank)) for rank in range(len(records))) / len(mesh.first_losses),
        )
        layout = self._layouts.find(plan, mesh.axes, records, reference.shares(), mesh.rounding)
        mesh.holders, mesh.undecided = layout.holders, layout.undecided
        mesh.course = axes.course(plan, layout.names)

        records = rewriting.with_common_names(means, layout.names)
        norms.add_norms(mesh, records)
        mesh.has_free_factor = any(map(edits.arrives_late, records))
        own_names = [{common: own for own, common in names.items()} for names in layout.names]
        records = edits.with_edits(records, own_names, [graph.groups for graph in plan.graphs], mesh.counts)
        records = self._without_rounding_apart([replace(record, mesh=mesh) for record in records])
        mesh.copied = {name for name, _, _ in pairs_of_copies(records)}
        shards = [name for name in plan.graphs[-1].holdings if layout.names[-1][name] not in mesh.copied]
        mesh.overflow_target = next(reversed(shards), None)

        by_rank = [record.gradients.sketches for record in records if record.gradients]
        reference = replace(reference, names=layout.names, calibration=sketches.calibration(by_rank))
        reference, weight = _best_reading(reference, records, mesh)
        divisors = dict.fromkeys(records[0].weights.shapes, len(records) / weight) if weight != 1 else {}
        records = [replace(record, loop=replace(loop_of(record), rank_divisors=divisors)) for record in records]
        return evidence.with_reference(records, reference.reweighted(promises.promised(records)))

    def _without_rounding_apart(self, records: list[StepRecord]) -> list[StepRecord]:
        """Copies that each compute their own gradient drift by their last bits if a GPU's kernel is not repeatable."""
        assert (mesh := records[0].mesh)
        apart = {name for name, _ in unequal_copies(records, mesh.rounding)}
        self._rounded_apart |= {name for name, _ in unequal_copies(records, 0.0)} - apart
        return [rewriting.without_digests(record, self._rounded_apart) for record in records]


def _best_reading(reference: JointReference, records: list[StepRecord], mesh: Mesh) -> tuple[JointReference, float]:
    """Return the reference and the weight on the mean over the ranks that the applied gradient comes nearest to.

    A hook or an identity function that changes a gradient may be a choice, or may make up for a collective.
    """
    applied = sketches.applied(records)
    weight, fitting = objective.best_weight(records[0], mesh, applied, reference.run().gradients)
    if fitting < len(applied) and any(graph.has_shaping for graph in reference.plan.graphs):
        unshaped = replace(reference, is_shaped=False)
        other_weight, other_fitting = objective.best_weight(records[0], mesh, applied, unshaped.run().gradients)
        if other_fitting > fitting:
            return unshaped, other_weight
    return reference, weight

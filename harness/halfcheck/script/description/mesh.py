"""Says how a script's ranks share its model."""

from halfcheck.record.parallel import Axis, Mesh
from halfcheck.record.step import StepRecord
from halfcheck.script.evidence import loop_of
from halfcheck.words import some


def describe(record: StepRecord) -> str | None:
    """Return None for plain data parallelism."""
    if record.mesh:
        return " x ".join(map(_axis, record.mesh.axes)) + _weights(record, record.mesh)
    declared = loop_of(record).declared_axes
    if len(declared) < 2:
        return None
    return " x ".join(f"{len(group)} data" + (f' "{name}"' if name else "") for group, name in declared.items())


def _axis(axis: Axis) -> str:
    name = f' "{axis.name}"' if axis.name else ""
    return f"{axis.size} {axis.role}{name} (ranks {some(map(str, axis.groups[0]), 4)})"


def _weights(record: StepRecord, mesh: Mesh) -> str:
    return f"; {len(mesh.copied)} of {len(record.weights.shapes)} weights are copied within a replica"

"""Lets `torch.compile` really compile, and still gets the compiled code onto the tape.

A compiled graph computes the values and the gradient that are judged, but shows no operators. So just before it, the
graph that Dynamo captured runs eagerly on the same inputs and random state. That run is taped, its effects are undone,
and each compiled result then stands on the tape for its eager twin.
"""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from halfcheck import torch_internals
from halfcheck.record.kernels import CompiledGraph
from halfcheck.record.loop import Setup
from halfcheck.script.probe import callers
from halfcheck.script.probe.dataflow import is_plain
from halfcheck.script.probe.eager_twin import eager_form, run_without_effects
from halfcheck.script.probe.patcher import Call, Patcher
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.tape.recorder import is_float
from halfcheck.tape.tape import flat

EAGER = "HALFCHECK_RUN_EAGER"


@dataclass(kw_only=True)
class CompileWrappers:
    """The wrappers of `torch.compile` and of the call in which Dynamo hands a graph to a backend."""

    setup: Setup
    patcher: Patcher
    recorder: ScriptRecorder
    _is_prepared: bool = False

    def compile(self, original: Call, model: Any = None, **kwargs: Any) -> Any:
        if kwargs.get("disable"):
            return original(model, **kwargs)
        if model is None:  # used as a decorator with arguments
            return functools.partial(self.compile, original, **kwargs)
        if os.environ.get(EAGER):
            return self._run_eagerly(original, model, kwargs)
        if not self._is_prepared:
            self._is_prepared = True
            torch_internals.wrap_backend_call(self._compile_graph)
            self.patcher.hide_from_dynamo()
        # A call that the probe has to see, such as that of a hook's registration, breaks the graph.
        return original(model, **kwargs | {"fullgraph": False})

    def _run_eagerly(self, original: Call, model: Any, kwargs: dict[str, Any]) -> Any:
        torch.compiler.set_stance("force_eager")
        compiled = original(model, **kwargs)
        name = getattr(model, "__qualname__", type(model).__name__)
        gap = f"what torch.compile makes of {name}, which ran eagerly"
        if isinstance(compiled, nn.Module):
            self.setup.not_seen.add(gap)
            return compiled

        # Libraries compile functions as they are imported, so a function counts only once it is called.
        @functools.wraps(compiled)
        def noted(*args: Any, **kwargs: Any) -> Any:
            self.setup.not_seen.add(gap)
            return compiled(*args, **kwargs)

        return noted

    def _compile_graph(self, backend: Call, graph: fx.GraphModule, examples: Sequence[Any]) -> Call:
        place = callers.source_line()
        twin, obstacle = eager_form(graph)
        if obstacle:
            self.setup.not_seen.add(
                f"what torch.compile makes of the code at {place}, which ran eagerly for its {obstacle}"
            )
            torch_internals.run_frame_eagerly(obstacle)
        # By default, Inductor has a generator of its own, whose draws no eager run could repeat.
        with self.patcher.bypassed(), torch_internals.drawing_like_eager_code():
            compiled = backend(graph, examples)
        return functools.partial(self._run, compiled, twin, place)

    def _run(self, compiled: Call, twin: fx.GraphModule, place: str, *inputs: Any) -> Any:
        recorder = self.recorder
        if self.patcher.is_unobserved or not recorder.is_taping(inputs):
            with recorder.paused(), self.patcher.bypassed():
                return compiled(*inputs)
        start = len(recorder.operators)
        with recorder.compiled_graph(place):
            run = run_without_effects(twin, inputs, recorder)
        with recorder.paused(), self.patcher.bypassed():
            results = compiled(*inputs)
        pairs = [*zip(flat([run.results]), flat([results]), strict=True), *run.written]
        pairs = [(eager, real) for eager, real in pairs if is_float(real) and is_plain(real) and eager is not real]
        with self.patcher.unobserved():
            error = max((_relative_error(real, eager) for eager, real in pairs), default=0.0)
            graph = CompiledGraph(place, error, draws_differ=not run.has_drawn_like_now())
        if run.has_drawn:
            self.setup.not_seen.add("the random numbers of compiled code, which was made to draw as eager code does")
        recorder.provenance.compiled.update(dict.fromkeys(recorder.operators[start:], graph))
        for eager, real in pairs:
            if not (real.is_leaf and real.requires_grad):
                recorder.add_alias(eager, real)
        return results


def _relative_error(real: torch.Tensor, eager: torch.Tensor) -> float:
    finite = real.isfinite() & eager.isfinite()
    difference = (real.where(finite, 0).float() - eager.where(finite, 0).float()).norm()
    return float(difference / eager.where(finite, 0).float().norm()) if difference else 0.0

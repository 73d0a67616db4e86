"""These stand-ins call another variant of the taped operator, which suits a replay."""

from typing import Any

from halfcheck.tape.tape import Operator


def reshaped(_: Operator, given: dict[str, Any]) -> Any:
    """Stand in for a view, since fp32 kernels may lay their results out anew."""
    return given["self"].reshape(given["size"])


def with_dense_gradient(operator: Operator, given: dict[str, Any]) -> Any:
    """Stand in for an embedding, since views and hooks cannot take a sparse gradient."""
    return operator.function(**given | {"sparse": False})


def without_widening(operator: Operator, given: dict[str, Any]) -> Any:
    """Stand in for a softmax. CUDA's can read fp16 and write fp32, and then refuses an input in fp32."""
    return operator.function(given["self"], given["dim"], False)

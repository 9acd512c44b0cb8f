"""Stable names for the variables that a checkpoint stores."""

from collections.abc import Iterable
from typing import Any


def nest_state(**parts: Any) -> dict[str, Any]:
    """Joins variables and the `state_variables()` of components. Skips parts that are None."""
    state = {}
    for name, part in parts.items():
        if hasattr(part, "state_variables"):
            part = part.state_variables()
        if isinstance(part, dict):
            state.update({f"{name}/{key}": value for key, value in part.items()})
        elif part is not None:
            state[name] = part
    return state


def numbered(variables: Iterable[Any]) -> dict[str, Any]:
    """Names variables by position, since Keras's own names depend on what was built before."""
    return {str(index): variable for index, variable in enumerate(variables)}


def size_in_bytes(variables: Iterable[Any]) -> int:
    """The memory that variables or tensors of known shape take."""
    return sum((v.shape.num_elements() or 0) * v.dtype.size for v in variables)

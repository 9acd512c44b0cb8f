"""Measures, from a traced graph, what one sample costs any network."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

_VIEWS = frozenset(["Placeholder", "Reshape", "Identity", "ExpandDims", "Squeeze", "StopGradient"])


class Footprint(NamedTuple):
    bytes_per_sample: int
    """Every intermediate result of the forward pass, as if none were freed or fused."""
    is_dense: bool
    """True without convolutions, the one case in which XLA beats oneDNN on a CPU."""
    variables: Sequence[tf.Variable] = ()
    """Those that the pass reads."""


def measure_footprint(forward: Callable[[Any], Any], spec: Any) -> Footprint:
    """Traces `forward` on a batch of `spec` without running it."""
    batch = 7919  # a prime, which tells tensors that grow with the batch from weights
    batched = tf.nest.map_structure(lambda s: tf.TensorSpec([batch, *s.shape], s.dtype), spec)
    graph = tf.function(forward, autograph=False).get_concrete_function(batched).graph
    total = 0
    for op in graph.get_operations():
        for output in op.outputs if op.type not in _VIEWS else ():
            elements = output.shape.num_elements()
            if elements and elements % batch == 0:
                total += elements // batch * output.dtype.size
    is_dense = not any("Conv" in op.type for op in graph.get_operations())
    return Footprint(total, is_dense, graph.variables)

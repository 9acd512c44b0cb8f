"""Records the inputs and pre-activations of layers while a model runs, without changing it."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf
import tf_keras

from tfa_ext.networks.gru import Gru, Projection

Layer: TypeAlias = tf_keras.layers.Layer


class Call(NamedTuple):
    """One call of a layer."""

    inputs: tf.Tensor  # or a `tf.SparseTensor`
    preactivations: tf.Tensor


class _WithoutActivation:
    """Stands in for a layer as `self`, so that its own `call` stops before the activation."""

    activation = None

    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


class _Recording(threading.local):
    def __init__(self) -> None:
        self.graph: tf.Graph | None = None
        self.calls: dict[int, list[Call]] = {}


# Replicas run in threads and share their layers, so hooks are counted and records are per thread.
_lock = threading.Lock()
_hook_users: collections.Counter[int] = collections.Counter()
_thread = _Recording()


@contextlib.contextmanager
def record_calls(layers: Sequence[Layer]) -> Iterator[dict[int, list[Call]]]:
    """Yields the calls that this thread makes to each of `layers`, by `id(layer)`.

    Calls inside a nested graph (`tf.function`, `tf.cond`, `tf.while_loop`) are left out: their
    tensors cannot be used outside it.
    """
    calls: dict[int, list[Call]] = {id(layer): [] for layer in layers}
    outer = _thread.graph, _thread.calls
    _thread.graph, _thread.calls = tf.compat.v1.get_default_graph(), calls
    with _lock:
        for layer in layers:
            _hook_users[id(layer)] += 1
            layer.__dict__["call"] = _hook(layer)
    try:
        yield calls
    finally:
        _thread.graph, _thread.calls = outer
        with _lock:
            for layer in layers:
                _hook_users[id(layer)] -= 1
                if not _hook_users[id(layer)]:
                    del _hook_users[id(layer)], layer.__dict__["call"]


def _hook(layer: Layer) -> Callable[..., tf.Tensor | None]:
    @tf.autograph.experimental.do_not_convert
    def note(inputs: tf.Tensor, preactivations: tf.Tensor) -> None:
        graph, calls = _thread.graph, _thread.calls
        is_dense = isinstance(preactivations, tf.Tensor)
        if is_dense and id(layer) in calls and graph is tf.compat.v1.get_default_graph():
            calls[id(layer)].append(Call(inputs, preactivations))

    @tf.autograph.experimental.do_not_convert
    def call(inputs: tf.Tensor) -> tf.Tensor:
        preactivations = type(layer).call(_WithoutActivation(layer), inputs)
        note(inputs, preactivations)
        activation = getattr(layer, "activation", None)
        return preactivations if activation is None else activation(preactivations)

    return note if isinstance(layer, Projection) else call


def kernel_of(layer: Layer) -> tf.Variable:
    return layer.embeddings if isinstance(layer, tf_keras.layers.Embedding) else layer.kernel


def sites_of(layer: Layer) -> list[Layer]:
    """What is recorded for a layer: itself, or a GRU's two products."""
    return [layer.of_inputs, layer.of_state] if isinstance(layer, Gru) else [layer]

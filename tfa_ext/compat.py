"""Loads TensorFlow and TF-Agents quietly, and holds what reaches into their insides."""

import contextlib
import gc
import operator
import os
import random
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


@contextlib.contextmanager
def _hold_back_stderr() -> Iterator[None]:
    """Drops banners written to stderr from Python or C++. Shows them if the block fails."""
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile("w+", errors="replace") as held:
        os.dup2(held.fileno(), 2)
        try:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    yield
            finally:
                sys.stderr.flush()
                os.dup2(original, 2)
                os.close(original)
        except Exception:
            held.seek(0)
            sys.stderr.write(held.read())
            raise


@contextlib.contextmanager
def _pause_collector() -> Iterator[None]:
    """It would walk TensorFlow's million new objects again and again, to free none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


with _hold_back_stderr(), _pause_collector():
    import gym_notices.notices

    gym_notices.notices.notices.clear()  # legacy Gym, which TF-Agents imports, prints these
    import tensorflow as tf
    from tensorflow.python.autograph.impl import api as autograph
    from tensorflow.python.eager import context
    from tf_agents.specs import tensor_spec
    from tf_agents.utils import common
    from tf_keras.src import backend as keras_backend

_stock_sample_bounded_spec = tensor_spec.sample_bounded_spec


def _sample_bounded_spec(spec: Any, seed: Any = None, outer_dims: Any = None) -> tf.Tensor:
    """TF-Agents cannot sample narrow integers, where a uint8 maximum of 255 wraps to 0 under
    NumPy 2, or integers with one bound for all elements and another for each."""
    if not spec.dtype.is_integer:
        return _stock_sample_bounded_spec(spec, seed, outer_dims)
    bounded = tensor_spec.BoundedTensorSpec.from_spec(spec)
    bounds = [bounded.minimum, bounded.maximum]
    if any(bound.ndim for bound in bounds):
        bounds = [np.broadcast_to(bound, spec.shape) for bound in bounds]
    dtype = spec.dtype if spec.dtype.size >= 4 else tf.int32
    wide = tensor_spec.BoundedTensorSpec(spec.shape, dtype, *bounds)
    return tf.cast(_stock_sample_bounded_spec(wide, seed, outer_dims), spec.dtype)


tensor_spec.sample_bounded_spec = _sample_bounded_spec

# AutoGraph would rewrite this function, and Python would then warn about the `is ()` inside it.
common.safe_has_state = tf.autograph.experimental.do_not_convert(common.safe_has_state)

# For our methods that a user's `tf.function` traces, where rewriting them would double the wait.
# Unlike `do_not_convert`, it leaves AutoGraph on for the user's own Keras layers.
not_rewritten = autograph.call_with_unspecified_conversion_status


class KnowsFormerNames(tf.Module):
    """Lets `tf.train.Checkpoint` restore files whose keys are attributes that have since gone."""

    former_names: Mapping[str, str | None] = {}  # to where each is now, or None if nothing needs it

    def _lookup_dependency(self, name: str, *cached: Any, **keywords: Any) -> Any:
        if name not in self.former_names:
            return super()._lookup_dependency(name, *cached, **keywords)
        if place := self.former_names[name]:
            return operator.attrgetter(place)(self)
        # It takes the value, so that TensorFlow does not report that as lost.
        return self.__dict__.setdefault(f"_self_former{name}", [tf.Variable(0.0, trainable=False)])[
            0
        ]


def direct_call(function: Any) -> Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]:
    """Calls a concrete function on flat tensors, skipping argument binding and gradient tapes.

    For a small policy those cost twice as much as the policy itself, on every step.
    """
    call = context.context().call_function
    function.add_to_graph()
    name, count = function.inference_fn.name, len(function.outputs)
    captured = list(function.captured_inputs)
    devices = {each.device for each in function.variables if each.dtype != tf.int32}
    device = tf.device(devices.pop() if len(devices) == 1 else "")  # in any thread's scope

    def run(inputs: Sequence[tf.Tensor], _keep_alive: Any = function) -> Sequence[tf.Tensor]:
        with device:
            return call(name, [*inputs, *captured], count)

    return run


def shareable_zeros(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Returns an array that `view_as_tensor` can show to TensorFlow."""
    alignment = 64  # TensorFlow's kernels require it
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size].view(dtype).reshape(shape)


def view_as_tensor(array: np.ndarray) -> tf.Tensor:
    """Returns a tensor over the array's own memory. Take a new one after every write.

    A tensor keeps the first copy of itself that is sent to a device, so on a GPU an old one would
    show the old values for ever.
    """
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """Puts back the global random streams of Python, NumPy, TensorFlow and Keras afterwards."""
    keras = getattr(keras_backend._SEED_GENERATOR, "generator", None)
    streams = [each for each in (random, getattr(context.context(), "_rng", None), keras) if each]
    states, of_numpy = [each.getstate() for each in streams], np.random.get_state()
    try:
        yield
    finally:
        np.random.set_state(of_numpy)
        for stream, state in zip(streams, states, strict=True):
            stream.setstate(state)


def is_initialized() -> bool:
    """Whether TensorFlow has run an op, after which its devices and threads are fixed."""
    return context.context()._initialized


def variables_by_input(function: Any) -> dict[str, tf.Variable]:
    """The variable behind each captured input of a concrete function, by the input's name."""
    variables = {id(variable.handle): variable for variable in function.variables}
    captures = function.graph.captures
    return {inner.name: variables[id(outer)] for outer, inner in captures if id(outer) in variables}

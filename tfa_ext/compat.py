"""Loads TensorFlow and TF-Agents quietly, and holds everything that reaches into their insides."""

import contextlib
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np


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


with _hold_back_stderr():
    import gym_notices.notices

    gym_notices.notices.notices.clear()  # legacy Gym, which TF-Agents imports, prints these
    import tensorflow as tf
    from tensorflow.python.eager import context
    from tf_agents.specs import tensor_spec
    from tf_agents.utils import common

_stock_sample_bounded_spec = tensor_spec.sample_bounded_spec


def _sample_bounded_spec(spec: Any, seed: Any = None, outer_dims: Any = None) -> tf.Tensor:
    """TF-Agents cannot sample narrow integers. A uint8 maximum of 255 wraps to 0 under NumPy 2."""
    if not spec.dtype.is_integer or spec.dtype.size >= 4:
        return _stock_sample_bounded_spec(spec, seed, outer_dims)
    bounded = tensor_spec.BoundedTensorSpec.from_spec(spec)
    wide = tensor_spec.BoundedTensorSpec(spec.shape, tf.int32, bounded.minimum, bounded.maximum)
    return tf.cast(_stock_sample_bounded_spec(wide, seed, outer_dims), spec.dtype)


tensor_spec.sample_bounded_spec = _sample_bounded_spec

# AutoGraph would rewrite this function, and Python would then warn about the `is ()` inside it.
common.safe_has_state = tf.autograph.experimental.do_not_convert(common.safe_has_state)


def direct_call(function: Any) -> Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]:
    """Calls a concrete function on flat tensors, skipping argument binding and gradient tapes.

    For a small policy those cost twice as much as the policy itself, on every step.
    """
    call = context.context().call_function
    function.add_to_graph()
    name, count = function.name, len(function.outputs)
    captured = list(function.captured_inputs)

    def run(inputs: Sequence[tf.Tensor], _keep_alive: Any = function) -> Sequence[tf.Tensor]:
        return call(name, [*inputs, *captured], count)

    return run


def shared_zeros(shape: Sequence[int], dtype: Any) -> tuple[np.ndarray, tf.Tensor]:
    """Returns one block of host memory as both an array to write and a tensor to read."""
    alignment = 64  # TensorFlow's kernels require it
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    array = raw[start : start + size].view(dtype).reshape(shape)
    return array, tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def is_initialized() -> bool:
    """Whether TensorFlow has run an op, after which its devices and threads are fixed."""
    return context.context()._initialized


def variables_by_input(function: Any) -> dict[str, tf.Variable]:
    """The variable behind each captured input of a concrete function, by the input's name."""
    variables = {id(variable.handle): variable for variable in function.variables}
    captures = function.graph.captures
    return {inner.name: variables[id(outer)] for outer, inner in captures if id(outer) in variables}

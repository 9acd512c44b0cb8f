"""Runs the traced graph of a small policy with NumPy.

Between two environment steps, even an empty call into TensorFlow takes longer than NumPy needs for
a whole small network. The graph stays the one definition of the policy: this only walks its ops.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfa_ext import compat

SAMPLING_SCOPE = "action_sampling"
"""Random ops under this name scope draw from NumPy, and the ops that seed them are left out."""

_MAX_OPS = 400  # a longer graph is quicker with XLA
_MAX_PRODUCT = 2**18  # multiplications; above it, NumPy's BLAS starts threads of its own
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "AddV2": np.add,
    "BiasAdd": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Neg": np.negative,
    "Abs": np.abs,
    "Square": np.square,
    "Less": np.less,
    "Minimum": np.minimum,
    "Maximum": np.maximum,
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Relu": lambda x: np.maximum(x, 0),
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "SelectV2": np.where,
    "ZerosLike": np.zeros_like,
    "ConcatV2": lambda *parts: np.concatenate(parts[:-1], parts[-1]),
}


class Unsupported(Exception):
    """The graph has an op that must be left to TensorFlow."""


class NumpyGraph:
    """A concrete function with static shapes, as a list of NumPy calls.

    Variables are read by `refresh`, which also computes whatever depends on them alone.

    Raises:
        Unsupported: If the results, or the side effects, might differ from TensorFlow's.
    """

    def __init__(self, function: Any, num_inputs: int) -> None:
        ops = function.graph.get_operations()
        if len(ops) > _MAX_OPS:
            raise Unsupported(f"{len(ops)} ops")
        for op in ops:
            uses_state = op.op_def.is_stateful and op.type != "ReadVariableOp"
            if uses_state and SAMPLING_SCOPE not in op.name:
                raise Unsupported(op.type)
        self._variables_by_input = compat.variables_by_input(function)
        self._values: list[Any] = [None] * num_inputs
        self._slots = {x.name: slot for slot, x in enumerate(function.inputs[:num_inputs])}
        self._changing = set(range(num_inputs))  # slots that get a new value in every call
        self._variables: dict[int, tf.Variable] = {}
        self._at_refresh: list[Any] = []
        self._at_call: list[Any] = []
        self._outputs = [self._slot(output) for output in function.outputs]
        read = tf.function(
            lambda: list(map(tf.identity, self._variables.values())), autograph=False
        )
        self._read = compat.direct_call(read.get_concrete_function())

    def refresh(self, seed: Sequence[int]) -> None:
        """Takes the variables' present values, and restarts the random numbers from `seed`."""
        self._random = np.random.default_rng(seed)
        for slot, value in zip(self._variables, self._read([]) or (), strict=True):
            self._values[slot] = value.numpy()
        self._run(self._at_refresh)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        self._values[: len(inputs)] = inputs
        self._run(self._at_call)
        return [self._values[slot] for slot in self._outputs]

    def _run(self, calls: list[Any]) -> None:
        values = self._values
        value_of = values.__getitem__
        with np.errstate(all="ignore"):  # as in TensorFlow; the update reports what is not finite
            for result, function, arguments in calls:
                values[result] = function(*map(value_of, arguments))

    def _slot(self, tensor: tf.Tensor) -> int:
        """Where a tensor's value is kept. The first use adds the calls that compute it."""
        if tensor.name not in self._slots:
            self._slots[tensor.name] = self._add(tensor)
        return self._slots[tensor.name]

    def _add(self, tensor: tf.Tensor) -> int:
        op = tensor.op
        is_plain = tensor.dtype.is_integer or tensor.dtype in (tf.float32, tf.float64, tf.bool)
        if not (is_plain and tensor.shape.is_fully_defined()):
            raise Unsupported(tensor.name)
        if op.type in ("Identity", "Reshape") and op.inputs[0].shape == tensor.shape:
            return self._slot(op.inputs[0])
        slot = len(self._values)
        self._values.append(tf.get_static_value(tensor))
        if op.type == "ReadVariableOp" and op.inputs[0].name in self._variables_by_input:
            self._variables[slot] = self._variables_by_input[op.inputs[0].name]
        elif self._values[slot] is None:
            function, inputs = self._translate(tensor)
            arguments = [self._slot(x) for x in inputs]
            if arguments and self._changing.isdisjoint(arguments):
                self._at_refresh.append((slot, function, arguments))
            else:
                self._at_call.append((slot, function, arguments))
                self._changing.add(slot)
        return slot

    def _translate(self, tensor: tf.Tensor) -> tuple[Callable[..., Any], Sequence[tf.Tensor]]:
        """Returns a NumPy function that computes `tensor`, and the tensors that it takes."""
        op, shape, dtype = tensor.op, tuple(tensor.shape), tensor.dtype.as_numpy_dtype
        inputs = list(op.inputs)
        match op.type:
            case "Reshape":
                return lambda x: x.reshape(shape), inputs[:1]
            case "Cast":
                return lambda x: x.astype(dtype), inputs
            case "ArgMax":
                return lambda x, axis: x.argmax(axis).astype(dtype), inputs
            case "Split":
                count, index = len(op.outputs), tensor.value_index
                return lambda axis, x: np.split(x, count, axis)[index], inputs
            case "MatMul" if not (op.get_attr("transpose_a") or op.get_attr("transpose_b")):
                if math.prod(shape) * inputs[1].shape[0] <= _MAX_PRODUCT:
                    return np.dot, inputs
            case "StatelessRandomUniformV2" if SAMPLING_SCOPE in op.name:
                return lambda: self._random.random(shape, dtype), []
            case "StatelessRandomNormalV2" if SAMPLING_SCOPE in op.name:
                return lambda: self._random.standard_normal(shape, dtype), []
            case name if name in _FUNCTIONS:
                return _FUNCTIONS[name], inputs
        raise Unsupported(op.type)

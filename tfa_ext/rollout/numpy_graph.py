"""Runs the traced graph of a small policy with NumPy.

Between two environment steps, even an empty call into TensorFlow takes longer than NumPy needs for
a whole small network. The graph stays the one definition of the policy: this only walks its ops.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfa_ext import compat

SAMPLING_SCOPE = "action_sampling"
"""Random ops under this name scope draw from NumPy, and the ops that seed them are left out."""

_MAX_OPS = 400  # a longer graph is quicker with XLA
_MAX_PRODUCT = 2**18  # multiplications; above it, NumPy's BLAS starts threads of its own
_UFUNCS: dict[str, np.ufunc] = {
    "AddV2": np.add,
    "BiasAdd": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Neg": np.negative,
    "Abs": np.abs,
    "Square": np.square,
    "Sqrt": np.sqrt,
    "Less": np.less,
    "Greater": np.greater,
    "Minimum": np.minimum,
    "Maximum": np.maximum,
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Cast": np.asarray,
    "ArgMax": np.ndarray.argmax,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "SelectV2": np.where,
    "ZerosLike": np.zeros_like,
    "ConcatV2": lambda *parts: np.concatenate(parts[:-1], parts[-1]),
}
_DRAWS: dict[str, Callable[..., Any]] = {
    "StatelessRandomUniformV2": np.random.Generator.random,
    "StatelessRandomNormalV2": np.random.Generator.standard_normal,
}

_Call = Callable[[], Any]


class Unsupported(Exception):
    """The graph has an op that must be left to TensorFlow."""


class NumpyGraph:
    """A concrete function with static shapes, as a list of NumPy calls on arrays that are kept.

    Each call reads `inputs` as they then are. Variables are read by `refresh`, which also computes
    whatever depends on them alone.

    Raises:
        Unsupported: If the results, or the side effects, might differ from TensorFlow's.
    """

    def __init__(self, function: Any, inputs: Sequence[np.ndarray]) -> None:
        ops = function.graph.get_operations()
        if len(ops) > _MAX_OPS:
            raise Unsupported(f"{len(ops)} ops")
        for op in ops:
            uses_state = op.op_def.is_stateful and op.type != "ReadVariableOp"
            if uses_state and SAMPLING_SCOPE not in op.name:
                raise Unsupported(op.type)
        self._variables_by_input = compat.variables_by_input(function)
        self._arrays = {x.name: array for x, array in zip(function.inputs, inputs, strict=False)}
        self._changing = set(self._arrays)  # tensors that get a new value in every call
        self._variables: list[tuple[np.ndarray, tf.Variable]] = []
        self._at_refresh: list[_Call] = []
        self._at_call: list[_Call] = []
        self._outputs = list(map(self._array, function.outputs))
        read = tf.function(lambda: [tf.identity(x) for _, x in self._variables], autograph=False)
        self._read = compat.direct_call(read.get_concrete_function())

    def refresh(self, seed: Sequence[int]) -> None:
        """Takes the variables' present values, and restarts the random numbers from `seed`."""
        self._random = np.random.default_rng(seed)
        for (array, _), value in zip(self._variables, self._read([]) or (), strict=True):
            array[...] = value
        _run(self._at_refresh)

    def __call__(self) -> list[np.ndarray]:
        _run(self._at_call)
        return [output.copy() for output in self._outputs]

    def _array(self, tensor: tf.Tensor) -> np.ndarray:
        """Where a tensor's value is kept. The first use adds the calls that compute it."""
        if tensor.name not in self._arrays:
            self._arrays[tensor.name] = self._add(tensor)
        return self._arrays[tensor.name]

    def _add(self, tensor: tf.Tensor) -> np.ndarray:
        op = tensor.op
        is_plain = tensor.dtype.is_integer or tensor.dtype in (tf.float32, tf.float64, tf.bool)
        if not (is_plain and tensor.shape.is_fully_defined()):
            raise Unsupported(tensor.name)
        out = np.zeros(tensor.shape, tensor.dtype.as_numpy_dtype)
        if (constant := tf.get_static_value(tensor)) is not None:
            out[...] = constant
        elif op.type in ("Identity", "Reshape"):
            out = self._array(op.inputs[0]).reshape(out.shape)  # a view, so it needs no call
            if op.inputs[0].name in self._changing:
                self._changing.add(tensor.name)
        elif op.type == "ReadVariableOp" and op.inputs[0].name in self._variables_by_input:
            self._variables.append((out, self._variables_by_input[op.inputs[0].name]))
        else:
            call = self._translate(tensor, out)
            if op.type in _DRAWS or any(x.name in self._changing for x in op.inputs):
                self._changing.add(tensor.name)
                self._at_call.append(call)
            else:
                self._at_refresh.append(call)
        return out

    def _translate(self, tensor: tf.Tensor, out: np.ndarray) -> _Call:
        """Returns a call that computes `tensor` in `out`."""
        op = tensor.op
        if op.type in _DRAWS and SAMPLING_SCOPE in op.name:
            draw = _DRAWS[op.type]
            return lambda: draw(self._random, None, out.dtype, out)
        if op.type in _UFUNCS:
            operands = [self._spread(x, out.shape) for x in op.inputs]
            return functools.partial(_UFUNCS[op.type], *operands, out=out)
        arrays = list(map(self._array, op.inputs))
        match op.type:
            case "Relu":
                return functools.partial(np.maximum, arrays[0], np.zeros((), out.dtype), out=out)
            case "Split":
                count, index, (axis, whole) = len(op.outputs), tensor.value_index, arrays
                return lambda: np.copyto(out, np.split(whole, count, int(axis))[index])
            case "MatMul" if not (op.get_attr("transpose_a") or op.get_attr("transpose_b")):
                if out.size * len(arrays[1]) <= _MAX_PRODUCT:
                    return functools.partial(arrays[0].dot, arrays[1], out)
            case name if name in _FUNCTIONS:
                function = _FUNCTIONS[name]
                return lambda: out.__setitem__(..., function(*arrays))
        raise Unsupported(op.type)

    def _spread(self, tensor: tf.Tensor, shape: tuple[int, ...]) -> np.ndarray:
        """Broadcasts such as a bias once, since that takes a small op longer than its sums do."""
        array = self._array(tensor)
        if array.shape in (shape, ()) or tensor.name in self._changing:
            return array
        spread = np.zeros(shape, array.dtype)
        self._at_refresh.append(functools.partial(np.copyto, spread, array))
        return spread


@np.errstate(all="ignore")  # as in TensorFlow; the update reports what is not finite
def _run(calls: list[_Call]) -> None:
    for call in calls:
        call()

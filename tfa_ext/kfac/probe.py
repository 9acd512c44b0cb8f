"""Traces a model once, computing nothing, to see how its layers are called."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tfa_ext.errors import ConfigError
from tfa_ext.kfac.capture import Call, Layer, kernel_of, record_calls
from tfa_ext.kfac.structures import Shape

_BATCH = 7
_KEEP_LAYOUT = {"Cast", "Identity", "Relu", "LeakyRelu", "Elu", "Selu", "Tanh", "StopGradient"}
_ARITHMETIC = {"AddV2", "Sub", "Mul", "RealDiv"}


@dataclass
class Findings:
    """What the traces showed. Layers are keyed by `id`, and absent if nothing is known."""

    layouts: dict[int, list[Shape]] = field(default_factory=dict)  # what a Dense input joins
    floats_per_sample: dict[int, int] = field(default_factory=dict)
    obstacles: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def probe(model: Layer, layers: Sequence[Layer], input_spec: Any, findings: Findings) -> None:
    """Adds to `findings` what a trace of `model` shows about `layers`."""
    spec = _recorded_spec(model) if input_spec is None else input_spec
    if spec is None:
        findings.notes.append(f"The input of {model.name} is unknown; Kfac.input_spec gives it.")
        return
    calls: dict[int, list[Call]] = {}

    def run() -> None:
        inputs = tf.nest.map_structure(_placeholder, spec)
        arguments = {}
        if hasattr(model, "state_spec"):  # a TF-Agents network
            arguments["step_type"] = tf.zeros([_BATCH], tf.int32)
            arguments["network_state"] = model.get_initial_state(_BATCH)
        with record_calls(layers) as recorded:
            model(inputs, **arguments)
        calls.update(recorded)

    try:
        graph = _trace(run)
    except Exception as error:  # the model's own code, which may need more arguments
        reason = f"{model.name} could not be traced on {spec}: {type(error).__name__}"
        if input_spec is not None:
            fix = "Set Kfac.input_spec to the tf.TensorSpec of one sample, without a batch axis."
            raise ConfigError(f"{reason}: {error}\n{fix}", "Kfac.input_spec") from error
        findings.notes.append(f"{reason}. Its layers are planned from their weights alone.")
        return
    used = {variable.name for variable in graph.variables}
    for layer in layers:
        seen = calls[id(layer)]
        if not seen or not isinstance(seen[0].inputs, tf.Tensor):
            if kernel_of(layer).name in used:
                findings.obstacles[id(layer)] = "runs in a nested graph or on sparse input"
        elif any((call.inputs.shape[0] or 0) % _BATCH for call in seen):
            findings.obstacles[id(layer)] = "its input has no batch axis"
        else:
            floats = sum(_known_size(tensor.shape) for call in seen for tensor in call)
            findings.floats_per_sample[id(layer)] = -(-floats // _BATCH)
            if seen[0].inputs.shape[1:].is_fully_defined() and seen[0].inputs.shape.rank == 2:
                findings.layouts[id(layer)] = _layout(seen[0].inputs)


def _trace(run: Callable[[], None]) -> tf.Graph:
    """AutoGraph takes seconds, so only a model that branches or loops on a tensor gets it."""
    try:
        return tf.function(run, autograph=False).get_concrete_function().graph
    except TypeError:  # what Python's control flow raises for a symbolic tensor
        return tf.function(run).get_concrete_function().graph


def _recorded_spec(model: Layer) -> Any:
    """Returns the spec of one sample, from what TF-Agents or Keras kept, or None."""
    if getattr(model, "input_tensor_spec", None) is not None:
        return model.input_tensor_spec
    batched = getattr(model, "_saved_model_inputs_spec", None)
    leaves = tf.nest.flatten(batched)
    if all(isinstance(leaf, tf.TensorSpec) and leaf.shape.rank for leaf in leaves):
        return tf.nest.map_structure(lambda s: tf.TensorSpec(s.shape[1:], s.dtype), batched)
    shape = getattr(model, "_build_input_shape", None)
    if isinstance(shape, tf.TensorShape | tuple) and all(isinstance(n, int) for n in shape[1:]):
        return tf.TensorSpec(shape[1:], model.dtype or tf.float32)
    return None


def _placeholder(spec: tf.TensorSpec) -> tf.Tensor:
    return tf.compat.v1.placeholder(spec.dtype, [_BATCH, *spec.shape])


def _known_size(shape: tf.TensorShape) -> int:
    return math.prod(dim or 1 for dim in shape)


def _layout(rows: tf.Tensor) -> list[Shape]:
    """Returns the shapes that were flattened and joined to make `rows` [N, width]."""
    op, width = rows.op, rows.shape[1]
    if op.type in _KEEP_LAYOUT:
        return _layout(op.inputs[0])
    if op.type in _ARITHMETIC:
        for operand in op.inputs:
            if operand.shape.rank == 2 and operand.shape == rows.shape:
                return _layout(operand)
    if op.type == "ConcatV2" and tf.get_static_value(op.inputs[-1]) in (1, -1):
        parts = list(op.inputs)[:-1]
        if all(part.shape[1:].is_fully_defined() for part in parts):
            return [shape for part in parts for shape in _layout(part)]
    if op.type == "Reshape" and op.inputs[0].shape[1:].num_elements() == width:
        source = op.inputs[0]
        return _layout(source) if source.shape.rank == 2 else [tuple(source.shape[1:])]
    return [(width,)]

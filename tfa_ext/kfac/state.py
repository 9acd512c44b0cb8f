"""The optimiser's variables. Their names and their order are part of what users store."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from tfa_ext import console
from tfa_ext.kfac.plan import Plan
from tfa_ext.networks.convolution import Conv2D

_COUNTERS = (
    *("step", "factor_updates", "refreshes", "skipped_steps", "skipped_factor_updates"),
    *("step_streak", "step_culprit", "factor_streak", "factor_culprit"),
)
# If a layer of any other kind has Kronecker factors, what depends on the plan is in a folder.
_BASIC_LAYERS = (tf_keras.layers.Dense, Conv2D, tf_keras.layers.Conv2D)
_OF_ANY_PLAN = ("step", "learning_rate_scale", "skipped_steps", "skipped_factor_updates")
_FOLDER, _ADAM_FOLDER = "replanned/", "adam/"
_LATER_AXIS = re.compile(r"/input\d+_[1-9]")  # only a map's Kronecker product has one
_ANEW = (
    "Notice: this file has K-FAC factors of another structure for a wide layer, so they are "
    "estimated anew. The weights are as they were."
)


def create_state(plan: Plan, earlier: Mapping[str, tf.Variable]) -> dict[str, tf.Variable]:
    """Returns the variables by their stored names. Those of any plan are `earlier`'s, if there."""
    initial = {"learning_rate_scale": tf.ones([])}
    counters = _COUNTERS if plan.is_natural else (*_COUNTERS, "moves", "refreshed_at")
    initial.update({name: tf.zeros([], tf.int64) for name in counters})
    for name in ("decomposed_at", "decomposition_streaks"):
        initial[name] = tf.zeros([len(plan.jobs)], tf.int64)
    state = {k: tf.Variable(v, trainable=False, name=f"kfac/{k}") for k, v in initial.items()}
    state.update({name: earlier[name] for name in _OF_ANY_PLAN if name in earlier})
    for block in plan.blocks:
        for name, shape in plan.state_shapes(block).items():
            is_basis = name.endswith("/vectors") and not plan.is_natural
            value = tf.eye(shape[-1], batch_shape=shape[:-2]) if is_basis else tf.zeros(shape)
            state[name] = tf.Variable(value, trainable=False, name=f"kfac/{name}")
    if maps := [name.partition("/")[0] + "/" for name in state if _LATER_AXIS.search(name)]:
        for name in (each for each in state if each.startswith((*maps, "decompos"))):
            state[name]._restore_from_tensors = functools.partial(_restore_if_alike, state[name])
    is_basic = all(isinstance(block.layer, _BASIC_LAYERS) for block in plan.layer_blocks)
    folder = _FOLDER * (not is_basic) if plan.is_natural else _ADAM_FOLDER
    return {k if k in _OF_ANY_PLAN else folder + k: variable for k, variable in state.items()}


def by_plain_name(state: Mapping[str, tf.Variable]) -> dict[str, tf.Variable]:
    """The same variables under the names that the blocks know."""
    return {k.removeprefix(_FOLDER).removeprefix(_ADAM_FOLDER): x for k, x in state.items()}


def took_block_diagonal(state: Mapping[str, tf.Variable], stored: Sequence[Any]) -> bool:
    """Takes the counters alone, if `stored` is of a Keras file with block-diagonal wide maps."""
    names = [name for name in state if not _LATER_AXIS.search(name)]
    if not len(stored) == len(names) < len(state):
        return False
    for name in _OF_ANY_PLAN:
        state[name].assign(stored[names.index(name)])
    console.warn(_ANEW)
    return True


def _restore_if_alike(variable: tf.Variable, tensors: Mapping[str, tf.Tensor]) -> object:
    """The same for a `tf.train.Checkpoint`, which has both structures under the same names."""
    if all(variable.shape.is_compatible_with(each.shape) for each in tensors.values()):
        return type(variable)._restore_from_tensors(variable, tensors)
    if variable.name.endswith("_0:0"):  # once for each factor
        console.warn(_ANEW)
    return tf.no_op()

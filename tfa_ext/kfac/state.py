"""The optimiser's variables. Their names and their order are part of what users store."""

from collections.abc import Mapping

import tensorflow as tf
import tf_keras

from tfa_ext.kfac import inverses
from tfa_ext.kfac.plan import Plan, state_shapes
from tfa_ext.networks.convolution import Conv2D

_COUNTERS = (
    *("step", "factor_updates", "refreshes", "skipped_steps", "skipped_factor_updates"),
    *("step_streak", "step_culprit", "factor_streak", "factor_culprit"),
)
# If a layer of any other kind has Kronecker factors, what depends on the plan is in a folder.
_BASIC_LAYERS = (tf_keras.layers.Dense, Conv2D, tf_keras.layers.Conv2D)
_OF_ANY_PLAN = ("step", "learning_rate_scale", "skipped_steps", "skipped_factor_updates")
_FOLDER = "replanned/"


def create_state(plan: Plan) -> dict[str, tf.Variable]:
    """Returns the variables under the names that they are stored by."""
    jobs = len(inverses.list_jobs(plan.layer_blocks))
    initial = {"learning_rate_scale": tf.ones([])}
    initial.update({name: tf.zeros([], tf.int64) for name in _COUNTERS})
    for name in ("decomposed_at", "decomposition_streaks"):
        initial[name] = tf.zeros([jobs], tf.int64)
    state = {k: tf.Variable(v, trainable=False, name=f"kfac/{k}") for k, v in initial.items()}
    for block in plan.blocks:
        for name, shape in state_shapes(block).items():
            state[name] = tf.Variable(tf.zeros(shape), trainable=False, name=f"kfac/{name}")
    if all(isinstance(block.layer, _BASIC_LAYERS) for block in plan.layer_blocks):
        return state
    return {k if k in _OF_ANY_PLAN else _FOLDER + k: variable for k, variable in state.items()}


def by_plain_name(state: Mapping[str, tf.Variable]) -> dict[str, tf.Variable]:
    """The same variables under the names that the blocks know."""
    return {name.removeprefix(_FOLDER): variable for name, variable in state.items()}

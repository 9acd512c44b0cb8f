"""Chooses rows of a `[B, T + 1]` rollout, numbered b × (T + 1) + t. The last column never is.

Shuffles are drawn for all workers' environments and dealt round by global position, so a minibatch
holds the same samples however many workers share them, and each worker gets an equal part.
"""

from typing import Any

import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext.acting.frames import gather_rows
from tfa_ext.compute.executor import NO_ROW, ceil_div, dim
from tfa_ext.compute.random_stream import sort_keys
from tfa_ext.compute.replicas import Replicas
from tfa_ext.errors import ConfigError


def all_rows(step_type: tf.Tensor) -> tf.Tensor:
    """`[B, T]`: every transition, in order."""
    batch_size, columns = dim(step_type, 0), dim(step_type, 1)
    return tf.range(batch_size)[:, None] * columns + tf.range(columns - 1)


def flat_rows(step_type: tf.Tensor) -> tf.Tensor:
    """`[B × T]`: every transition, in order."""
    return tf.reshape(all_rows(step_type), [-1])


def shuffled_samples(
    step_type: tf.Tensor, seed: tf.Tensor, replicas: Replicas, count: int, proportion: Any = 1.0
) -> tf.Tensor:
    """`[count, n]`: minibatches that hold a random `proportion` of the transitions, once each."""
    batch_size, length = dim(step_type, 0), dim(step_type, 1) - 1
    order = _shuffled(batch_size, length, seed, replicas)
    if isinstance(length, int) and not tf.is_tensor(proportion):
        length = min(max(1, int(proportion * length + 0.5)), length)
    else:
        kept = tf.cast(proportion, tf.float64) * tf.cast(length, tf.float64) + 0.5
        length = tf.clip_by_value(tf.cast(kept, tf.int32), 1, length)
    order = order[:, :length]
    rows = tf.reshape(order + all_rows(step_type)[:, :1], [-1])
    before = replicas.worker_index * batch_size * length % count
    size = ceil_div(before + batch_size * length, count)
    padding = [[before, size * count - before - batch_size * length]]
    return tf.transpose(tf.reshape(tf.pad(rows, padding, constant_values=NO_ROW), [size, count]))


def shuffled_sequences(
    step_type: tf.Tensor, seed: tf.Tensor, replicas: Replicas, count: int
) -> tf.Tensor:
    """`[count, n, T]`: minibatches of whole environments."""
    batch_size = dim(step_type, 0)
    check_sequence_minibatches(batch_size, count)
    groups = batch_size // count
    environments = _shuffled(groups, count, seed, replicas) + tf.range(groups)[:, None] * count
    return tf.gather(all_rows(step_type), tf.transpose(environments))


def check_sequence_minibatches(batch_size: Any, count: int) -> None:
    advice = (
        "A recurrent policy trains on whole sequences, so make the number of environments (per "
        f"worker) a multiple of RndPpoAgent.num_minibatches = {count}."
    )
    if not isinstance(batch_size, int):
        tf.debugging.assert_equal(batch_size % count, 0, advice)
    elif batch_size % count:
        settings = ("RndPpoAgent.num_minibatches", "train_eval.num_parallel_environments")
        raise ConfigError(f"{advice} It is {batch_size}.", *settings)


def pick(nest: Any, rows: tf.Tensor) -> Any:
    """Gathers `rows` of any shape as `[N, ...]`. Padding reads row 0."""
    return gather_rows(nest, tf.maximum(tf.reshape(rows, [-1]), 0))


def pick_weights(weights: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Like `pick`, with zero for padding."""
    return tf.where(tf.reshape(rows, [-1]) == NO_ROW, 0.0, pick(weights, rows))


def transition_weights(experience: Trajectory, weights: tf.Tensor | None) -> tf.Tensor:
    """`[B, T]`: any `weights` given for rows or environments, and zero between two episodes."""
    result = tf.cast(~experience.is_boundary(), tf.float32)
    if weights is not None:
        weights = tf.cast(weights, tf.float32)
        result *= weights[:, None] if weights.shape.rank == 1 else weights
    return result[:, :-1]


def only(weights: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`weights` `[B, T + 1]`, with zeros outside `rows`."""
    chosen = tf.math.unsorted_segment_sum(tf.ones_like(rows, tf.float32), rows, tf.size(weights))
    return weights * tf.reshape(chosen, tf.shape(weights))


def with_bootstrap_column(values: tf.Tensor) -> tf.Tensor:
    """Pads `[B, T, ...]` with zeros to the `[B, T + 1, ...]` that rows are numbered by."""
    return tf.pad(values, [[0, 0], [0, 1]] + [[0, 0]] * (values.shape.rank - 2))


def _shuffled(count: Any, length: Any, seed: tf.Tensor, replicas: Replicas) -> tf.Tensor:
    """This worker's `count` independent permutations of `range(length)`."""
    positions = tf.range(count * length) + replicas.worker_index * count * length
    return tf.argsort(tf.reshape(sort_keys(seed, positions), [count, length]), stable=True)

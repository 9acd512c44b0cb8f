"""How much the extrinsic and the intrinsic advantage each weigh. docs/exploration.md has why."""

import tensorflow as tf

_NOISE_GAIN = 70.0  # a noise under its reciprocal leaves the weight at 1
_HALF_LIFE = 50_000.0  # steps


def extrinsic_weight(noise: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
    """Early in a run, rewards weigh less if they jump about as far as the largest has.

    Costs of effort would otherwise teach the agent to stand still. `noise` is in the critic's unit.
    """
    return 1 / tf.maximum(tf.square(_NOISE_GAIN * noise) * tf.pow(0.5, steps / _HALF_LIFE), 1.0)


def gate(gains: tf.Tensor, yields_at: float) -> tf.Tensor:
    """The factor on the bonus where the critic expects these gains."""
    return 1 / (1 + tf.square(tf.nn.relu(gains) / yields_at))

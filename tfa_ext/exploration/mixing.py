"""How much the extrinsic and the intrinsic advantage each weigh. docs/exploration.md has why."""

import tensorflow as tf

_PRIOR_REWARD = 600.0  # in mean changes of the reward, from one step to the next
_HALF_LIFE = 50_000.0  # steps


def extrinsic_weight(noise: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
    """Early in a run, rewards are measured against a larger one that may still be found.

    Costs of effort would otherwise teach the agent to stand still. `noise` is in the critic's unit.
    """
    return 1 / tf.maximum(_PRIOR_REWARD * noise * tf.pow(0.5, steps / _HALF_LIFE), 1.0)


def gate(gains: tf.Tensor, yields_at: float) -> tf.Tensor:
    """The factor on the bonus where the critic expects these gains."""
    return 1 / (1 + tf.square(tf.nn.relu(gains) / yields_at))

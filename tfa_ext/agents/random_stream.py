"""Random seeds that a checkpoint can resume."""

import tensorflow as tf


class RandomStream(tf.Module):
    """Hands out seeds for stateless ops. Its key comes from TensorFlow's global seed."""

    def __init__(self) -> None:
        super().__init__(name="random_stream")
        key = tf.random.uniform([], 0, 2**62, tf.int64)
        self.state = tf.Variable(
            tf.stack([key, 0]),
            trainable=False,
            aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            name="state",
        )

    def next_seed(self) -> tf.Tensor:
        seed = self.state + tf.constant([0, 1], tf.int64)
        self.state.assign(seed)
        return seed


def substream(seed: tf.Tensor, index: int | tf.Tensor) -> tf.Tensor:
    """An independent seed for each `index`."""
    return seed + tf.stack([tf.cast(index, tf.int64), 0])

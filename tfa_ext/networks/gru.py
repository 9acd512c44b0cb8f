"""A GRU over sequences of episodes, whose two matrix products K-FAC can observe."""

import tensorflow as tf
import tf_keras


class Projection:
    """One of a GRU's two products with its bias, as K-FAC needs to see a dense layer."""

    use_bias = True

    def __init__(self, name: str, kernel: tf.Variable) -> None:
        self.name, self.kernel = name, kernel

    def call(self, inputs: tf.Tensor, preactivations: tf.Tensor) -> None:
        """Is shown each use. K-FAC replaces it while it records."""


class Gru(tf_keras.layers.GRUCell):
    """Keras's cell, with its weights and its maths, run from zeros wherever an episode starts."""

    def build(self, input_shape: tf.TensorShape) -> None:
        super().build(input_shape)
        self.of_inputs = Projection(f"{self.name} (input)", self.kernel)
        self.of_state = Projection(f"{self.name} (state)", self.recurrent_kernel)

    def call(
        self, inputs: tf.Tensor, state: tf.Tensor, starts: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Takes `[N, F]` with `starts` `[B]` or `[B, T]`. Returns `[N, units]` and the last."""
        input_bias, state_bias = tf.unstack(self.bias)
        projected = tf.matmul(inputs, self.kernel) + input_bias
        self.of_inputs.call(inputs, projected)
        # No tensor leaves a loop, so the state's product gets its derivatives through its bias.
        offsets = tf.broadcast_to(state_bias, tf.shape(projected))

        def advance(state: tf.Tensor, step: tuple[tf.Tensor, ...]) -> tf.Tensor:
            own, offset, is_start = step
            state = tf.where(is_start[:, None], 0.0, state)
            update, reset, candidate = tf.split(own, 3, 1)
            recalled = tf.split(tf.matmul(state, self.recurrent_kernel) + offset, 3, 1)
            keep = tf.sigmoid(update + recalled[0])
            candidate = tf.tanh(candidate + tf.sigmoid(reset + recalled[1]) * recalled[2])
            return keep * state + (1.0 - keep) * candidate

        if starts.shape.rank == 1:
            before = state
            outputs = state = advance(state, (projected, offsets, starts))
        else:
            shape = [tf.shape(starts)[0], tf.shape(starts)[1], 3 * self.units]
            by_time = [tf.transpose(tf.reshape(x, shape), [1, 0, 2]) for x in (projected, offsets)]
            states = tf.scan(advance, (*by_time, tf.transpose(starts)), state)
            before, outputs = (
                tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, self.units])
                for x in (tf.concat([state[None], states[:-1]], 0), states)
            )
            state = states[-1]
        self.of_state.call(tf.where(tf.reshape(starts, [-1, 1]), 0.0, before), offsets)
        return outputs, state

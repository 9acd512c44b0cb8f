"""A convolution that is also fast on a single picture."""

import tensorflow as tf
import tf_keras


class Conv2D(tf_keras.layers.Conv2D):
    """Keras's layer, except that a batch of one is run as a batch of two.

    For a batch of one, TensorFlow asks oneDNN for a layout of the kernel that has only reference
    code on a CPU without AVX-512. That is hundreds of times slower.
    """

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        convolve = super().convolution_op
        if inputs.shape[0] != 1:
            return convolve(inputs, kernel)
        return convolve(tf.concat([inputs, inputs], 0), kernel)[:1]

"""The layers of the stored checkpoints in training/format_2."""

import gin
import tf_keras

layers = tf_keras.layers


@gin.configurable
def along_the_vector():
    return tf_keras.Sequential([layers.Reshape((4, 1)), layers.Conv1D(3, 2), layers.Flatten()])


def text_model():
    stack = [layers.Embedding(5, 3), layers.Conv1D(2, 2), layers.Flatten(), layers.Dense(2)]
    return tf_keras.Sequential([layers.Input([4]), *stack])

"""A user's bonus, written to the manual of the release that stored `training/format_2/acktr`."""

import gin
import numpy as np
import tensorflow as tf
import tf_keras

import tfa_ext


@gin.configurable
class TasteBonus(tfa_ext.Bonus):
    """Holds each kind of state that a run saves: an array, a variable and a Keras layer."""

    def __init__(self):
        super().__init__(coefficient=0.5, episodic=True)

    def build(self, observation_spec):
        self.counts = np.zeros(7, np.int64)
        self.updates = tf.Variable(0.0)
        self.taste = tf_keras.layers.Dense(1)
        self.taste(tf.zeros([1, 3]))

    def reset(self):
        return np.zeros(7, bool)

    def visit(self, observation, memory):
        rows, cells = np.arange(len(observation)), observation[:, 0].astype(int)
        is_new = ~memory[rows, cells]
        memory[rows, cells] = True
        np.add.at(self.counts, cells[is_new], 1)
        taste = np.abs(observation @ self.taste.kernel.numpy())[:, 0]
        return is_new * (1 + taste) / np.sqrt(np.maximum(self.counts[cells], 1))

    def train(self, experience, novelty, num_epochs=1, num_minibatches=1):
        return self.updates.assign_add(1.0)

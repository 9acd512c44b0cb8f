"""Gumbel search (Danihelka et al. 2022), which improves a policy with few simulations."""

import math

import numpy as np
import tensorflow as tf

from tfa_ext.tree_search.tree import Edges, Tree

_VALUE_SCALE, _VISIT_OFFSET = 0.1, 50.0
# Of the Q-values' size. Stretched apart, a model's small errors would make the policy certain of
# itself, and it would stop gathering the data that corrects them.
_LEAST_RANGE = 0.03


def halving_schedule(num_actions: int, num_simulations: int) -> list[int]:
    """For each simulation, the visits that the root's child which it goes to must have had."""
    visits: list[int] = []
    phases, remaining, level = math.ceil(math.log2(max(num_actions, 2))), max(num_actions, 1), 0
    while len(visits) < num_simulations:
        for _ in range(max(1, num_simulations // (phases * remaining))):
            visits, level = visits + [level] * remaining, level + 1
        remaining = max(min(2, remaining), remaining // 2)
    return visits[:num_simulations]


class Gumbel:
    """Sequential halving at the root, and below it visits that follow the improved policy.

    Args:
        noise: `[B, A]` Gumbel numbers, or zeros to be greedy.
        num_considered: `[B]`: how many of the root's actions get a visit. None may be forbidden.
        num_simulations: Of the search.
    """

    def __init__(self, noise: tf.Tensor, num_considered: tf.Tensor, num_simulations: int) -> None:
        counts = range(min(noise.shape[1], num_simulations) + 1)
        table = np.array([halving_schedule(n, num_simulations) for n in counts], np.float32)
        self._noise = noise
        self._schedule = tf.gather(table, tf.minimum(num_considered, counts[-1]))

    def at_root(self, tree: Tree, edges: Edges, simulation: tf.Tensor) -> tuple[tf.Tensor, tuple]:
        scores = self._scores(edges, tf.gather(self._schedule, [simulation], axis=1))
        return tf.argmax(scores, 1, tf.int32), ()

    def below(self, edges: Edges, handed: tuple) -> tuple[tf.Tensor, tuple]:
        shares = edges.visits / (1.0 + tf.reduce_sum(edges.visits, 1, keepdims=True))
        return tf.argmax(self.policy(edges) - shares, 1, tf.int32), handed

    def policy(self, edges: Edges) -> tf.Tensor:
        """The improved policy, which at the root is the target to learn."""
        return tf.nn.softmax(edges.logits + self._preferences(edges))

    def action_scores(self, edges: Edges) -> tf.Tensor:
        """The highest is the action to take at the root."""
        return self._scores(edges, tf.reduce_max(edges.visits, 1, keepdims=True))

    def _scores(self, edges: Edges, visits: tf.Tensor) -> tf.Tensor:
        scores = self._noise + edges.logits + self._preferences(edges)
        return tf.where(edges.visits == visits, scores, -np.inf)

    def _preferences(self, edges: Edges) -> tf.Tensor:
        """σ of the Q-values. A child without visits counts as a mix of its siblings and parent."""
        is_visited, total = edges.visits > 0, tf.reduce_sum(edges.visits, 1, keepdims=True)
        prior = tf.where(is_visited, tf.maximum(tf.nn.softmax(edges.logits), 1e-30), 0.0)
        shares = tf.math.divide_no_nan(prior, tf.reduce_sum(prior, 1, keepdims=True))
        mean = tf.reduce_sum(shares * edges.q_values, 1, keepdims=True)
        values = tf.where(
            is_visited, edges.q_values, (edges.raw_value + total * mean) / (1 + total)
        )
        most = tf.reduce_max(edges.visits, 1, keepdims=True)
        return _VALUE_SCALE * (_VISIT_OFFSET + most) * self._rescale(values)

    def _rescale(self, values: tf.Tensor) -> tf.Tensor:
        low, high = tf.reduce_min(values, 1, keepdims=True), tf.reduce_max(values, 1, keepdims=True)
        return (values - low) / tf.maximum(high - low, _LEAST_RANGE * (1.0 + tf.abs(high)))

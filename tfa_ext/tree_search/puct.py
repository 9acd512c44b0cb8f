"""The PUCT rule of EfficientZero (Ye et al. 2021)."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfa_ext.tree_search.tree import Edges, Tree

_LEAST_RANGE = 0.01  # so that Q-values which barely differ are not stretched apart
_FORBIDDEN = -1e8  # logits below this are a mask's
_NOISE_SHARE = 0.25
# Quantiles of Gamma(0.3), whose normalised draws are Dirichlet noise. A lookup compiles anywhere.
_GAMMA_QUANTILES = np.sort(np.random.default_rng(0).gamma(0.3, size=2**16))[16::32].astype("f4")


class _Handed(NamedTuple):
    low: tf.Tensor  # of the tree's Q-values
    high: tf.Tensor
    mean: tf.Tensor  # the parent's mean Q-value


def with_dirichlet_noise(logits: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
    """A root's logits `[B, A]`, given uniform numbers of the same shape."""
    is_allowed = logits > _FORBIDDEN
    noise = tf.gather(_GAMMA_QUANTILES, tf.cast(draws * len(_GAMMA_QUANTILES), tf.int32))
    noise = tf.where(is_allowed, noise, 0.0)
    noise /= tf.reduce_sum(noise, 1, keepdims=True)
    prior = (1.0 - _NOISE_SHARE) * tf.nn.softmax(logits) + _NOISE_SHARE * noise
    return tf.where(is_allowed, tf.math.log(prior), logits)


class Puct:
    """`tie_breaks` `[B, nodes, A]` decide between equal scores, as at a node's first pick.

    With None, the prior decides.
    """

    def __init__(self, tie_breaks: tf.Tensor | None, gamma: float) -> None:
        self._tie_breaks, self._gamma = tie_breaks, gamma

    def at_root(self, tree: Tree, edges: Edges, simulation: tf.Tensor) -> tuple[tf.Tensor, _Handed]:
        values, exists = tree.q_values(self._gamma)[:, 1:], tree.visits[:, 1:] > 0
        low = tf.reduce_min(tf.where(exists, values, np.inf), 1, keepdims=True)
        high = tf.reduce_max(tf.where(exists, values, -np.inf), 1, keepdims=True)
        total, count = _visited(edges)
        return self._pick(edges, _Handed(low, high, total / tf.maximum(count, 1.0)))

    def below(self, edges: Edges, handed: _Handed) -> tuple[tf.Tensor, _Handed]:
        total, count = _visited(edges)
        return self._pick(edges, handed._replace(mean=(handed.mean + total) / (1.0 + count)))

    def policy(self, edges: Edges) -> tf.Tensor:
        """The shares of the visits, which at the root are the target to learn."""
        return edges.visits / tf.reduce_sum(edges.visits, 1, keepdims=True)

    def _pick(self, edges: Edges, handed: _Handed) -> tuple[tf.Tensor, _Handed]:
        low, high, mean = handed
        values = tf.where(edges.visits > 0, edges.q_values, mean)
        values = tf.where(high > low, (values - low) / tf.maximum(high - low, _LEAST_RANGE), values)
        total = tf.reduce_sum(edges.visits, 1, keepdims=True)
        weight = tf.sqrt(total) * (1.25 + tf.math.log((total + 19653.0) / 19652.0))
        scores = tf.clip_by_value(values, 0.0, 1.0)
        scores += weight * tf.nn.softmax(edges.logits) / (1.0 + edges.visits)
        scores = tf.where(edges.logits > _FORBIDDEN, scores, -1.0)
        is_best = scores >= tf.reduce_max(scores, 1, keepdims=True) - 1e-6
        order = tf.nn.softmax(edges.logits)
        if self._tie_breaks is not None:
            order = tf.gather(self._tie_breaks, edges.node, batch_dims=1)
        return tf.argmax(tf.where(is_best, order, -1.0), 1, tf.int32), handed


def _visited(edges: Edges) -> tuple[tf.Tensor, tf.Tensor]:
    """The sum of the visited children's Q-values, and their number."""
    count = tf.reduce_sum(tf.minimum(edges.visits, 1.0), 1, keepdims=True)
    return tf.reduce_sum(edges.q_values, 1, keepdims=True), count

"""Searches a `WorldModel` from real observations."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfa_ext.compute.random_stream import substream, uniform
from tfa_ext.networks import support
from tfa_ext.networks.distributions import Categoricals
from tfa_ext.networks.world_model import WorldModel
from tfa_ext.tree_search import puct, tree
from tfa_ext.tree_search.gumbel import Gumbel


class Plan(NamedTuple):
    """Each field is `[N, actions]`."""

    policy: tf.Tensor  # the target for the network's own
    scores: tf.Tensor  # the highest is the action to take


class Planner(NamedTuple):
    """The settings of a search. The value prefix starts anew every `prefix_steps` in depth."""

    rule: str
    num_simulations: int
    num_considered: int
    gamma: float
    prefix_steps: int

    def plan(
        self,
        model: WorldModel,
        latent: tf.Tensor,
        mask: tf.Tensor | None,
        randomness: tuple[tf.Tensor, tf.Tensor] | None,
        temperature: tf.Tensor | float = 1.0,
    ) -> Plan:
        """`randomness` is a seed and each row's position. None is greedy, without any noise."""
        zeros = tf.zeros(tf.shape(latent)[:1])
        root = _node(model, (latent, model.blank_memory(latent), zeros, zeros), zeros)
        allowed = (
            tf.ones_like(root.logits)
            if mask is None
            else tf.sign(tf.abs(tf.cast(mask, tf.float32)))
        )
        root = root._replace(logits=Categoricals.forbid(root.logits, allowed))
        num_actions, size = root.logits.shape[1], self.num_simulations + 1

        def draw(stream: int, count: int) -> tf.Tensor:
            assert randomness is not None
            return uniform(substream(randomness[0], 2**20 * stream), randomness[1], count)

        def grow(root: tree.Node, rule: tree.Rule) -> tree.Edges:
            def step(embedding: Any, action: tf.Tensor) -> tree.Node:
                return self.step(model, embedding, action)

            grown = tree.grow(root, step, rule, self.num_simulations, self.gamma)
            return tree.root_edges(grown, self.gamma)

        noise = -tf.math.log(-tf.math.log(draw(1, num_actions))) if randomness else 0.0 * allowed
        if self.rule == "gumbel":
            count = tf.minimum(tf.cast(tf.reduce_sum(allowed, 1), tf.int32), self.num_considered)
            gumbel = Gumbel(noise, count, self.num_simulations)
            edges = grow(root, gumbel)
            return Plan(gumbel.policy(edges), gumbel.action_scores(edges))
        tie_breaks = None
        if randomness:
            root = root._replace(
                logits=puct.with_dirichlet_noise(root.logits, draw(2, num_actions))
            )
            tie_breaks = tf.reshape(draw(3, size * num_actions), [-1, size, num_actions])
        rule = puct.Puct(tie_breaks, self.gamma)
        policy = rule.policy(grow(root, rule))
        if not randomness:  # the prior decides between actions with equal visits
            noise = 0.5 * tf.nn.softmax(root.logits) / size
        return Plan(policy, tf.math.log(policy) / temperature + noise)

    def step(self, model: WorldModel, embedding: Any, action: tf.Tensor) -> tree.Node:
        """An edge's reward is what it adds to the value prefix."""
        latent, memory, earlier, depth = embedding
        latent, depth = model.advance(latent, action), depth + 1.0
        logits, memory = model.prefix(latent, memory)
        prefix = support.decode(logits)
        kept = tf.cast(depth % self.prefix_steps != 0, tf.float32)
        memory = tuple(x * tf.cast(kept, x.dtype)[:, None] for x in memory)
        return _node(model, (latent, memory, prefix * kept, depth), prefix - earlier)


def _node(model: WorldModel, embedding: Any, reward: tf.Tensor) -> tree.Node:
    logits, value = model.predict(embedding[0])
    return tree.Node(embedding, logits, support.decode(value), reward)

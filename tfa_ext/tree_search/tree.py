"""Grows B search trees at once, by one node in each simulation.

Node 0 is the root, and simulation i creates node i + 1. No tree reads anything of another, and all
random numbers are given, so a tree is the same alone and in a batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import tensorflow as tf
from tf_agents.typing.types import NestedTensor

NO_NODE = -1


class Node(NamedTuple):
    """What a model says of B states."""

    embedding: NestedTensor  # [B, ...]
    logits: tf.Tensor  # [B, A]
    value: tf.Tensor  # [B]
    reward: tf.Tensor  # [B], of the step that led here


class Tree(NamedTuple):
    """Each field is `[B, nodes]`, or `[B, nodes, A]` for the last two."""

    visits: tf.Tensor  # a node starts with one, which is worth its raw value
    raw_values: tf.Tensor
    return_sums: tf.Tensor
    rewards: tf.Tensor
    parents: tf.Tensor
    children: tf.Tensor
    logits: tf.Tensor

    def q_values(self, gamma: float) -> tf.Tensor:
        """Of the edge into each node."""
        return self.rewards + gamma * self.return_sums / tf.maximum(self.visits, 1.0)


class Edges(NamedTuple):
    """Those that leave one node of each tree. The first four are `[B, A]`."""

    children: tf.Tensor
    visits: tf.Tensor
    q_values: tf.Tensor  # zero where there is no visit
    logits: tf.Tensor
    raw_value: tf.Tensor  # [B, 1]
    node: tf.Tensor  # [B]


class Rule(Protocol):
    """Picks the action to follow. What it returns beside that is handed to the node below."""

    def at_root(self, tree: Tree, edges: Edges, simulation: tf.Tensor) -> tuple[tf.Tensor, Any]: ...

    def below(self, edges: Edges, handed: Any) -> tuple[tf.Tensor, Any]: ...


Model = Callable[[NestedTensor, tf.Tensor], Node]
"""From embeddings and actions `[B]` to the nodes that they lead to."""


def grow(root: Node, model: Model, rule: Rule, num_simulations: int, gamma: float) -> Tree:
    size, batch = num_simulations + 1, tf.range(tf.shape(root.value)[0])
    numbers = tf.range(size)

    def first_of_all(x: tf.Tensor) -> tf.Tensor:
        return tf.pad(x[:, None], [[0, 0], [0, num_simulations]] + [[0, 0]] * (x.shape.rank - 1))

    values, logits = first_of_all(root.value), first_of_all(root.logits)
    absent = tf.zeros_like(logits, tf.int32) + NO_NODE
    visits = first_of_all(tf.ones_like(root.value))
    tree = Tree(visits, values, values, tf.zeros_like(values), absent[..., 0], absent, logits)
    # With nodes first, a new node's embeddings are one block that is written in place.
    embeddings = tf.nest.map_structure(
        lambda x: tf.pad(x[None], [[0, num_simulations]] + [[0, 0]] * x.shape.rank), root.embedding
    )

    def simulate(i: tf.Tensor, tree: Tree, embeddings: NestedTensor) -> tuple[Any, ...]:
        parent, action = _descend(tree, rule, i, gamma)
        places = tf.stack([parent, batch], 1)
        new = model(tf.nest.map_structure(lambda x: tf.gather_nd(x, places), embeddings), action)
        is_new, is_action = numbers == i + 1, action[:, None] == tf.range(logits.shape[-1])
        is_edge = (numbers == parent[:, None])[:, :, None] & is_action[:, None, :]
        grown = tree._replace(
            raw_values=tf.where(is_new, new.value[:, None], tree.raw_values),
            rewards=tf.where(is_new, new.reward[:, None], tree.rewards),
            parents=tf.where(is_new, parent[:, None], tree.parents),
            children=tf.where(is_edge, i + 1, tree.children),
            logits=tf.where(is_new[:, None], new.logits[:, None], tree.logits),
        )
        stored = tf.nest.map_structure(
            lambda old, x: tf.tensor_scatter_nd_update(old, [[i + 1]], x[None]),
            embeddings,
            new.embedding,
        )
        return i + 1, _climb(grown, tf.zeros_like(parent) + i + 1, new.value, gamma), stored

    return _loop(lambda i, *_: i < num_simulations, simulate, (tf.constant(0), tree, embeddings))[1]


def edges_of(tree: Tree, node: tf.Tensor, gamma: float) -> Edges:
    children = _at(tree.children, node)
    visits, q_values = (
        tf.where(children != NO_NODE, _at(x, tf.maximum(children, 0)), 0.0)
        for x in (tree.visits, tree.q_values(gamma))
    )
    raw_value = _at(tree.raw_values, node)[:, None]
    return Edges(children, visits, q_values, _at(tree.logits, node), raw_value, node)


def root_edges(tree: Tree, gamma: float) -> Edges:
    return edges_of(tree, tf.zeros_like(tree.parents[:, 0]), gamma)


def _descend(
    tree: Tree, rule: Rule, simulation: tf.Tensor, gamma: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """The node and the action at which each tree has no child yet."""

    def deeper(node: tf.Tensor, action: tf.Tensor, child: tf.Tensor, handed: Any) -> Any:
        goes_on = child != NO_NODE
        edges = edges_of(tree, tf.where(goes_on, child, node), gamma)
        picked, handed = rule.below(edges, handed)
        action = tf.where(goes_on, picked, action)
        return edges.node, action, _at(edges.children, action), handed

    edges = root_edges(tree, gamma)
    action, handed = rule.at_root(tree, edges, simulation)
    start = (edges.node, action, _at(edges.children, action), handed)
    return _loop(lambda _, __, child, ___: tf.reduce_any(child != NO_NODE), deeper, start)[:2]


def _climb(tree: Tree, leaf: tf.Tensor, value: tf.Tensor, gamma: float) -> Tree:
    """Adds the simulation's return to each node from the leaf up."""

    def higher(node: tf.Tensor, gain: tf.Tensor, visits: tf.Tensor, sums: tf.Tensor) -> Any:
        is_here, place = node[:, None] == tf.range(visits.shape[1]), tf.maximum(node, 0)
        visits, sums = (
            visits + tf.cast(is_here, tf.float32),
            sums + tf.where(is_here, gain[:, None], 0.0),
        )
        return _at(tree.parents, place), _at(tree.rewards, place) + gamma * gain, visits, sums

    start = (leaf, value, tree.visits, tree.return_sums)
    visits, sums = _loop(lambda node, *_: tf.reduce_any(node != NO_NODE), higher, start)[2:]
    return tree._replace(visits=visits, return_sums=sums)


def _at(values: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    return tf.gather(values, index, batch_dims=1)


def _loop(goes_on: Callable[..., tf.Tensor], body: Callable[..., Any], start: Any) -> Any:
    """A `while` whose variables keep their shapes, even where the batch's size is unknown."""

    def same_shapes(*state: Any) -> Any:
        return tf.nest.map_structure(lambda a, b: tf.ensure_shape(a, b.shape), body(*state), start)

    return tf.while_loop(goes_on, same_shapes, start, parallel_iterations=1)

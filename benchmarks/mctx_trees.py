"""Checks our Gumbel search against the two recorded Gumbel trees in DeepMind's mctx (Apache-2.0).

    pip download --no-deps mctx
    python benchmarks/mctx_trees.py mctx-*.whl

A tree records each node's prior, reward and raw value, so a table of them stands in for the model.
The trees were grown without noise and without rescaling, which the tests check instead.
"""

import json
import sys
import zipfile
from typing import Any
from unittest import mock

import numpy as np

import tfa_ext.compat  # noqa: F401  (before TensorFlow)

# isort: split
import tensorflow as tf

from tfa_ext.tree_search import gumbel, tree

NAMES = ("gumbel_muzero_tree", "gumbel_muzero_reward_tree")


def visited(node: dict[str, Any]) -> list[dict[str, Any]]:
    below = [each for child in node["child_stats"] if "visit" in child for each in visited(child)]
    return [node, *below]


def check(recorded: dict[str, Any]) -> str:
    nodes = sorted(visited(recorded["tree"]), key=lambda node: node["evaluation_index"])
    children = np.int32([[c.get("evaluation_index", -1) for c in n["child_stats"]] for n in nodes])
    logits = np.log(np.float32([[child["prior"] for child in n["child_stats"]] for n in nodes]))
    values, rewards, means, visits = (
        np.float32([node.get(key, 0) for node in nodes])
        for key in ("raw_value_view", "reward", "value_view", "visit")
    )

    def node_at(number: tf.Tensor) -> tree.Node:
        return tree.Node(number, *(tf.gather(x, number) for x in (logits, values, rewards)))

    def model(number: tf.Tensor, action: tf.Tensor) -> tree.Node:
        return node_at(tf.gather_nd(children, tf.stack([number, action], 1)))

    config, count = recorded["algorithm_config"], len(nodes) - 1
    scales = config["qtransform_kwargs"]
    constants = {"_VALUE_SCALE": scales["value_scale"], "_VISIT_OFFSET": scales["maxvisit_init"]}
    considered = tf.constant([config["max_num_considered_actions"]])
    rule = gumbel.Gumbel(tf.zeros([1, children.shape[1]]), considered, count)
    with mock.patch.multiple(gumbel, **constants), mock.patch.object(rule, "_rescale", tf.identity):
        root, gamma = node_at(tf.constant([0])), recorded["env_config"]["discount"]
        grown = tree.grow(root, model, rule, count, gamma)
    np.testing.assert_array_equal(grown.children[0], children)
    np.testing.assert_array_equal(grown.visits[0], visits)
    gap = np.abs(grown.return_sums[0] / grown.visits[0] - means).max()
    np.testing.assert_array_less(gap, 1e-5)
    return f"the same {len(nodes)} nodes in the same order, with values within {gap:.0e}"


if __name__ == "__main__":
    with zipfile.ZipFile(sys.argv[1]) as wheel:
        for name in NAMES:
            text = wheel.read(f"mctx/_src/tests/test_data/{name}.json")
            print(f"{name}: {check(json.loads(text))}")

"""The batched search against a slow recursive one."""

import math

import numpy as np
import pytest
import tensorflow as tf

from tfa_ext.tree_search import gumbel, puct, tree

STATES, ACTIONS, SIMULATIONS, GAMMA, TREES = 211, 5, 14, 0.9, 7
RNG = np.random.default_rng(0)
LOGITS, VALUES, REWARDS = (
    RNG.normal(size=s).astype("f4") for s in [(STATES, ACTIONS), STATES, STATES]
)
ROOTS = RNG.integers(STATES, size=TREES).astype("i4")
ALLOWED = np.array([RNG.permutation(ACTIONS) <= b % ACTIONS for b in range(TREES)])
NOISE = RNG.gumbel(size=(TREES, ACTIONS)).astype("f4")
TIES = RNG.random((TREES, SIMULATIONS + 1, ACTIONS), "f4")
ROOT_LOGITS = np.where(ALLOWED, LOGITS[ROOTS], np.float32(-1e9))
CONSIDERED = np.minimum(ALLOWED.sum(1), 4).astype("i4")


def following(state, action):
    return (7 * state + 3 * action + 1) % STATES


def softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


class Slow:
    def __init__(self, state, nodes):
        self.state, self.number, self.nodes, self.children = state, len(nodes), nodes, {}
        self.logits, self.returns = LOGITS[state].astype("f8"), [VALUES[state]]
        nodes.append(self)

    def q(self):
        return REWARDS[self.state] + GAMMA * np.mean(self.returns)

    def visits(self):
        return np.array(
            [len(self.children[a].returns) if a in self.children else 0 for a in range(ACTIONS)]
        )

    def q_values(self, otherwise):
        return np.array(
            [self.children[a].q() if a in self.children else otherwise for a in range(ACTIONS)]
        )

    def sigma(self):
        visits = self.visits()
        prior = softmax(self.logits) * (visits > 0)
        mean = prior @ self.q_values(0) / prior.sum() if visits.any() else 0
        q = self.q_values((self.returns[0] + visits.sum() * mean) / (1 + visits.sum()))
        return 0.1 * (50 + visits.max()) * (q - q.min()) / max(np.ptp(q), 0.03 * (1 + abs(q.max())))

    def simulate(self, pick, handed=None):
        action, handed = pick(self, handed)
        if action in self.children:
            gain = self.children[action].simulate(pick, handed)
        else:
            self.children[action] = Slow(following(self.state, action), self.nodes)
            gain = self.children[action].returns[0]
        self.returns.append(REWARDS[self.children[action].state] + GAMMA * gain)
        return self.returns[-1]


def slow_gumbel(root, b):
    """Sequential halving, as its paper tells it."""

    def scores():
        return NOISE[b] + root.logits + root.sigma()

    def below(node, _):
        return np.argmax(
            softmax(node.logits + node.sigma()) - node.visits() / len(node.returns)
        ), None

    size = CONSIDERED[b]
    phases, candidates = max(1, math.ceil(math.log2(size))), np.flatnonzero(ALLOWED[b]).tolist()
    while True:
        for _ in range(max(1, SIMULATIONS // (phases * size))):
            waiting, candidates = candidates, []
            for _ in range(size):
                if len(root.nodes) > SIMULATIONS:
                    return
                best = max(waiting, key=lambda a: scores()[a])
                waiting.remove(best)
                candidates.append(best)
                root.simulate(
                    lambda node, _, a=best: (a, None) if node is root else below(node, None)
                )
        size = max(min(2, size), size // 2)


def slow_puct(root, b):
    def pick(node, above):
        known = [child.q() for child in node.children.values()]
        mean = np.mean(known or [0]) if node is root else (above + sum(known)) / (1 + len(known))
        q, everywhere = node.q_values(mean), [each.q() for each in root.nodes[1:]]
        if everywhere and np.ptp(everywhere) > 0:
            q = (q - min(everywhere)) / max(np.ptp(everywhere), 0.01)
        total = node.visits().sum()
        weight = math.sqrt(total) * (1.25 + math.log((total + 19653) / 19652))
        scores = np.clip(q, 0, 1) + weight * softmax(node.logits) / (1 + node.visits())
        legal = np.flatnonzero(node.logits > -1e8)
        return max(legal, key=lambda a: (round(scores[a], 7), TIES[b, node.number, a])), mean

    for _ in range(SIMULATIONS):
        root.simulate(pick)


def test_greedy_puct_tries_the_likeliest_action_first():
    def node(state):
        return tree.Node(state, *(tf.gather(x, state) for x in (LOGITS, VALUES, REWARDS)))

    root = node(tf.constant(ROOTS))._replace(logits=tf.constant(ROOT_LOGITS))
    rule = puct.Puct(None, GAMMA)
    grown = tree.grow(root, lambda *pair: node(following(*pair)), rule, 1, GAMMA)
    tried = np.argmax(tree.root_edges(grown, GAMMA).visits, 1)
    assert tried.tolist() == np.argmax(ROOT_LOGITS, 1).tolist() and len(set(tried)) > 1


def compiled_search(name):
    def node(state):
        return tree.Node(state, *(tf.gather(x, state) for x in (LOGITS, VALUES, REWARDS)))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)], autograph=False)
    def search(rows):
        roots, logits, noise, considered, ties = (
            tf.gather(x, rows) for x in (ROOTS, ROOT_LOGITS, NOISE, CONSIDERED, TIES)
        )
        rule = (
            gumbel.Gumbel(noise, considered, SIMULATIONS)
            if name == "gumbel"
            else puct.Puct(ties, GAMMA)
        )
        root = node(roots)._replace(logits=logits)
        grown = tree.grow(root, lambda *pair: node(following(*pair)), rule, SIMULATIONS, GAMMA)
        return grown, rule.policy(tree.root_edges(grown, GAMMA))

    return search


@pytest.mark.parametrize(("name", "slow"), [("gumbel", slow_gumbel), ("puct", slow_puct)])
def test_each_tree_equals_a_recursive_search_alone_and_in_a_batch(name, slow):
    search = compiled_search(name)
    grown, policy = together = search(np.arange(TREES))
    for b in range(TREES):
        root = Slow(ROOTS[b], [])
        root.logits = ROOT_LOGITS[b].astype("f8")
        slow(root, b)
        children = [
            [n.children[a].number if a in n.children else -1 for a in range(ACTIONS)]
            for n in root.nodes
        ]
        assert grown.children[b].numpy().tolist() == children
        np.testing.assert_array_equal(grown.visits[b], [len(n.returns) for n in root.nodes])
        np.testing.assert_allclose(
            grown.return_sums[b], [sum(n.returns) for n in root.nodes], atol=1e-4
        )
        wanted = (
            softmax(root.logits + root.sigma()) if name == "gumbel" else root.visits() / SIMULATIONS
        )
        np.testing.assert_allclose(policy[b], wanted, atol=1e-4)
        assert not policy[b].numpy()[~ALLOWED[b]].any()
        for alone, batch in zip(*map(tf.nest.flatten, (search([b]), together)), strict=True):
            np.testing.assert_allclose(alone[0], batch[b], atol=1e-6)


def test_halving_four_actions_over_sixteen_simulations():
    assert gumbel.halving_schedule(4, 16) == [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]


def test_root_noise_is_dirichlet_over_the_allowed_actions():
    logits = np.tile(np.float32([0, 0, -1e9, 0]), (20_000, 1))
    noisy = puct.with_dirichlet_noise(logits, np.random.default_rng(1).random(logits.shape, "f4"))
    prior = tf.nn.softmax(noisy).numpy()
    assert not prior[:, 2].any()
    assert (4 * prior[:, 0] - 1).var() == pytest.approx((1 / 3) * (2 / 3) / (1 + 0.9), rel=0.05)

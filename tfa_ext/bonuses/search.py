"""Leaves the task's reward out of the advantage for as long as it can only mislead."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext.compute.replicas import Replicas
from tfa_ext.state import ArrayState, State

_FRUITLESS_EPISODES = 100
_PATIENCE_STEPS, _LEAST_GROWTH = 30_000, 1.02
_MOST_CORRELATION = 0.5
_UNKNOWN, _EFFORT, _TASK = range(3)  # what the rewards are taken for


class _Sums(NamedTuple):
    steps: float
    episodes: float
    gains: float
    news: float  # gains, costs that differ, and costs that end an episode
    pairs: float  # of successive rewards within an episode, whose sums follow
    total: float
    squares: float
    changes: float


class Search(tf.Module):
    """Its `weight` on the task's advantage is 0 during a search, and else 1.

    While every step pays the same, that advantage is only the critic's noise. A cost of effort is
    worse, since it teaches the agent to stand still. Under a policy that is still random, such a
    cost does not follow the one before it, as a cost of the state does. The search bears it until a
    reward is positive or the coverage stops growing.
    """

    def __init__(self, replicas: Replicas) -> None:
        super().__init__(name="search")
        self._sum = replicas.sum_over_workers
        self.weight = tf.Variable(0.0, trainable=False, name="weight")
        # The kind of reward, the episodes since any news, the last grown coverage, the steps since.
        self._state = np.zeros(4)

    def follow(self, experience: Trajectory, coverage: int) -> None:
        """Call it with each rollout, before the agent learns from it."""
        sums = _Sums(*self._sum(tf.constant(_sums(experience), tf.float64)).numpy())
        kind, fruitless, covered, idle = self._state.tolist()
        fruitless = 0 if sums.news else fruitless + sums.episodes
        if kind == _UNKNOWN and sums.news:
            spread = sums.squares - sums.total**2 / max(sums.pairs, 1)
            is_white = sums.changes > 2 * (1 - _MOST_CORRELATION) * spread > 1e-9 * sums.squares
            kind = _EFFORT if is_white else _TASK
        if kind == _EFFORT:
            has_grown = coverage >= _LEAST_GROWTH * covered
            covered, idle = (coverage, 0) if has_grown else (covered, idle + sums.steps)
            kind = _TASK if sums.gains or idle > _PATIENCE_STEPS else kind
        self._state[:] = kind, fruitless, covered, idle
        self.weight.assign(float(kind == _TASK and fruitless < _FRUITLESS_EPISODES))

    def state_variables(self) -> State:
        return {"weight": self.weight, "state": ArrayState(lambda: self._state)}


def _sums(experience: Trajectory) -> _Sums:
    outcomes = (
        experience.reward,
        experience.discount,
        experience.is_last(),
        experience.is_boundary(),
    )
    reward, discount, is_last, is_boundary = (np.asarray(x)[:, :-1] for x in outcomes)
    is_within = ~(is_last | is_boundary)
    is_pair = is_within[:, :-1] & is_within[:, 1:]
    x, y = reward[:, :-1][is_pair].astype(np.float64), reward[:, 1:][is_pair]
    real, gains = reward[~is_boundary], int(np.sum(reward > 0))
    news = gains + int(np.sum(real != real[:1]) + np.sum((reward != 0) & (discount == 0)))
    return _Sums(reward.size, is_last.sum(), gains, news, len(x), x.sum(), x @ x, (x - y) @ (x - y))

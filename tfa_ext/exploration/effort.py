"""Lowers the weight of costs of effort during a search, or the agent learns to stand still."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.time_step import StepType
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext.compute.replicas import Replicas
from tfa_ext.state import ArrayState


class _Allowance(NamedTuple):
    divisor: float  # of the task's weight, at the most
    growth: float  # of the coverage, which shows that the search goes on
    patience: float  # steps


# For any other reward; for a cost of large actions; and for what may be a cost or the task itself,
# for which no growth counts.
_ALLOWANCES = (_Allowance(1, 1, 1), _Allowance(1000, 1.02, 30_000), _Allowance(1e4, 1e9, 20_000))
_LEAST_EXPLAINED, _MOST_CORRELATION, _MOST_CHOICES = 0.95, 0.5, 32
_IDLE_SHARE = 1 / 3  # of all steps, at the least, since in a large task the coverage always grows


class Effort:
    """Judges the first rollout's rewards. Where no episode terminates, no offset changes that."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        # The allowance's number, a reward that would be news, whether a termination would be, the
        # coverage when it last grew, the steps since, and all steps.
        self._state = np.zeros(6)

    @property
    def weight(self) -> float:
        allowance = _ALLOWANCES[int(self._state[0])]
        idle = max(self._state[4], _IDLE_SHARE * self._state[5])
        return 1 / max(1.0, allowance.divisor * np.exp(-np.square(idle / allowance.patience)))

    def state_variables(self) -> ArrayState:
        return ArrayState(self._state.view)

    def follow(self, rollout: Trajectory, coverage: int, is_first: bool) -> None:
        """Call it once each rollout has been counted, before the agent learns from it."""
        if not (is_first or self._state[0]):
            return
        outcomes = {"step_type": rollout.step_type, "reward": rollout.reward}
        outcomes |= {"discount": rollout.discount, "action": elements_of(rollout)}
        own = {name: np.asarray(x)[:, :-1].swapaxes(0, 1) for name, x in outcomes.items()}
        steps = self._replicas.join_arrays(own)
        is_real = steps["step_type"] != StepType.LAST
        reward, terminates = steps["reward"][is_real], not steps["discount"][is_real].all()
        kind, news, awaits_end, covered, idle, total = self._state.tolist()
        if is_first and reward.size and np.ptp(reward):
            is_cost = terminates and reward.max() <= 0 and _is_white(steps["reward"], is_real)
            kind = _kind_by_action(steps["action"][is_real], reward) or 2 * is_cost
            news, awaits_end = reward.max() + reward.std(), not terminates
        if (reward > news).any() or (terminates and awaits_end):
            kind = 0
        has_grown = coverage > _ALLOWANCES[int(kind)].growth * covered
        covered, idle = (coverage, 0) if has_grown else (covered, idle + is_real.size)
        self._state[:] = kind, news, awaits_end, covered, idle, total + is_real.size
        if self.weight == 1:  # for good
            self._state[:] = 0


def elements_of(rollout: Trajectory) -> np.ndarray:
    """`[B, T + 1, E]`: every number of each action."""
    shape = np.shape(rollout.step_type)
    parts = [np.reshape(part, (*shape, -1)) for part in tf.nest.flatten(rollout.action)]
    return np.concatenate(parts or [np.zeros((*shape, 1))], -1, dtype=np.float32)


def _kind_by_action(action: np.ndarray, reward: np.ndarray) -> int:
    """0, unless the choices and the sizes of the amounts explain nearly all of the reward.

    A cost of one choice is a gain of the others, so only amounts can show that it is a cost.
    """
    columns, sizes = [np.ones(len(reward))], np.zeros(len(reward))
    for element in action.T.astype(np.float64):
        values, size = np.unique(element), np.abs(element - element.mean())
        if len(values) <= _MOST_CHOICES:
            columns += [element == value for value in values[1:]]
        else:  # the hinges follow an environment that clips
            hinges = [np.maximum(size - knot, 0) for knot in np.quantile(size, [0.7, 0.9])]
            columns += [size, np.square(size), *hinges]
            sizes += size / size.mean()
    features, centred = np.column_stack(columns), reward - reward.mean(dtype=np.float64)
    if 4 * len(columns) > len(reward):
        return 0
    left = centred - features @ np.linalg.lstsq(features, centred)[0]
    if left.var() > (1 - _LEAST_EXPLAINED) * centred.var():
        return 0
    return int(sizes @ centred < 0) if sizes.any() else 2


def _is_white(reward: np.ndarray, is_real: np.ndarray) -> bool:
    """Whether a reward hardly follows the one before it, as a cost of the state would."""
    changes = np.diff(reward, axis=0)[is_real[1:] & is_real[:-1]]
    least = 2 * (1 - _MOST_CORRELATION) * reward[is_real].var()
    return bool(changes.size and np.square(changes).mean() > least)

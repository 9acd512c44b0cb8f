"""Whether a task's rewards tell an agent anything, whatever constant has been added to them."""

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.time_step import StepType
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedTensorSpec


class RewardSignal:
    """A constant says nothing unless an episode can end it, and nor does a mere cost of acting.

    Attributes:
        has_cost_of_acting: Whether a rollout's rewards have been only that.
        first_rates: Each environment's mean reward in the first rollout.
        last_rates: The same in the newest.
    """

    def __init__(self, action_spec: NestedTensorSpec) -> None:
        self._parts = tf.nest.flatten(action_spec)
        self._before = np.empty((0, 3))  # the step before the rollout, which may be a single step
        self.has_cost_of_acting = False
        self.first_rates: list[float] = []
        self.last_rates: list[float] = []

    def is_in(self, rollout: Trajectory) -> bool:
        is_real_step = np.asarray(rollout.step_type)[:, :-1] != StepType.LAST
        rewards = np.asarray(rollout.reward)[:, :-1] * is_real_step
        self.last_rates = (rewards.sum(1) / np.maximum(is_real_step.sum(1), 1)).tolist()
        self.first_rates = self.first_rates or self.last_rates
        steps = np.stack([rewards, *self._efforts(rollout)], -1)[is_real_step]
        steps, self._before = np.concatenate([self._before, steps]), steps[-1:]
        if not steps[:, 0].any():
            return False
        if not np.asarray(rollout.discount)[:, :-1][is_real_step].all():
            return True
        centred = steps - steps.mean(0)
        prices = np.linalg.lstsq(centred[:, 1:], centred[:, 0])[0]
        cost = centred[:, 1:] @ prices
        rounding = 1e-6 * np.abs(steps[:, 0]).max()
        if np.abs(centred[:, 0] - cost).max() > rounding or prices.sum() > rounding:
            return True
        self.has_cost_of_acting |= bool(np.abs(cost).max() > rounding)
        return False

    def _efforts(self, rollout: Trajectory) -> np.ndarray:
        """`[2, B, T]`: the sums of the continuous actions' sizes, and of their squares."""
        num_envs, length = rollout.step_type.shape
        efforts = np.zeros((2, num_envs, length))
        for part, action in zip(self._parts, tf.nest.flatten(rollout.action), strict=True):
            if part.dtype.is_floating:
                played = np.clip(action, part.minimum, part.maximum).reshape(num_envs, length, -1)
                efforts += np.abs(played).sum(-1), np.square(played).sum(-1)
        return efforts[..., :-1]

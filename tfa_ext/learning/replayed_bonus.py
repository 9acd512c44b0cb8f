"""Keeps the bonus of the steps in a replay buffer up to date."""

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.time_step import StepType
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext.exploration.bonus import Novelty
from tfa_ext.exploration.runner import BonusRunner
from tfa_ext.replay.buffer import ReplayBuffer
from tfa_ext.state import ArrayState

_MINIBATCH = 32  # new steps in each gradient step of a bonus that learns


class ReplayedBonus:
    """Scores each new rollout, and sweeps through the old steps to score them again.

    A sweep runs forward in time, with a memory of its own for each environment's episode, so it
    suits a bonus that remembers the episode as well as one that learns.
    """

    def __init__(self, bonus: BonusRunner, buffer: ReplayBuffer, ratio: int) -> None:
        self._runner, self._buffer, self._ratio = bonus, buffer, ratio
        self._replicas = bonus.executor.replicas
        # The column that the sweep has reached, and the head when the last one and this one began.
        self._sweep = np.full(3, -1, np.int64)
        # A sweep cannot know what an episode saw before it began, or before the run was resumed.
        self._is_known = self._at_first = np.array(not bonus.needs_whole_episodes)

    def state_variables(self) -> ArrayState:
        return ArrayState(lambda: self._sweep)

    def memory(self, num_envs: int, length: int) -> int:
        length = self._piece(length, num_envs * self._replicas.num_workers)
        steps = 3 * num_envs * length * self._buffer.ring.step_bytes
        return steps + 2 * self._runner.host_bytes(num_envs, length)

    def score_new(self, rollout: Trajectory, start: int) -> dict[str, float]:
        """Scores the rollout that the buffer holds from column `start` on, and learns from it."""
        novelty = self._runner.score(rollout)
        rewards = self._rewards(novelty)
        self._buffer.set_bonus(self._buffer.ring.keys(start, start + len(rewards)), rewards)
        metrics = {"bonus_raw": novelty.raw, "bonus_scaled": novelty.scaled}
        metrics |= self._runner.train(rollout, novelty, 1, -(-rewards.size // _MINIBATCH))
        return {name: float(np.mean(value)) for name, value in metrics.items()}

    def refresh(self, rollout_length: int) -> dict[str, float]:
        """Goes `ratio` rollouts further. `bonus_age` bounds the steps since any was scored."""
        buffer, ring, replicas = self._buffer, self._buffer.ring, self._replicas
        length = self._piece(rollout_length, ring.num_envs)
        cursor, earlier, begun = self._sweep.tolist()
        if not buffer.first <= cursor <= buffer.head - length:
            if buffer.first > buffer.head - length:
                return {}
            cursor, earlier, begun = buffer.first, buffer.head if begun < 0 else begun, buffer.head
            self._is_known = self._at_first
        keys = ring.keys(cursor, cursor + length + 1)
        own = np.split(keys.T, replicas.num_workers)[replicas.worker_index]
        steps = tf.nest.map_structure(
            tf.convert_to_tensor, ring.trajectory(own, packed=True), expand_composites=True
        )
        rewards = self._rewards(self._runner.rescore(steps))
        keys = keys[:-1]
        is_known = np.logical_or.accumulate(ring.get("step_type", keys) == StepType.FIRST)
        is_known |= self._is_known
        buffer.set_bonus(keys[is_known], rewards[is_known])
        self._sweep[:], self._is_known = (cursor + length, earlier, begun), is_known[-1]
        return {"bonus_age": (buffer.head - earlier) * ring.num_envs}

    def _piece(self, rollout_length: int, num_envs: int) -> int:
        quarter = self._buffer.capacity // num_envs // 4
        return max(rollout_length, min(self._ratio * rollout_length, quarter))

    def _rewards(self, novelty: Novelty) -> np.ndarray:
        """`[T, B]`, for all workers' environments."""
        scaled = np.asarray(self._runner.reward(novelty)).T
        return self._replicas.join_arrays({"bonus": scaled})["bonus"]

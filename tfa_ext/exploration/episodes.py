"""What each environment remembers of its episode, and the walk of a bonus's `visit`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.trajectories.time_step import StepType
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import errors
from tfa_ext.rollout.frames import observations_at
from tfa_ext.supervision import phases


class Memories:
    """Of the live episodes, and of those that a replay buffer's sweep is in. None is saved."""

    def __init__(self) -> None:
        self.is_replaying = False
        self._kept: dict[Any, np.ndarray] = {}

    def of(self, count: int, learn: bool, blank: Callable[[], Any]) -> Any:
        """Those of `count` environments, each of which began as `blank()`.

        A pass that neither learns nor replays gets a copy.
        """
        key = (blank, self.is_replaying)
        memory = self._kept.get(key)
        if memory is None or len(memory) != count:
            if blank() is None:
                return None
            memory = np.array([blank() for _ in range(count)])
        if not (learn or self.is_replaying):
            return memory.copy()
        self._kept[key] = memory
        return memory


def walk(bonus: Any, experience: Trajectory, memory: np.ndarray | None) -> np.ndarray:
    """`[B, T]`: what the bonus's `visit` returns for each transition, in the order of time."""
    outcomes = (experience.step_type, experience.action, experience.reward)
    step_type, action, reward = tf.nest.map_structure(np.asarray, outcomes)
    is_first, is_real_step = step_type == StepType.FIRST, step_type != StepType.LAST

    def restart(t: int) -> None:
        if memory is not None:
            for row in np.flatnonzero(is_first[:, t]):
                memory[row] = bonus.reset()

    def visit(rows: np.ndarray, *nests: Any) -> np.ndarray:
        index = slice(None) if rows.all() else rows
        own = None if memory is None else memory[index]
        observation, *heard = tf.nest.map_structure(lambda x: x[index], nests)
        if heard:
            bonus.hear(*heard, own)
        raw = np.asarray(bonus.visit(observation, own))
        if raw.shape != (rows.sum(),):
            raise errors.TrainingError(
                f"{type(bonus).__name__}.visit returned shape {raw.shape} for {rows.sum()} "
                "observations. Return one number for each."
            )
        if memory is not None and index is rows:
            memory[rows] = own
        return raw

    raw, observation = np.zeros_like(reward[:, :-1]), observations_at(experience, 0)
    for t in range(raw.shape[1]):
        phases.poll()
        if is_first[:, t].any():
            restart(t)
            visit(is_first[:, t], observation)
        observation, rows = observations_at(experience, t + 1), is_real_step[:, t]
        if rows.any():
            heard = tf.nest.map_structure(lambda x, t=t: x[:, t], (action, reward))
            raw[rows, t] = visit(rows, observation, *heard)
    restart(-1)  # stock drivers do not repeat that column
    return raw

"""Films an episode, and notes where the agent went."""

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import time_step as ts
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext.environments.batched import Viewer
from tfa_ext.exploration.runner import BonusRunner
from tfa_ext.reporting.routes import Routes
from tfa_ext.reporting.video import Video


class Spectator:
    """Looks at each step for what a batch hides: the screen and the agent's place."""

    def __init__(
        self, bonus: BonusRunner | None, viewer: Viewer, routes: Routes, video: Video | None
    ) -> None:
        self._bonus, self._viewer, self._routes, self._video = bonus, viewer, routes, video

    def watch(self, action: np.ndarray | None, step: ts.TimeStep) -> None:
        self._routes.note(is_first=action is None)
        if self._video is not None:
            self._video.add(self._viewer.render(), self._score(action, step))
        self._before = step

    def _score(self, action: np.ndarray | None, step: ts.TimeStep) -> float | None:
        """The raw bonus of the transition into `step`, as a rollout of that one would get it."""
        if self._bonus is None or action is None:
            return None if self._bonus is None else 0.0
        step_type, observation = tf.nest.map_structure(
            _two_columns,
            (self._before.step_type, self._before.observation),
            (step.step_type, step.observation),
        )
        parts = (action, step.step_type, step.reward, step.discount)
        taken, *outcome = tf.nest.map_structure(_two_columns, parts, parts)
        rollout = Trajectory(step_type, observation, taken, (), *outcome)
        return float(self._bonus.score(rollout).raw[0, 0])

    def stop_filming(self) -> None:
        if self._video is not None:
            self._video.close()
            self._video = None


def _two_columns(first: np.ndarray, second: np.ndarray) -> tf.Tensor:
    return tf.constant(np.stack([first, second], 1))

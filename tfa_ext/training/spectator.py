"""Films an episode, and notes where the agent went."""

from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import time_step as ts
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext.environments.batched import Viewer
from tfa_ext.exploration.runner import BonusRunner
from tfa_ext.reporting.routes import Routes
from tfa_ext.reporting.video import Video

_MOST_FRAMES, _MOST_BYTES = 32, 32 * 2**20  # that wait for their bonus, which is slow on one step


class Spectator:
    """Looks at each step for what a batch hides: the screen and the agent's place."""

    def __init__(
        self, bonus: BonusRunner | None, viewer: Viewer, routes: Routes, video: Video | None
    ) -> None:
        self._bonus, self._viewer, self._routes, self._video = bonus, viewer, routes, video
        self._waiting: list[tuple[Any, ts.TimeStep, np.ndarray]] = []

    def watch(self, action: Any, step: ts.TimeStep) -> None:
        self._routes.note(is_first=action is None)
        if self._video is None:
            return
        screen = self._viewer.render()
        if self._bonus is None or action is None:
            self._video.add(screen, None if self._bonus is None else 0.0)
            self._before = step
            return
        self._waiting.append((action, step, screen))
        if len(self._waiting) >= min(_MOST_FRAMES, _MOST_BYTES / screen.nbytes):
            self._catch_up(self._video)

    def stop_filming(self) -> None:
        video, self._video = self._video, None
        if video is not None:
            try:
                self._catch_up(video)
            finally:
                video.close()

    def _catch_up(self, video: Video) -> None:
        """Each frame gets the raw bonus of the transition into it, as a rollout would."""
        waiting, self._waiting = self._waiting, []
        if self._bonus is None or not waiting:
            return
        actions, steps, screens = zip(*waiting, strict=True)
        before = tf.nest.map_structure(_columns, self._before, *steps)
        after = [(x.step_type, x.reward, x.discount) for x in (*steps, steps[-1])]
        taken = tf.nest.map_structure(_columns, *actions, actions[-1])
        outcome = tf.nest.map_structure(_columns, *after)
        rollout = Trajectory(before.step_type, before.observation, taken, (), *outcome)
        for screen, bonus in zip(
            screens, np.asarray(self._bonus.score(rollout).raw)[0], strict=True
        ):
            video.add(screen, float(bonus))
        self._before = steps[-1]


def _columns(*values: np.ndarray) -> tf.Tensor:
    return tf.constant(np.stack(values, 1))

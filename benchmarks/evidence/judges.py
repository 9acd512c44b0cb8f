"""Other ways to rank a search's states, as controls for the count."""

from typing import Any

import numpy as np
import tensorflow as tf

import tfa_ext
from tfa_ext.environments import source
from tfa_ext.saved_states.judge import Judge

_BATCH = 512  # states between two updates of the predictor


class Product(Judge):
    """The count times the root of RND's error, as in the default bonus.

    The error is that of when the state was reached, over the mean of its time.
    """

    def __init__(self, layout: Any) -> None:
        super().__init__(layout)
        self._rnd, self._waiting, self._mean = tfa_ext.RndBonus(), list[source.Steps](), 0.0
        self._rnd.build(self.spec)
        self._errors = tf.function(self._rnd.novelty_of, autograph=False)

    def calibrate(self, played: list[source.Steps], actions: np.ndarray) -> None:
        super().calibrate(played, actions)
        self._rnd.warm_up(self._tensors(played))

    def count(self, steps: source.Steps, rows: np.ndarray, entries: np.ndarray) -> int:
        num_new = super().count(steps, rows, entries)
        errors = self._errors(self._layout.pack(steps.frames)).numpy()[rows]
        self._mean += (errors.mean() - self._mean) * (0.02 if self._mean else 1)
        entries["factor"] = np.sqrt(errors / self._mean)
        self._waiting.append(steps._replace(step_type=np.full_like(steps.step_type, source.MID)))
        if (len(self._waiting) - 1) * len(steps.reward) == _BATCH:
            batch, self._waiting = self._tensors(self._waiting), self._waiting[-1:]
            self._rnd.train(batch, self._rnd.score(batch))
        return num_new

    def _tensors(self, played: list[source.Steps]) -> Any:
        return tf.nest.map_structure(tf.constant, self.trajectory(played))


class RndAlone(Product):
    def novelty(self, entries: np.ndarray, power: float) -> np.ndarray:
        return entries["factor"] ** 2


class AtRandom(Judge):
    """Every state is as novel as any other."""

    def novelty(self, entries: np.ndarray, power: float) -> np.ndarray:
        return entries["factor"]


ALL = {"the count": Judge, "count × RND": Product, "RND's error": RndAlone, "chance": AtRandom}

"""Numbers that change as a run spends its budget."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfa_ext import errors
from tfa_ext.configuration import unused
from tfa_ext.state import Computed

Points: TypeAlias = Sequence[Sequence[float]] | None


class Schedule(tf.Module):
    """Sets a variable, linearly between points of (share of the budget, factor) and level outside.

    With a `logged` name, it reports `size` times the factor.
    """

    def __init__(
        self,
        factor: tf.Variable,
        points: Sequence[Sequence[float]],
        logged: str = "",
        size: float = 1,
    ) -> None:
        super().__init__(name="schedule")
        self.factor, self.logged, self._size = factor, logged, size
        self._shares, self._factors = zip(*points, strict=True)

    def move_to(self, progress: float) -> dict[str, float]:
        factor = float(np.interp(progress, self._shares, self._factors))
        self.factor.assign(factor)
        return {self.logged: self._size * factor} if self.logged else {}


class Decay:
    """Falls from 1 to 0 over some steps. It follows the updates, so also under stock drivers."""

    def __init__(self, updates: tf.Variable, updates_per_step: float, steps: int) -> None:
        self._updates, self._updates_per_step, self._steps = updates, updates_per_step, steps
        self._start = 1.0  # moved if a resumed run has another pace

    def left(self) -> tf.Tensor:
        steps = tf.cast(self._updates, tf.float32) / self._updates_per_step
        return (
            tf.clip_by_value(self._start - steps / self._steps, 0, 1) if self._steps else 0 * steps
        )

    def state_variables(self) -> Computed:
        """What is left, which may be negative, and the updates so far."""

        def read() -> np.ndarray:
            updates = int(self._updates.numpy())
            return np.array([self._start - self._fallen(updates), updates], np.float64)

        def write(stored: np.ndarray) -> None:
            self._start = round(float(stored[0] + self._fallen(stored[1])), 9)

        return Computed(read, write)

    def _fallen(self, updates: float) -> float:
        return updates / self._updates_per_step / self._steps if self._steps else 1.0


def coefficient_schedule(owner: str, part: str, size: float, points: Points) -> Schedule | None:
    """A user's schedule for the weight of the entropy or of the bonus."""
    if points is None:
        return None
    setting = f"{owner}.{part}_schedule"
    pairs = _checked(setting, points)
    if not size:
        unused.declare(f"the {part} has no weight to scale", setting)
    factor = tf.Variable(pairs[0][1], trainable=False, name="schedule_factor")
    return Schedule(factor, pairs, f"{part}_coefficient", size)


def scheduled(size: float, schedule: Schedule | None) -> float | tf.Tensor:
    return size * (schedule.factor if schedule else 1.0)


def _checked(setting: str, points: object) -> list[tuple[float, float]]:
    wanted = (
        "a list of (share of the budget, factor) pairs, with rising shares from 0 to 1 and no "
        "negative factor, such as [(0, 1), (0.5, 0.1)]"
    )
    if isinstance(points, list | tuple) and points:
        try:
            pairs = [
                (errors.check_float(setting, share, 0, 1), errors.check_float(setting, factor))
                for share, factor in points
            ]
        except (TypeError, ValueError) as error:
            raise errors.refuse(setting, points, wanted) from error
        if (np.diff([share for share, _ in pairs]) > 0).all():
            return pairs
    raise errors.refuse(setting, points, wanted)

"""A coefficient that changes as a run spends its budget."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfa_ext import errors

Points: TypeAlias = Sequence[Sequence[float]] | None


class Schedule(tf.Module):
    """A factor that is linear between points of (share of the budget, factor), and level outside.

    It follows from the steps taken, so no checkpoint needs it.
    """

    def __init__(self, setting: str, points: Points) -> None:
        super().__init__(name="schedule")
        self._shares, self._factors = zip(*_checked(setting, points), strict=True)
        self.factor = tf.Variable(self._factors[0], trainable=False, name="schedule_factor")

    def move_to(self, progress: float) -> float:
        factor = float(np.interp(progress, self._shares, self._factors))
        self.factor.assign(factor)
        return factor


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

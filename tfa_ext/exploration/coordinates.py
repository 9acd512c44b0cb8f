"""Gives the numbers in an observation a common scale, from what random actions do to them."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfa_ext.acting.frames import pieces
from tfa_ext.compute.replicas import Replicas
from tfa_ext.state import ArrayState, State

_BEND = 4.0  # standard deviations, beyond which the scale turns logarithmic
_RESTLESS = 0.2  # the share of steps in which a coordinate must change, to be taken for noise
_SIGNIFICANT = 4.5  # standard errors
_COUPLED = 0.15  # the correlation between the sizes of two coordinates' steps
_LEAST_STEPS = 1000  # with fewer, a real effect of the actions could go unseen
_ACTION_FEATURES, _MOST_CONTEXTS, _MOST_TESTS = 16, 32, 2**18


class Coordinates:
    """Measures each of D numbers from its mean, in standard deviations.

    Two kinds distract, and so count for less. Noise keeps changing whatever the agent does, and is
    ignored. A setting differs among episodes but not within one, and is measured from its start.

    Args:
        is_category: `[D]`: those whose every value must be told from the next.
    """

    def __init__(self, is_category: np.ndarray) -> None:
        self.size = size = len(is_category)
        self._is_category = is_category
        contexts = min(size, _MOST_CONTEXTS, _MOST_TESTS // (_ACTION_FEATURES * size))
        self._contexts = np.linspace(0, size - 1, contexts).astype(int)
        self._sums: dict[str, Any] = collections.defaultdict(float)  # over the warm-up's rollouts
        self.centre, self.gain = np.zeros(size, np.float32), np.ones(size, np.float32)
        self.is_setting = np.zeros(size, bool)

    @property
    def has_data(self) -> bool:
        return bool(self._sums)

    def __call__(self, values: np.ndarray, first: np.ndarray) -> np.ndarray:
        """`[..., D]` values on the common scale, given the `first` ones of their episodes."""
        deviations = (values - np.where(self.is_setting, first, self.centre)) * self.gain
        return np.where(self._is_category, deviations, _BEND * np.arcsinh(deviations / _BEND))

    def take_in(
        self,
        values_of: Callable[[slice], np.ndarray],
        action: np.ndarray,
        is_real_step: np.ndarray,
        replicas: Replicas,
    ) -> None:
        """Learns from `[T, B]` random steps. `values_of` gives a run of their `[T + 1, B, D]`."""
        (length, rows), total = is_real_step.shape, self._sums
        times = pieces(length, rows * (self.size + _ACTION_FEATURES * (1 + len(self._contexts))))

        def add(sums_of: Callable[[slice], dict[str, Any]]) -> None:
            own: dict[str, Any] = collections.defaultdict(float)
            for piece in times:
                for name, value in sums_of(piece).items():
                    own[name] += value
            summed = replicas.sum_over_workers({k: tf.constant(x) for k, x in own.items()})
            for name, value in summed.items():
                total[name] += value.numpy()

        def spreads(piece: slice) -> dict[str, Any]:
            values = values_of(slice(piece.start, piece.stop + 1)).astype(np.float64)
            strides, seen = np.abs(np.diff(values, axis=0))[is_real_step[piece]], values[1:]
            products = strides[:, self._contexts].T @ strides
            return {
                "counts": np.array([seen.size / self.size, len(strides)]),
                "moments": np.array([seen.sum((0, 1)), np.square(seen).sum((0, 1))]),
                "moves": np.count_nonzero(strides, 0),
                "strides": np.array([strides.sum(0), np.square(strides).sum(0), *products]),
            }

        add(spreads)
        mean, squares = total["moments"] / total["counts"][0]
        deviation = np.sqrt(np.maximum(squares - mean**2, 0))
        is_constant = deviation <= 1e-6 * np.abs(mean)
        deviation[is_constant] = 1.0
        elements, features = _action_features(action)

        def effects(piece: slice) -> dict[str, Any]:
            """Of each action at t + 1, on how far the next two steps depart from the one before."""
            values = (values_of(slice(piece.start, piece.stop + 3)) - mean) / deviation
            is_real = is_real_step[piece.start : piece.stop + 2]
            t, b = np.nonzero(is_real[:-2] & is_real[1:-1] & is_real[2:])
            swerve = values[t + 3, b] - 3 * values[t + 1, b] + 2 * values[t, b]
            own, taken = features[piece.start + 1 + t, b], elements[piece.start + 1 + t, b]
            contexts = values[t + 1, b][:, self._contexts]
            causes = np.hstack([taken, own, *(own * each[:, None] for each in contexts.T)])
            products = np.array([swerve.T @ causes, np.square(swerve).T @ np.square(causes)])
            return {"runs": np.array([len(t)]), "effects": products}

        add(effects)
        self.centre[:], self.gain[:] = mean, np.where(self._is_category, 1.0, 1 / deviation)
        self.gain[self._is_noise()] = 0
        self.is_setting[:] = (total["moves"] == 0) & ~is_constant

    def state_variables(self) -> State:
        arrays = {"centre": self.centre, "gain": self.gain, "is_setting": self.is_setting}
        return {name: ArrayState(x.view) for name, x in arrays.items()}

    def _is_noise(self) -> np.ndarray:
        """The actions were random, so whatever they correlate with, they caused."""
        steps, (effect, variance) = self._sums["counts"][1], self._sums["effects"]
        is_moved = (np.square(effect) > _SIGNIFICANT**2 * variance).any(1)
        can_tell = self._sums["runs"][0] >= _LEAST_STEPS and is_moved.any()
        # A swinging arm hides the actions' small effect on it, but keeps time with what they move.
        means = self._sums["strides"] / max(steps, 1)
        spread = np.maximum(means[1] - means[0] ** 2, 1e-6 * means[1])
        covariance = means[2:] - np.outer(means[0, self._contexts], means[0])
        is_coupled = covariance**2 > _COUPLED**2 * np.outer(spread[self._contexts], spread)
        is_moved |= is_coupled[is_moved[self._contexts]].any(0)
        return can_tell & ~is_moved & (self._sums["moves"] > _RESTLESS * steps)


class FourierFeatures(tf.Module):
    """Random Fourier features, each along a few coordinates.

    On plain coordinates, RND's target is so smooth that its predictor learns places it never saw.
    """

    size = 256

    def __init__(self, num_coordinates: int) -> None:
        super().__init__(name="waves")
        random = np.random.default_rng(0)
        count = max(2, -(-4 * num_coordinates // self.size))
        along = np.resize(np.arange(num_coordinates), (count, self.size))
        self._along = tf.constant(random.permuted(along, axis=1), tf.int32)
        self._frequencies = tf.constant(random.normal(0, 2, along.shape), tf.float32)
        self._phases = tf.constant(random.uniform(0, 2 * np.pi, self.size), tf.float32)
        self.scale = tf.Variable(tf.zeros([2, num_coordinates]), trainable=False, name="scale")

    def follow(self, coordinates: Coordinates) -> None:
        """A setting is left out, since one observation does not show how far it has moved."""
        self.scale.assign([coordinates.centre, coordinates.gain * ~coordinates.is_setting])

    def __call__(self, values: tf.Tensor) -> tf.Tensor:
        """From `[N, D]` to `[N, size]`, of variance 1."""
        bent = _BEND * tf.asinh((values - self.scale[0]) * self.scale[1] / _BEND)
        angles = tf.reduce_sum(tf.gather(bent, self._along, axis=1) * self._frequencies, 1)
        return 2**0.5 * tf.cos(angles + self._phases)


def _action_features(action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From `[T, B, E]`: every element, and some cosines of one each. All have a mean of zero."""
    elements = action - action.mean((0, 1), np.float64)
    spread = elements.std((0, 1))
    elements /= np.where(spread > 0, spread, 1)
    phases = np.random.default_rng(0).uniform(0, 2 * np.pi, _ACTION_FEATURES)
    chosen = elements[..., np.arange(_ACTION_FEATURES) % elements.shape[2]]
    features = np.cos(chosen * np.geomspace(0.7, 5, _ACTION_FEATURES) + phases)
    return elements, features - features.mean((0, 1))

"""Gives the numbers in an observation a common scale, from what random actions do to them."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfa_ext.compute.replicas import Replicas
from tfa_ext.state import ArrayState, State

_BEND = 4.0  # deviations, beyond which the scale turns logarithmic
_RESTLESS = 0.2  # the share of steps in which a coordinate must change, to be taken for noise
_SIGNIFICANT = 4.5  # standard errors
_COUPLED = 0.15  # the correlation between the sizes of two coordinates' steps
_LEAST_STEPS = 1000  # with fewer, a real effect of the actions could go unseen
_ACTION_FEATURES, _MOST_CONTEXTS, _MOST_TESTS = 16, 32, 2**18


class Coordinates:
    """Measures each of D numbers from its mean, in deviations.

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
        tests = (size, (1 + contexts) * _ACTION_FEATURES)
        self._sums = {
            "counts": np.zeros(3),  # of observations, of steps, and of runs of three steps
            "moments": np.zeros((2, size)),
            "moves": np.zeros(size),
            "strides": np.zeros((2 + contexts, size)),  # sums, squares, and products with contexts
            "effects": np.zeros((2, *tests)),
        }
        self.centre, self.gain = np.zeros(size, np.float32), np.ones(size, np.float32)
        self.is_setting = np.zeros(size, bool)

    @property
    def has_data(self) -> bool:
        return bool(self._sums["counts"].any())

    def __call__(self, values: np.ndarray, first: np.ndarray) -> np.ndarray:
        """`[n, D]` values on the common scale, given the `first` ones of their episodes."""
        deviations = (values - np.where(self.is_setting, first, self.centre)) * self.gain
        return np.where(self._is_category, deviations, _BEND * np.arcsinh(deviations / _BEND))

    def take_in(
        self,
        values_of: Callable[[int], np.ndarray],
        action: np.ndarray,
        is_real_step: np.ndarray,
        replicas: Replicas,
    ) -> None:
        """Learns from `[B, T]` random steps. `values_of(b)` gives row b's `[T + 1, D]`."""
        sums = {name: np.zeros_like(x) for name, x in self._sums.items()}
        for row, is_real in enumerate(is_real_step):
            values = values_of(row).astype(np.float64)
            sums["counts"][:2] += len(values), is_real.sum()
            sums["moments"] += values.sum(0), np.square(values).sum(0)
            strides = np.abs(np.diff(values, axis=0))[is_real]
            sums["moves"] += np.count_nonzero(strides, 0)
            products = strides[:, self._contexts].T @ strides
            sums["strides"] += [strides.sum(0), np.square(strides).sum(0), *products]
        self._merge(sums, ("counts", "moments", "moves", "strides"), replicas)
        (seen, _, _), (total, squares) = self._sums["counts"], self._sums["moments"]
        mean = total / seen
        deviation = np.sqrt(np.maximum(squares / seen - mean**2, 0))
        is_constant = deviation <= 1e-6 * np.abs(mean)
        deviation[is_constant] = 1.0

        sums["counts"][:] = 0
        features = _action_features(action)
        for row, is_real in enumerate(is_real_step):
            values = (values_of(row) - mean) / deviation
            t = 1 + np.flatnonzero(is_real[:-2] & is_real[1:-1] & is_real[2:])
            # How far two steps depart from going on as before. An action can take both to show.
            swerve = values[t + 2] - 3 * values[t] + 2 * values[t - 1]
            contexts = np.column_stack([np.ones(len(t)), values[t][:, self._contexts]])
            causes = np.hstack([features[row, t] * each[:, None] for each in contexts.T])
            sums["effects"] += swerve.T @ causes, np.square(swerve).T @ np.square(causes)
            sums["counts"][2] += len(t)
        self._merge(sums, ("counts", "effects"), replicas)

        self.centre[:], self.gain[:] = mean, np.where(self._is_category, 1.0, 1 / deviation)
        self.gain[self._is_noise()] = 0
        self.is_setting[:] = (self._sums["moves"] == 0) & ~is_constant

    def state_variables(self) -> State:
        arrays = {"centre": self.centre, "gain": self.gain, "is_setting": self.is_setting}
        return {name: ArrayState(x.view) for name, x in (arrays | self._sums).items()}

    def _merge(
        self, sums: dict[str, np.ndarray], names: tuple[str, ...], replicas: Replicas
    ) -> None:
        totals = replicas.sum_over_workers({name: tf.constant(sums[name]) for name in names})
        for name in names:
            self._sums[name] += totals[name].numpy()

    def _is_noise(self) -> np.ndarray:
        """The actions were random, so whatever they correlate with, they caused."""
        (_, steps, runs), (effect, variance) = self._sums["counts"], self._sums["effects"]
        is_moved = (np.square(effect) > _SIGNIFICANT**2 * variance).any(1)
        can_tell = runs >= _LEAST_STEPS and is_moved.any()
        # A swinging arm hides the actions' small effect on it, but keeps time with what they move.
        means = self._sums["strides"] / max(steps, 1)
        spread = np.maximum(means[1] - means[0] ** 2, 1e-6 * means[1])
        covariance = means[2:] - np.outer(means[0, self._contexts], means[0])
        is_coupled = covariance**2 > _COUPLED**2 * np.outer(spread[self._contexts], spread)
        is_moved |= is_coupled[is_moved[self._contexts]].any(0)
        return can_tell & ~is_moved & (self._sums["moves"] > _RESTLESS * steps)


class Waves(tf.Module):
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


def _action_features(action: np.ndarray) -> np.ndarray:
    """`[B, T, F]` functions of one element of the action each, with a mean of zero."""
    elements = action.reshape(*action.shape[:2], -1).astype(np.float64)
    elements = elements[..., np.arange(_ACTION_FEATURES) % elements.shape[2]]
    elements = (elements - elements.mean((0, 1))) / (elements.std((0, 1)) + 1e-12)
    random = np.random.default_rng(0)
    frequencies = np.geomspace(0.7, 5, _ACTION_FEATURES)
    features = np.cos(elements * frequencies + random.uniform(0, 2 * np.pi, _ACTION_FEATURES))
    return features - features.mean((0, 1))

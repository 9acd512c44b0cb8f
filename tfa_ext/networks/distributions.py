"""Action distributions as functions of one flat parameter vector `[N, P]`."""

import abc
import math
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from tf_agents.specs import tensor_spec
from tf_agents.utils import nest_utils

from tfa_ext.errors import ConfigError

_FORBIDDEN = -1e9  # finite, so that 0 · log 0 stays 0

_ENDS = ("low", "high")


class ActionDistribution(abc.ABC):
    """The maths of a policy's output. Actions are `[N, *spec.shape]`; other results are `[N]`."""

    num_parameters: int
    num_choices = 0  # the first parameters are logits
    num_deviations = 0  # and the last are log standard deviations

    def __init__(self, spec: tensor_spec.BoundedTensorSpec) -> None:
        self.spec = spec
        self.size = spec.shape.num_elements()
        self.low = np.broadcast_to(spec.minimum, spec.shape).ravel()
        self.high = np.broadcast_to(spec.maximum, spec.shape).ravel()

    @abc.abstractmethod
    def sample(self, parameters: tf.Tensor, seed: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def mode(self, parameters: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def log_prob(self, parameters: tf.Tensor, action: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def entropy(self, parameters: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def narrowness(self, parameters: tf.Tensor) -> tf.Tensor:
        """KL(uniform ‖ policy). Unlike the entropy, it diverges as an action gets unlikely."""

    @abc.abstractmethod
    def kl(self, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        """KL(old ‖ new)."""

    @abc.abstractmethod
    def from_unit_scale(self, parameters: tf.Tensor) -> tf.Tensor:
        """Maps a head's output, which starts near zero, onto the spec's range."""

    @abc.abstractmethod
    def to_tfp(self, parameters: tf.Tensor) -> tfp.distributions.Distribution:
        """The same distribution for `TFPolicy.distribution`, with any outer shape."""

    @abc.abstractmethod
    def from_tfp(self, distribution: Any) -> tf.Tensor:
        """The parameters `[N, P]` of what a stock actor network returned."""

    def first_outputs(self) -> np.ndarray:
        """Where a new head starts, before `from_unit_scale`, so as to explore inside the spec."""
        return np.zeros(self.num_parameters, np.float32)

    def _as_action(self, flat: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.reshape(flat, [-1, *self.spec.shape]), self.spec.dtype)

    def _unsupported(self, distribution: Any, wanted: str) -> ConfigError:
        return ConfigError(
            f"The actor network returned {type(distribution).__name__}, but these actions need "
            f"{wanted}. Use the network's default projection.",
            "NetworkPair.actor_net",
        )


class Categoricals(ActionDistribution):
    """Independent choices, one per element of the spec. Parameters are their logits, joined."""

    def __init__(self, spec: tensor_spec.BoundedTensorSpec) -> None:
        super().__init__(spec)
        self._counts = self.high.astype(np.int64) - self.low + 1
        self.num_parameters = self.num_choices = int(self._counts.sum())

    @staticmethod
    def forbid(parameters: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """Gives no probability to the actions whose `mask` is zero."""
        allowed = tf.cast(mask, tf.bool)
        if others := parameters.shape[-1] - allowed.shape[-1]:  # those of continuous parts
            allowed = tf.concat([allowed, tf.ones_like(parameters[..., -others:], tf.bool)], -1)
        return tf.where(allowed, parameters, _FORBIDDEN)

    def sample(self, parameters: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        uniform = tf.random.stateless_uniform(tf.shape(parameters), seed, 1e-20, alg="philox")
        return self.mode(parameters - tf.math.log(-tf.math.log(uniform)))

    def mode(self, parameters: tf.Tensor) -> tf.Tensor:
        choices = tf.argmax(self._logits(parameters), -1, tf.int32)
        return self._as_action(choices + self.low.astype(np.int32))

    def log_prob(self, parameters: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        choices = tf.cast(tf.reshape(action, [-1, self.size]), tf.int32) - self.low.astype(np.int32)
        chosen = tf.one_hot(choices, self._counts.max())
        return tf.reduce_sum(chosen * self._log_probs(parameters), [1, 2])

    def entropy(self, parameters: tf.Tensor) -> tf.Tensor:
        log_probs = self._log_probs(parameters)
        return -tf.reduce_sum(tf.exp(log_probs) * log_probs, [1, 2])

    def narrowness(self, parameters: tf.Tensor) -> tf.Tensor:
        return self.kl(self.forbid(tf.zeros_like(parameters), parameters > _FORBIDDEN), parameters)

    def kl(self, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        log_probs = self._log_probs(old)
        return tf.reduce_sum(tf.exp(log_probs) * (log_probs - self._log_probs(new)), [1, 2])

    def from_unit_scale(self, parameters: tf.Tensor) -> tf.Tensor:
        return parameters

    def to_tfp(self, parameters: tf.Tensor) -> tfp.distributions.Distribution:
        logits = self._logits(tf.reshape(parameters, [-1, self.num_parameters]))
        shape = tf.concat([tf.shape(parameters)[:-1], [*self.spec.shape, logits.shape[-1]]], 0)
        result = tfp.distributions.Categorical(tf.reshape(logits, shape), dtype=self.spec.dtype)
        if self.low.any():
            start = tf.constant(self.low.reshape(self.spec.shape), self.spec.dtype)
            result = tfp.distributions.TransformedDistribution(result, tfp.bijectors.Shift(start))
        if self.spec.shape.rank:
            result = tfp.distributions.Independent(result, self.spec.shape.rank)
        return result

    def from_tfp(self, distribution: Any) -> tf.Tensor:
        if not isinstance(distribution, tfp.distributions.Categorical):
            raise self._unsupported(distribution, "a Categorical")
        return tf.reshape(distribution.logits_parameter(), [-1, self.num_parameters])

    def _log_probs(self, parameters: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_softmax(self._logits(parameters))

    def _logits(self, parameters: tf.Tensor) -> tf.Tensor:
        """`[N, P]` to `[N, elements, most choices]`, padded with forbidden choices."""
        most = self._counts.max()
        if (self._counts == most).all():
            return tf.reshape(parameters, [-1, self.size, most])
        parts = tf.split(parameters, self._counts.tolist(), -1)
        paddings = [[[0, 0], [0, most - count]] for count in self._counts]
        return tf.stack(
            [
                tf.pad(p, pad, constant_values=_FORBIDDEN)
                for p, pad in zip(parts, paddings, strict=True)
            ],
            1,
        )


class Gaussian(ActionDistribution):
    """A diagonal Gaussian. Parameters are the means, then the log standard deviations."""

    def __init__(self, spec: tensor_spec.BoundedTensorSpec) -> None:
        super().__init__(spec)
        self.num_parameters, self.num_deviations = 2 * self.size, self.size

    def sample(self, parameters: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        mean, log_std = tf.split(parameters, 2, -1)
        noise = tf.random.stateless_normal(tf.shape(mean), seed, alg="philox")
        return self._as_action(mean + tf.exp(log_std) * noise)

    def mode(self, parameters: tf.Tensor) -> tf.Tensor:
        mean, _ = tf.split(parameters, 2, -1)
        return self._as_action(tf.clip_by_value(mean, self.low, self.high))

    def log_prob(self, parameters: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        mean, log_std = tf.split(parameters, 2, -1)
        flat = tf.cast(tf.reshape(action, [-1, self.size]), tf.float32)
        squares = tf.square((flat - mean) * tf.exp(-log_std))
        return -tf.reduce_sum(0.5 * squares + log_std + 0.5 * math.log(2 * math.pi), -1)

    def entropy(self, parameters: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(parameters[:, self.size :] + 0.5 * math.log(2 * math.pi * math.e), -1)

    def narrowness(self, parameters: tf.Tensor) -> tf.Tensor:
        """Of the standard deviations alone, and only below half of the action's range."""
        widest = self.from_unit_scale(tf.zeros_like(parameters))
        return tf.reduce_sum(tf.nn.relu(widest - parameters)[:, self.size :], -1)

    def kl(self, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        old_mean, old_log_std = tf.split(old, 2, -1)
        mean, log_std = tf.split(new, 2, -1)
        log_ratio = 2.0 * (old_log_std - log_std)
        shift = tf.square((old_mean - mean) * tf.exp(-log_std))
        return 0.5 * tf.reduce_sum(tf.math.expm1(log_ratio) - log_ratio + shift, -1)

    def from_unit_scale(self, parameters: tf.Tensor) -> tf.Tensor:
        bounded = (np.abs(self.low) < 1e30) & (np.abs(self.high) < 1e30) & (self.high > self.low)
        low, high = np.where(bounded, self.low, -1.0), np.where(bounded, self.high, 1.0)
        half_range = (high - low) / 2
        scale = np.concatenate([half_range, np.ones(self.size)]).astype(np.float32)
        offset = np.concatenate([low + half_range, np.log(half_range)]).astype(np.float32)
        return parameters * scale + offset

    def first_outputs(self) -> np.ndarray:
        """A mean that has only one bound starts at least a deviation inside it."""
        is_open = (np.abs(self.low) >= 1e30) | (np.abs(self.high) >= 1e30)
        means = np.where(is_open, np.clip(0.0, self.low + 1.0, self.high - 1.0), 0.0)
        return np.concatenate([means, np.zeros(self.size)]).astype(np.float32)

    def to_tfp(self, parameters: tf.Tensor) -> tfp.distributions.Distribution:
        shape = tf.concat([tf.shape(parameters)[:-1], tf.constant(self.spec.shape, tf.int32)], 0)
        mean, log_std = (tf.reshape(half, shape) for half in tf.split(parameters, 2, -1))
        normal = tfp.distributions.Normal(mean, tf.exp(log_std))
        return tfp.distributions.Independent(normal, self.spec.shape.rank)

    def from_tfp(self, distribution: Any) -> tf.Tensor:
        if isinstance(distribution, tfp.distributions.Independent):
            distribution = distribution.distribution
        normals = (tfp.distributions.Normal, tfp.distributions.MultivariateNormalDiag)
        if not isinstance(distribution, normals):
            raise self._unsupported(distribution, "an unsquashed diagonal Normal")
        halves = (distribution.mean(), tf.math.log(distribution.stddev()))
        return tf.concat([tf.reshape(half, [-1, self.size]) for half in halves], -1)


class Composite(ActionDistribution):
    """A nest of independent parts: one `Categoricals` for the integer ones, then one `Gaussian`."""

    def __init__(self, spec: Any) -> None:
        self.spec = spec
        leaves = list(map(distribution_for, tf.nest.flatten(spec)))
        self.size = sum(leaf.size for leaf in leaves)
        self._kinds: list[tuple[ActionDistribution, dict[int, ActionDistribution]]] = []
        for kind, dtype in ((Categoricals, tf.int32), (Gaussian, tf.float32)):
            if own := {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, kind)}:
                low, high = (
                    np.concatenate([getattr(x, end) for x in own.values()]) for end in _ENDS
                )
                joined = kind(tensor_spec.BoundedTensorSpec([len(low)], dtype, low, high))
                self._kinds.append((joined, dict(own)))
        self.num_parameters = sum(joined.num_parameters for joined, _ in self._kinds)
        self.num_choices = self._kinds[0][0].num_choices
        self.num_deviations = self._kinds[-1][0].num_deviations

    def sample(self, parameters: tf.Tensor, seed: tf.Tensor) -> Any:
        seeds = tf.unstack(tf.random.split(seed, len(self._kinds), alg="philox"))
        pairs = zip(self._cut(parameters), seeds, strict=True)
        return self._nest([joined.sample(own, its_seed) for (joined, own), its_seed in pairs])

    def mode(self, parameters: tf.Tensor) -> Any:
        return self._nest([joined.mode(own) for joined, own in self._cut(parameters)])

    def log_prob(self, parameters: tf.Tensor, action: Any) -> tf.Tensor:
        given, terms = tf.nest.flatten(action), []
        for (joined, own), (_, leaves) in zip(self._cut(parameters), self._kinds, strict=True):
            flat = [tf.reshape(given[i], [-1, leaf.size]) for i, leaf in leaves.items()]
            columns = tf.concat([tf.cast(x, joined.spec.dtype) for x in flat], 1)
            terms.append(joined.log_prob(own, columns))
        return tf.add_n(terms)

    def entropy(self, parameters: tf.Tensor) -> tf.Tensor:
        return tf.add_n([joined.entropy(own) for joined, own in self._cut(parameters)])

    def narrowness(self, parameters: tf.Tensor) -> tf.Tensor:
        return tf.add_n([joined.narrowness(own) for joined, own in self._cut(parameters)])

    def kl(self, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        pairs = zip(self._cut(old), self._cut(new), strict=True)
        return tf.add_n([joined.kl(before, after) for (joined, before), (_, after) in pairs])

    def from_unit_scale(self, parameters: tf.Tensor) -> tf.Tensor:
        return tf.concat([joined.from_unit_scale(x) for joined, x in self._cut(parameters)], -1)

    def first_outputs(self) -> np.ndarray:
        return np.concatenate([joined.first_outputs() for joined, _ in self._kinds])

    def to_tfp(self, parameters: tf.Tensor) -> Any:
        found = {}
        for (joined, own), (_, leaves) in zip(self._cut(parameters), self._kinds, strict=True):
            runs = tf.split(own, 2, -1) if joined.num_deviations else [own]
            sizes = [leaf.num_parameters // len(runs) for leaf in leaves.values()]
            pieces = zip(*(tf.split(run, sizes, -1) for run in runs), strict=True)
            for (i, leaf), its in zip(leaves.items(), pieces, strict=True):
                found[i] = leaf.to_tfp(tf.concat(its, -1))
        return tf.nest.pack_sequence_as(self.spec, [found[i] for i in sorted(found)])

    def from_tfp(self, distribution: Any) -> tf.Tensor:
        given, columns = nest_utils.flatten_up_to(self.spec, distribution), []
        for joined, leaves in self._kinds:
            own = [leaf.from_tfp(given[i]) for i, leaf in leaves.items()]
            runs = [tf.split(x, 2, -1) if joined.num_deviations else [x] for x in own]
            columns += [piece for run in zip(*runs, strict=True) for piece in run]
        return tf.concat(columns, -1)

    def _cut(self, parameters: tf.Tensor) -> list[tuple[ActionDistribution, tf.Tensor]]:
        kinds = [joined for joined, _ in self._kinds]
        pieces = tf.split(parameters, [joined.num_parameters for joined in kinds], -1)
        return list(zip(kinds, pieces, strict=True))

    def _nest(self, actions: list[tf.Tensor]) -> Any:
        found: dict[int, tf.Tensor] = {}
        for action, (_, leaves) in zip(actions, self._kinds, strict=True):
            pieces = tf.split(action, [leaf.size for leaf in leaves.values()], 1)
            found |= {i: x._as_action(y) for (i, x), y in zip(leaves.items(), pieces, strict=True)}
        return tf.nest.pack_sequence_as(self.spec, [found[i] for i in sorted(found)])


def distribution_for(action_spec: Any) -> ActionDistribution:
    """Returns the distribution that fits a bounded integer or float spec, or a nest of them."""
    spec = tensor_spec.from_spec(action_spec)
    if tf.nest.is_nested(spec):
        if tf.nest.flatten(spec):
            return Composite(spec)
    elif spec.dtype.is_floating:
        return Gaussian(tensor_spec.BoundedTensorSpec.from_spec(spec))
    elif spec.dtype.is_integer and tensor_spec.is_bounded(spec):
        return Categoricals(spec)
    raise ConfigError(
        f"The action spec {action_spec} is not supported. Give a float spec, a bounded integer "
        "spec, or a nest of those."
    )

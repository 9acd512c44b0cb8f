"""Random Network Distillation (Burda et al. 2018): a frozen target, and a predictor of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
import tf_keras
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedTensor

from tfa_ext import specs
from tfa_ext.acting.frames import beside_rollout, gather_newest, newest_frame
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Executor, Metrics, dim, weighted_sums
from tfa_ext.compute.random_stream import RandomStream
from tfa_ext.exploration.coordinates import FourierFeatures
from tfa_ext.networks import encoder, rnd
from tfa_ext.networks.footprint import measure_footprint
from tfa_ext.normalization.observations import ObservationNormalizer
from tfa_ext.normalization.pixels import Pool, StandardizedPixels
from tfa_ext.optimizers.epochs import Epochs
from tfa_ext.optimizers.first_order import FirstOrder
from tfa_ext.optimizers.interface import Objective
from tfa_ext.state import State, nest_state, numbered


class Sizes(NamedTuple):
    """As the settings of `RndBonus` with these names."""

    pool: Pool | None
    feature_size: int | None
    learning_rate: float
    update_proportion: float | None


class Distillation:
    """Both networks see the newest frame of each leaf, standardised.

    Args:
        vectors: The numbers of the leaves that they see as random Fourier features instead.
        override: A user's function from observations to errors, in the place of `error`.
    """

    def __init__(
        self,
        leaves: Sequence[tf.TensorSpec],
        vectors: Sequence[int],
        sizes: Sizes,
        executor: Executor,
        override: Callable[[NestedTensor], tf.Tensor] | None,
    ) -> None:
        self._depths, self._vectors = list(map(specs.stack_depth, leaves)), vectors
        self._executor, self._override = executor, override
        self._proportion = sizes.update_proportion
        self._frames = frames = list(map(_newest_frame_spec, leaves))
        numbers = sum(frames[i].shape.num_elements() for i in vectors)
        self.fourier = FourierFeatures(numbers) if vectors else None
        pixels = StandardizedPixels(sizes.pool) if sizes.pool else None  # a new room must stand out
        spec = [
            pixels.reduced_spec(x) if pixels and specs.is_image(x) else encoder.float_spec(x)
            for x in self._others(frames)
        ]
        self.normalizer = ObservationNormalizer(spec, 5.0, pixels, self._others(frames))
        spec = [*spec, tf.TensorSpec([FourierFeatures.size])] if vectors else spec
        convolutions = () if sizes.pool else encoder.NATURE_CONVOLUTIONS
        is_deep = bool(convolutions) and encoder.has_picture(spec)
        self.feature_size = sizes.feature_size or (512 if is_deep else 64)
        self.target = rnd.Embedding(spec, convolutions, self.feature_size, 0, "target")
        self.target.trainable = False
        self.predictor = rnd.Embedding(spec, convolutions, self.feature_size, 2, "predictor")
        adam = tf_keras.optimizers.Adam(sizes.learning_rate, epsilon=1e-8)
        trained = self.predictor.trainable_weights
        self.optimizer = FirstOrder(adam, trained, "RndBonus.learning_rate")
        self.is_warm = tf.Variable(False, trainable=False, name="is_warm")
        self.random = RandomStream()
        objective = Objective(self._loss_sums)
        self._epochs = Epochs(executor, self.optimizer, objective, ["loss"], self._shuffle)
        self.cost = measure_footprint(self._embed, frames)

    def error(self, observation: NestedTensor) -> tf.Tensor:
        """`[N]`: the predictor's mean squared error on observations, or on their newest frames."""
        leaves = tf.nest.flatten(encoder.without_mask(observation))
        parts = zip(leaves, self._depths, self._frames, strict=True)
        frames = [x if d == 1 else newest_frame(x, frame.shape[-1]) for x, d, frame in parts]
        return rnd.novelty(*self._embed(frames))

    def score(self, experience: Trajectory) -> tuple[tf.Tensor, tf.Tensor]:
        """The error `[B, T]` of each transition's next observation, and the target's features."""
        return self._executor.fused(self._score, self._executor.put(experience))

    def train(
        self,
        experience: Trajectory,
        features: tf.Tensor | None,
        bonus: tf.Tensor | None,
        *passes: int,
    ) -> tf.Tensor:
        """Trains the predictor on all steps, or on those whose `bonus` is not 0. Returns its loss.

        The moments change afterwards, so that the target's `features` stay valid.
        """
        steps = self._executor.put(experience)
        loss = self._executor.fused(self._fit, steps, features, bonus, *passes)
        self.observe(experience)
        return loss

    def observe(self, experience: Trajectory) -> None:
        """Takes the next observations into the moments."""
        self._executor.fused(self._merge_moments, self._executor.put(experience))

    def state_variables(self) -> State:
        return nest_state(
            target=numbered(self.target.weights),
            predictor=numbered(self.predictor.weights),
            normalizer=self.normalizer,
            optimizer=self.optimizer,
            is_warm=self.is_warm,
            random=self.random,
            waves=self.fourier and self.fourier.scale,
        )

    def _others(self, frames: list[Any]) -> list[Any]:
        return [frame for i, frame in enumerate(frames) if i not in self._vectors]

    def _inputs(self, frames: list[tf.Tensor]) -> list[tf.Tensor]:
        inputs = self.normalizer(self._others(frames))
        if self.fourier is None:
            return inputs
        vectors = [tf.cast(frames[i], tf.float32) for i in self._vectors]
        flat = [tf.reshape(x, [-1, x.shape[1:].num_elements()]) for x in vectors]
        return [*inputs, self.fourier(tf.concat(flat, 1))]

    def _embed(self, frames: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        inputs = self._inputs(frames)
        return self.predictor(inputs), self.target(inputs)

    def _next_frames(self, rows: tf.Tensor, experience: Trajectory) -> list[tf.Tensor]:
        leaves = tf.nest.flatten(encoder.without_mask(experience.observation))
        return [gather_newest(x, rows + 1, d) for x, d in zip(leaves, self._depths, strict=True)]

    def _score(self, experience: Trajectory) -> tuple[tf.Tensor, tf.Tensor]:
        rows = self._executor.call(minibatches.flat_rows, experience.step_type)
        results = self._executor.map(self._score_chunk, rows, experience)
        with beside_rollout():
            return tf.reshape(results[:, 0], [dim(experience.step_type, 0), -1]), results[:, 1:]

    def _score_chunk(self, rows: tf.Tensor, experience: Trajectory) -> tf.Tensor:
        """`[n, 1 + D]`: the error, then the target's features."""
        frames = self._next_frames(rows, experience)
        predicted, target = self._embed(frames)
        error = rnd.novelty(predicted, target)
        if self._override:
            nest = encoder.without_mask(experience.observation)
            error = self._override(tf.nest.pack_sequence_as(nest, frames))
        return tf.concat([error[:, None], target], 1)

    def _fit(
        self,
        experience: Trajectory,
        features: tf.Tensor | None,
        bonus: tf.Tensor | None,
        *passes: int,
    ) -> tf.Tensor:
        weights = tf.cast(~experience.is_boundary(), tf.float32)
        if bonus is not None:
            weights = minibatches.with_bootstrap_column(tf.cast(bonus != 0, tf.float32))
        return self._epochs.run(*passes, experience, features, weights)["loss"]

    def _shuffle(self, step_type: tf.Tensor, count: int) -> tf.Tensor:
        replicas, seed = self._executor.replicas, self.random.next_seed()
        share = self._proportion or 32 / (dim(step_type, 0) * replicas.num_workers)
        return minibatches.shuffled_samples(step_type, seed, replicas, count, share)

    def _loss_sums(
        self,
        rows: tf.Tensor,
        experience: Trajectory,
        features: tf.Tensor | None,
        weights: tf.Tensor,
        _: Any,
    ) -> Metrics:
        inputs, row = self._inputs(self._next_frames(rows, experience)), tf.maximum(rows, 0)
        if features is None:  # an override scored the rollout
            target = self.target(inputs)
        else:
            with beside_rollout():  # features have no bootstrap column
                target = tf.gather(features, row - row // dim(experience.step_type, 1))
        loss = rnd.novelty(self.predictor(inputs), target)
        return weighted_sums({"loss": loss}, minibatches.pick_weights(weights, rows))

    def _merge_moments(self, experience: Trajectory) -> None:
        executor = self._executor
        rows = executor.call(minibatches.flat_rows, experience.step_type)
        executor.call(self.normalizer.merge, executor.sum(self._moment_sums, rows, experience))
        self.is_warm.assign(True)

    def _moment_sums(self, rows: tf.Tensor, experience: Trajectory) -> dict[str, Any]:
        weights = minibatches.pick_weights(tf.cast(~experience.is_boundary(), tf.float32), rows)
        return self.normalizer.sums(self._others(self._next_frames(rows, experience)), weights > 0)


def _newest_frame_spec(leaf: tf.TensorSpec) -> tf.TensorSpec:
    depth = specs.stack_depth(leaf)
    if depth == 1:
        return leaf
    dtype = leaf.dtype if specs.is_image(leaf) else tf.float32
    return tf.TensorSpec([*leaf.shape[:-1], leaf.shape[-1] // depth], dtype)

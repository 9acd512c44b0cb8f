"""The exploration bonus of Random Network Distillation (Burda et al. 2018)."""

import gin
import numpy as np
import tensorflow as tf
import tf_keras
from tf_agents.specs import tensor_spec
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedArray, NestedTensor, NestedTensorSpec

from tfa_ext import errors, specs
from tfa_ext.bonuses.base import Bonus, Novelty
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Executor, dim, repeat
from tfa_ext.compute.first_order import FirstOrder
from tfa_ext.compute.random_stream import RandomStream
from tfa_ext.networks import encoder, rnd
from tfa_ext.networks.footprint import measure_footprint
from tfa_ext.normalization.moments import MomentSums
from tfa_ext.normalization.observations import ObservationNormalizer
from tfa_ext.normalization.pixels import StandardizedPixels
from tfa_ext.rollout.frames import gather_newest, newest_frame, on_host
from tfa_ext.state import State, nest_state, numbered


@gin.configurable(module="tfa_ext.agents.rnd_bonus")
class RndBonus(Bonus):
    """Rewards transitions whose next observation a predictor has not yet learnt to embed.

    Any agent can use it: `build` once, then `score` and `train` on each `[B, T + 1]` trajectory.
    Row b of successive trajectories must be the same environment.

    Args:
        coefficient: The weight of the intrinsic advantage. The extrinsic one has its own.
        extrinsic_coefficient: The weight of the extrinsic advantage.
        gamma: The discount of the intrinsic return, which runs through episode ends.
        update_proportion: The share of samples that train the predictor in each epoch. None is the
            paper's min(1, 32 / environments).
        learning_rate: Of the predictor's Adam.
        feature_size: Of the embedding. None is 512 with convolutions and 64 otherwise.
        pool: For images, None takes the paper's convolutions. A number takes dense layers, on
            standardised averages of blocks of that many pixels a side, which is far cheaper.
        warm_up_steps: Random steps, over all environments, that `train_eval` takes first to warm
            the observation moments.
    """

    title = "RND bonus"

    def __init__(
        self,
        *,
        coefficient: float = 1.0,
        extrinsic_coefficient: float = 2.0,
        gamma: float = 0.99,
        update_proportion: float | None = None,
        learning_rate: float = 1e-4,
        feature_size: int | None = None,
        pool: int | None = None,
        warm_up_steps: int = 2048,
    ) -> None:
        super().__init__(
            coefficient=coefficient,
            extrinsic_coefficient=extrinsic_coefficient,
            gamma=gamma,
            warm_up_steps=warm_up_steps,
        )
        self._rate = errors.check_float("RndBonus.learning_rate", learning_rate, low_open=True)
        if update_proportion is not None:
            errors.check_float("RndBonus.update_proportion", update_proportion, 0, 1, low_open=True)
        if feature_size is not None:
            feature_size = errors.check_int("RndBonus.feature_size", feature_size)
        self._pixels = None
        if pool is not None:
            pool = errors.check_int("RndBonus.pool", pool)
            self._pixels = StandardizedPixels(pool, None, scenes=1)  # a new background is novel
        self._proportion, self._feature_size = update_proportion, feature_size

    def build(self, observation_spec: NestedTensorSpec, executor: Executor | None = None) -> None:
        """Creates every variable."""
        if hasattr(self, "target"):
            raise errors.ConfigError("This RndBonus is already in use. Give each agent its own.")
        self._attach(executor)
        leaves = tf.nest.flatten(encoder.without_mask(tensor_spec.from_spec(observation_spec)))
        self._depths = tuple(specs.stack_depth(leaf) for leaf in leaves)
        pixels = self._pixels
        frames = [_newest_frame_spec(leaf) for leaf in leaves]
        spec = [
            pixels.reduced_spec(x) if pixels and specs.is_image(x) else encoder.float_spec(x)
            for x in frames
        ]
        convolutions = () if pixels else encoder.NATURE_CONVOLUTIONS
        is_deep = bool(convolutions) and encoder.has_picture(spec)
        self.feature_size = self._feature_size or (512 if is_deep else 64)
        self.target = rnd.Embedding(spec, convolutions, self.feature_size, 0, "target")
        self.target.trainable = False
        self.predictor = rnd.Embedding(spec, convolutions, self.feature_size, 2, "predictor")
        self.normalizer = ObservationNormalizer(spec, 5.0, pixels, frames)
        adam = tf_keras.optimizers.Adam(self._rate, epsilon=1e-8)
        self.optimizer = FirstOrder(
            adam, self.predictor.trainable_weights, "RndBonus.learning_rate"
        )
        self._footprint = measure_footprint(self._embed_both, frames)
        self._is_warm = tf.Variable(False, trainable=False, name="is_warm")
        self._random = RandomStream()

    def warm_up(self, experience: Trajectory) -> None:
        """Merges the next observations into the moments that standardise them."""
        self._executor.fused(self._merge_moments, experience)

    def score(self, experience: Trajectory, learn: bool = True) -> Novelty:
        """Computes the bonus, and divides it by the running deviation of its discounted sum.

        With `learn` off, no variable changes.
        """
        self._prepare(experience, learn)
        if (type(self).novelty_of, type(self).visit) != (RndBonus.novelty_of, RndBonus.visit):
            return super().score(experience, learn)
        return self._note(self._executor.fused(self._score, experience, learn))

    def train(
        self,
        experience: Trajectory,
        novelty: Novelty,
        num_epochs: int = 1,
        num_minibatches: int = 1,
    ) -> tf.Tensor:
        """Trains the predictor, then merges the observation moments. Returns its mean loss.

        The moments change last so that the target features in `novelty` stay valid.
        """
        features = novelty.target_features
        loss = self._executor.fused(self._fit, experience, features, num_epochs, num_minibatches)
        self.warm_up(experience)
        return loss

    def visit(self, observation: NestedArray, memory: np.ndarray | None) -> tf.Tensor:
        return self.novelty_of(observation)

    def memory(self, num_envs: int, length: int) -> int:
        features = 4 * self.feature_size * num_envs * (length + 1)
        return 3 * features + super().memory(num_envs, length)  # they are joined from chunks

    def novelty_of(self, observation: NestedTensor) -> tf.Tensor:
        """The raw bonus `[N]` for arriving at each of a batch of observations."""
        leaves = tf.nest.flatten(encoder.without_mask(observation))
        frames = [newest_frame(x, depth) for x, depth in zip(leaves, self._depths, strict=True)]
        return rnd.novelty(*self._embed_both(frames))

    def _gin_name(self) -> str:
        return "RndBonus"

    def _derived_state(self) -> list[tf.Variable]:
        return list(self.optimizer.variables)

    def _learned_variables(self) -> list[tf.Variable]:
        return self.predictor.trainable_weights

    def _raise_if_failing(self) -> None:
        self.optimizer.raise_if_failing()

    def _listed_state(self) -> State:
        return nest_state(
            target=numbered(self.target.weights),
            predictor=numbered(self.predictor.weights),
            normalizer=self.normalizer,
            scaler=self.scaler,
            optimizer=self.optimizer,
            is_warm=self._is_warm,
            random=self._random.state,
        )

    def _prepare(self, experience: Trajectory, learn: bool) -> None:
        if learn:
            self._fit_scale(experience)
            tf.cond(self._is_warm, lambda: None, lambda: self.warm_up(experience))

    def _score(self, experience: Trajectory, learn: bool) -> tuple[tf.Tensor, ...]:
        rows = self._executor.call(minibatches.flat_rows, experience.step_type)
        results = self._executor.map(self._score_chunk, rows, experience)
        with on_host():
            raw, features = results[:, 0], results[:, 1:]
        return *self._scale_when_fitted(experience, raw, learn), features

    def _fit(
        self, experience: Trajectory, features: tf.Tensor | None, num_epochs: int, count: int
    ) -> tf.Tensor:
        executor = self._executor

        def epoch(_: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
            batches = executor.call(self._shuffle, experience.step_type, count)

            def minibatch(i: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
                sums = executor.sum(self._gradients, batches[i], experience, features)
                return total + executor.call(self._apply, *sums, use_xla=self.optimizer.suits_xla)

            return repeat(count, minibatch, total)

        total = repeat(num_epochs, epoch, tf.zeros([2]))
        return tf.math.divide_no_nan(total[0], total[1])

    def _merge_moments(self, experience: Trajectory) -> None:
        rows = self._executor.call(minibatches.flat_rows, experience.step_type)
        self._executor.call(self._merge, self._executor.sum(self._moment_sums, rows, experience))

    def _next_frames(self, rows: tf.Tensor, experience: Trajectory) -> list[tf.Tensor]:
        leaves = tf.nest.flatten(encoder.without_mask(experience.observation))
        return [gather_newest(x, rows + 1, d) for x, d in zip(leaves, self._depths, strict=True)]

    def _weights(self, rows: tf.Tensor, experience: Trajectory) -> tf.Tensor:
        return minibatches.pick_weights(tf.cast(~experience.is_boundary(), tf.float32), rows)

    def _moment_sums(self, rows: tf.Tensor, experience: Trajectory) -> dict[str, MomentSums]:
        frames = self._next_frames(rows, experience)
        return self.normalizer.sums(frames, self._weights(rows, experience) > 0)

    def _merge(self, sums: dict[str, MomentSums]) -> None:
        self.normalizer.merge(sums)
        self._is_warm.assign(True)

    def _embed_both(self, frames: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        inputs = self.normalizer(frames)
        return self.predictor(inputs), self.target(inputs)

    def _score_chunk(self, rows: tf.Tensor, experience: Trajectory) -> tf.Tensor:
        """`[n, 1 + D]`: the bonus, then the target's features."""
        predicted, target = self._embed_both(self._next_frames(rows, experience))
        return tf.concat([rnd.novelty(predicted, target)[:, None], target], 1)

    def _shuffle(self, step_type: tf.Tensor, count: int) -> tf.Tensor:
        replicas, proportion = self._executor.replicas, self._proportion
        if proportion is None:
            proportion = 32 / (dim(step_type, 0) * replicas.num_workers)
        seed = self._random.next_seed()
        return minibatches.shuffled_samples(step_type, seed, replicas, count, proportion)

    def _gradients(
        self, rows: tf.Tensor, experience: Trajectory, features: tf.Tensor | None
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        inputs = self.normalizer(self._next_frames(rows, experience))
        weights = self._weights(rows, experience)
        row = tf.maximum(rows, 0)
        if features is None:  # an override scored the rollout
            target = self.target(inputs)
        else:
            with on_host():  # features have no bootstrap column
                target = tf.gather(features, row - row // dim(experience.step_type, 1))
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weights * rnd.novelty(self.predictor(inputs), target))
        gradients = tape.gradient(loss, self.predictor.trainable_weights)
        return gradients, tf.stack([loss, tf.reduce_sum(weights)])

    def _apply(self, gradients: list[tf.Tensor], loss_and_count: tf.Tensor) -> tf.Tensor:
        means = [gradient / tf.maximum(1.0, loss_and_count[1]) for gradient in gradients]
        self.optimizer.apply_gradients(zip(means, self.predictor.trainable_weights, strict=True))
        return loss_and_count


def _newest_frame_spec(leaf: tf.TensorSpec) -> tf.TensorSpec:
    depth = specs.stack_depth(leaf)
    if depth == 1:
        return leaf
    dtype = leaf.dtype if specs.is_image(leaf) else tf.float32
    return tf.TensorSpec([*leaf.shape[:-1], leaf.shape[-1] // depth], dtype)

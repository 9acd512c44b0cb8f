"""The exploration bonus of Random Network Distillation (Burda et al. 2018)."""

from typing import Any, NamedTuple

import gin
import tensorflow as tf
import tf_keras
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import trajectory

from tfa_ext import errors, specs
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Executor, dim, repeat
from tfa_ext.compute.first_order import FirstOrder
from tfa_ext.compute.random_stream import RandomStream
from tfa_ext.compute.replicas import Replicas
from tfa_ext.networks import encoder, rnd
from tfa_ext.networks.footprint import Footprint, measure_footprint
from tfa_ext.normalization.observations import ObservationNormalizer
from tfa_ext.normalization.returns import ReturnScaler
from tfa_ext.rollout.frames import gather_newest, newest_frame
from tfa_ext.state import nest_state, numbered


class Novelty(NamedTuple):
    """The bonus of each of a rollout's `[B, T]` transitions. Boundary rows get zero."""

    raw: tf.Tensor
    scaled: tf.Tensor
    target_features: tf.Tensor  # [B × T, D], kept so that the target runs once per rollout


@gin.configurable(module="tfa_ext.agents.rnd_bonus")
class RndBonus(tf.Module):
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
        feature_size: Of the embedding. None is 512 for images and 64 otherwise.
        warm_up_steps: Random steps, over all environments, that `train_eval` takes first to warm
            the observation moments.
    """

    def __init__(
        self,
        *,
        coefficient: float = 1.0,
        extrinsic_coefficient: float = 2.0,
        gamma: float = 0.99,
        update_proportion: float | None = None,
        learning_rate: float = 1e-4,
        feature_size: int | None = None,
        warm_up_steps: int = 2048,
    ) -> None:
        super().__init__(name="rnd_bonus")
        self.coefficient = errors.check_float("RndBonus.coefficient", coefficient)
        self.extrinsic_coefficient = errors.check_float(
            "RndBonus.extrinsic_coefficient", extrinsic_coefficient
        )
        self.gamma = errors.check_float("RndBonus.gamma", gamma, 0, 1, high_open=True)
        self.warm_up_steps = errors.check_int("RndBonus.warm_up_steps", warm_up_steps, 0)
        self._rate = errors.check_float("RndBonus.learning_rate", learning_rate, low_open=True)
        if update_proportion is not None:
            errors.check_float("RndBonus.update_proportion", update_proportion, 0, 1, low_open=True)
        if feature_size is not None:
            feature_size = errors.check_int("RndBonus.feature_size", feature_size)
        self._proportion, self._feature_size = update_proportion, feature_size

    def build(self, observation_spec: Any, executor: Executor | None = None) -> None:
        """Creates every variable. Our agents call it, and share their `executor`."""
        if hasattr(self, "target"):
            raise errors.ConfigError("This RndBonus is already in use. Give each agent its own.")
        leaves = tf.nest.flatten(encoder.without_mask(tensor_spec.from_spec(observation_spec)))
        self._depths = tuple(specs.stack_depth(leaf) for leaf in leaves)
        spec = [_newest_frame_spec(leaf) for leaf in leaves]
        self.feature_size = self._feature_size or (512 if encoder.has_picture(spec) else 64)
        self.target = rnd.Embedding(spec, self.feature_size, 0, "target")
        self.target.trainable = False
        self.predictor = rnd.Embedding(spec, self.feature_size, 2, "predictor")
        self.normalizer = ObservationNormalizer(spec, limit=5.0)
        self.scaler = ReturnScaler(self.gamma)
        adam = tf_keras.optimizers.Adam(self._rate, epsilon=1e-8)
        self.optimizer = FirstOrder(
            adam, self.predictor.trainable_weights, "RndBonus.learning_rate"
        )
        self.footprint: Footprint = measure_footprint(self._embed_both, spec)
        self._is_warm = tf.Variable(False, trainable=False, name="is_warm")
        self._random = RandomStream()
        self._executor = executor or Executor(256, Replicas())

    def warm_up(self, experience: trajectory.Trajectory) -> None:
        """Merges the next observations into the moments that standardise them."""
        rows = self._executor.call(minibatches.flat_rows, experience.step_type)
        self._executor.call(self._merge, self._executor.sum(self._moment_sums, rows, experience))

    def make_ready(self, experience: trajectory.Trajectory) -> None:
        """Fits the state to the batch, and warms the moments if nothing has yet."""
        self.scaler.resize(dim(experience.step_type, 0) * self._executor.replicas.num_workers)
        tf.cond(self._is_warm, lambda: None, lambda: self.warm_up(experience))

    def score(self, experience: trajectory.Trajectory, learn: bool = True) -> Novelty:
        """Computes the bonus, and divides it by the running deviation of its discounted sum.

        With `learn` off, no variable changes.
        """
        if learn:
            self.make_ready(experience)
        return self.score_when_ready(experience, learn)

    def score_when_ready(self, experience: trajectory.Trajectory, learn: bool) -> Novelty:
        """The part of `score` that XLA can compile."""
        rows = self._executor.call(minibatches.flat_rows, experience.step_type)
        results = self._executor.map(self._score_chunk, rows, experience)
        raw, is_real_step = self._executor.call(self._raw_bonus, experience, results)
        if learn:
            everyones = map(self._executor.replicas.join_workers, (raw, is_real_step))
            self._executor.call(self.scaler.update, *everyones, False)
        return Novelty(raw, self._executor.call(self.scaler.scale, raw), results[:, 1:])

    def train(
        self,
        experience: trajectory.Trajectory,
        novelty: Novelty,
        num_epochs: int = 1,
        num_minibatches: int = 1,
    ) -> tf.Tensor:
        """Trains the predictor, then merges the observation moments. Returns its mean loss.

        The moments change last so that the target features in `novelty` stay valid.
        """
        executor = self._executor

        def epoch(_: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
            batches = executor.call(self._shuffle, experience.step_type, num_minibatches)

            def minibatch(i: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
                sums = executor.sum(
                    self._gradients, batches[i], experience, novelty.target_features
                )
                return total + executor.call(self._apply, *sums, use_xla=self.optimizer.suits_xla)

            return repeat(num_minibatches, minibatch, total)

        total = repeat(num_epochs, epoch, tf.zeros([2]))
        self.warm_up(experience)
        return tf.math.divide_no_nan(total[0], total[1])

    def novelty_of(self, observation: Any) -> tf.Tensor:
        """The raw bonus `[N]` for arriving at each of a batch of observations."""
        leaves = tf.nest.flatten(encoder.without_mask(observation))
        frames = [newest_frame(x, depth) for x, depth in zip(leaves, self._depths, strict=True)]
        return rnd.novelty(*self._embed_both(frames))

    def state_variables(self) -> dict[str, tf.Variable]:
        return nest_state(
            target=numbered(self.target.weights),
            predictor=numbered(self.predictor.weights),
            normalizer=self.normalizer,
            scaler=self.scaler,
            optimizer=self.optimizer,
            is_warm=self._is_warm,
            random=self._random.state,
        )

    def _next_frames(self, rows: tf.Tensor, experience: trajectory.Trajectory) -> list[tf.Tensor]:
        leaves = tf.nest.flatten(encoder.without_mask(experience.observation))
        return [gather_newest(x, rows + 1, d) for x, d in zip(leaves, self._depths, strict=True)]

    def _weights(self, rows: tf.Tensor, experience: trajectory.Trajectory) -> tf.Tensor:
        return minibatches.pick_weights(tf.cast(~experience.is_boundary(), tf.float32), rows)

    def _moment_sums(self, rows: tf.Tensor, experience: trajectory.Trajectory) -> Any:
        frames = self._next_frames(rows, experience)
        return self.normalizer.sums(frames, self._weights(rows, experience) > 0)

    def _merge(self, sums: Any) -> None:
        self.normalizer.merge(sums)
        self._is_warm.assign(True)

    def _embed_both(self, frames: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        inputs = self.normalizer(frames)
        return self.predictor(inputs), self.target(inputs)

    def _score_chunk(self, rows: tf.Tensor, experience: trajectory.Trajectory) -> tf.Tensor:
        """`[n, 1 + D]`: the bonus, then the target's features."""
        predicted, target = self._embed_both(self._next_frames(rows, experience))
        return tf.concat([rnd.novelty(predicted, target)[:, None], target], 1)

    def _raw_bonus(self, experience: trajectory.Trajectory, results: tf.Tensor) -> Any:
        is_real_step = ~experience.is_boundary()[:, :-1]
        raw = tf.reshape(results[:, 0], tf.shape(is_real_step))
        return tf.where(is_real_step, raw, 0.0), is_real_step

    def _shuffle(self, step_type: tf.Tensor, count: int) -> tf.Tensor:
        replicas, proportion = self._executor.replicas, self._proportion
        if proportion is None:
            proportion = 32 / (dim(step_type, 0) * replicas.num_workers)
        seed = self._random.next_seed()
        return minibatches.shuffled_samples(step_type, seed, replicas, count, proportion)

    def _gradients(
        self, rows: tf.Tensor, experience: trajectory.Trajectory, target_features: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        inputs = self.normalizer(self._next_frames(rows, experience))
        weights = self._weights(rows, experience)
        row = tf.maximum(rows, 0)
        with tf.device("CPU:0"):  # features have no bootstrap column
            target = tf.gather(target_features, row - row // dim(experience.step_type, 1))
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
        return encoder.float_spec(leaf)
    return tf.TensorSpec([*leaf.shape[:-1], leaf.shape[-1] // depth], tf.float32)

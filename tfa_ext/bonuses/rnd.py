"""The exploration bonus of Random Network Distillation (Burda et al. 2018)."""

import dataclasses
import functools
import types
from typing import Annotated, Any

import tensorflow as tf
import tf_keras
from tf_agents.specs import tensor_spec
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedTensor, NestedTensorSpec

from tfa_ext import errors, specs
from tfa_ext.bonuses.base import Bonus, BonusSettings
from tfa_ext.bonuses.runner import Novelty
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Metrics, dim, weighted_sums
from tfa_ext.compute.random_stream import RandomStream
from tfa_ext.keywords import Count, Positive, configurable
from tfa_ext.networks import encoder, rnd
from tfa_ext.networks.footprint import measure_footprint
from tfa_ext.normalization.observations import ObservationNormalizer
from tfa_ext.normalization.pixels import StandardizedPixels
from tfa_ext.optimizers.epochs import Epochs
from tfa_ext.optimizers.first_order import FirstOrder
from tfa_ext.optimizers.interface import Objective
from tfa_ext.rollout.frames import gather_newest, on_host
from tfa_ext.state import numbered

_Proportion = Annotated[float, functools.partial(errors.check_float, high=1, low_open=True)]


@dataclasses.dataclass(kw_only=True)
class RndSettings(BonusSettings):
    owner = "RndBonus"
    update_proportion: _Proportion | None = None
    learning_rate: Positive = 1e-4
    feature_size: Count | None = None
    pool: Count | None = None


@configurable(RndSettings)
class RndBonus(Bonus):
    """Rewards transitions whose next observation a predictor has not yet learnt to embed.

    Any agent can use it: `build` once, then `score` and `train` on each `[B, T + 1]` trajectory.
    docs/configuration.md explains the keywords.
    """

    title = "RND bonus"
    _Settings = RndSettings

    def __init__(self, *, warm_up_steps: int = 2048, **keywords: Any) -> None:
        super().__init__(warm_up_steps=warm_up_steps, **keywords)

    def build(self, observation_spec: NestedTensorSpec) -> None:
        if hasattr(self, "target"):
            raise errors.ConfigError("This RndBonus is already in use. Give each agent its own.")
        settings, runner = self._settings, self._runner
        leaves = tf.nest.flatten(encoder.without_mask(tensor_spec.from_spec(observation_spec)))
        self._depths = tuple(specs.stack_depth(leaf) for leaf in leaves)
        frames = [_newest_frame_spec(leaf) for leaf in leaves]
        self._widths = tuple(frame.shape[-1] if frame.shape.rank else 1 for frame in frames)
        # With one scene, since a new background is novel.
        pixels = StandardizedPixels(settings.pool, None, scenes=1) if settings.pool else None
        spec = [
            pixels.reduced_spec(x) if pixels and specs.is_image(x) else encoder.float_spec(x)
            for x in frames
        ]
        convolutions = () if pixels else encoder.NATURE_CONVOLUTIONS
        is_deep = bool(convolutions) and encoder.has_picture(spec)
        self.feature_size = settings.feature_size or (512 if is_deep else 64)
        self.target = rnd.Embedding(spec, convolutions, self.feature_size, 0, "target")
        self.target.trainable = False
        self.predictor = rnd.Embedding(spec, convolutions, self.feature_size, 2, "predictor")
        self.normalizer = ObservationNormalizer(spec, 5.0, pixels, frames)
        adam, trained = (
            tf_keras.optimizers.Adam(settings.learning_rate, epsilon=1e-8),
            self.predictor,
        )
        self.optimizer = FirstOrder(adam, trained.trainable_weights, "RndBonus.learning_rate")
        self._is_warm = tf.Variable(False, trainable=False, name="is_warm")
        self._random = RandomStream()
        objective = Objective(self._loss_sums)
        self._epochs = Epochs(runner.executor, self.optimizer, objective, ["loss"], self._shuffle)
        self._scoring = types.SimpleNamespace(frames=(), embedded=None)
        runner.costs.append(measure_footprint(self._embed, frames))
        runner.optimizers.append(self.optimizer)
        runner.saved |= {
            "target": numbered(self.target.weights),
            "predictor": numbered(self.predictor.weights),
            "normalizer": self.normalizer,
            "optimizer": self.optimizer,
            "is_warm": self._is_warm,
            "random": self._random,
        }

    def warm_up(self, experience: Trajectory) -> None:
        """Merges the next observations into the moments that standardise them."""
        self._runner.executor.fused(self._merge_moments, experience)

    def score(self, experience: Trajectory, learn: bool = True) -> Novelty:
        """The bonus, raw and scaled. With `learn` off, no variable changes."""
        self._warm_at_first(experience, learn)
        raw, features = self._runner.executor.fused(self._errors, experience)
        return self._runner.novelty(experience, raw, learn)._replace(target_features=features)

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
        given = (novelty.target_features, num_epochs, num_minibatches)
        loss = self._runner.executor.fused(self._fit, experience, *given)
        self.warm_up(experience)
        return loss

    def memory(self, num_envs: int, length: int) -> int:
        features = 4 * self.feature_size * num_envs * (length + 1)
        return 3 * features + super().memory(num_envs, length)  # they are joined from chunks

    def novelty_of(self, observation: NestedTensor) -> tf.Tensor:
        """The raw bonus `[N]` for arriving at a batch of observations, or their newest frames."""
        leaves = tf.nest.flatten(encoder.without_mask(observation))
        if list(map(id, leaves)) == list(
            map(id, self._scoring.frames)
        ):  # they are embedded already
            return rnd.novelty(*self._scoring.embedded)
        parts = zip(leaves, self._depths, self._widths, strict=True)
        frames = [x[..., -width:] if depth > 1 else x for x, depth, width in parts]
        return rnd.novelty(*self._embed(frames))

    def _warm_at_first(self, experience: Trajectory, learn: bool) -> None:
        if learn:
            tf.cond(self._is_warm, lambda: None, lambda: self.warm_up(experience))

    def _embed(self, frames: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        inputs = self.normalizer(frames)
        return self.predictor(inputs), self.target(inputs)

    def _next_frames(self, rows: tf.Tensor, experience: Trajectory) -> list[tf.Tensor]:
        leaves = tf.nest.flatten(encoder.without_mask(experience.observation))
        return [gather_newest(x, rows + 1, d) for x, d in zip(leaves, self._depths, strict=True)]

    def _errors(self, experience: Trajectory) -> tuple[tf.Tensor, tf.Tensor]:
        rows = self._runner.executor.call(minibatches.flat_rows, experience.step_type)
        results = self._runner.executor.map(self._score_chunk, rows, experience)
        with on_host():
            return tf.reshape(results[:, 0], [dim(experience.step_type, 0), -1]), results[:, 1:]

    def _score_chunk(self, rows: tf.Tensor, experience: Trajectory) -> tf.Tensor:
        """`[n, 1 + D]`: the bonus, then the target's features."""
        self._scoring.frames = frames = self._next_frames(rows, experience)
        self._scoring.embedded = embedded = self._embed(frames)
        observation = tf.nest.pack_sequence_as(encoder.without_mask(experience.observation), frames)
        return tf.concat([self.novelty_of(observation)[:, None], embedded[1]], 1)

    def _fit(self, experience: Trajectory, features: tf.Tensor | None, *passes: int) -> tf.Tensor:
        return self._epochs.run(*passes, experience, features)["loss"]

    def _shuffle(self, step_type: tf.Tensor, count: int) -> tf.Tensor:
        replicas, share = self._runner.executor.replicas, self._settings.update_proportion
        share = share or 32 / (dim(step_type, 0) * replicas.num_workers)
        return minibatches.shuffled_samples(
            step_type, self._random.next_seed(), replicas, count, share
        )

    def _loss_sums(
        self, rows: tf.Tensor, experience: Trajectory, features: tf.Tensor | None, _: Any
    ) -> Metrics:
        inputs, row = self.normalizer(self._next_frames(rows, experience)), tf.maximum(rows, 0)
        if features is None:  # an override scored the rollout
            target = self.target(inputs)
        else:
            with on_host():  # features have no bootstrap column
                target = tf.gather(features, row - row // dim(experience.step_type, 1))
        loss = rnd.novelty(self.predictor(inputs), target)
        return weighted_sums({"loss": loss}, _real_steps(rows, experience))

    def _merge_moments(self, experience: Trajectory) -> None:
        executor = self._runner.executor
        rows = executor.call(minibatches.flat_rows, experience.step_type)
        executor.call(self.normalizer.merge, executor.sum(self._moment_sums, rows, experience))
        self._is_warm.assign(True)

    def _moment_sums(self, rows: tf.Tensor, experience: Trajectory) -> dict[str, Any]:
        frames = self._next_frames(rows, experience)
        return self.normalizer.sums(frames, _real_steps(rows, experience) > 0)


def _real_steps(rows: tf.Tensor, experience: Trajectory) -> tf.Tensor:
    return minibatches.pick_weights(tf.cast(~experience.is_boundary(), tf.float32), rows)


def _newest_frame_spec(leaf: tf.TensorSpec) -> tf.TensorSpec:
    depth = specs.stack_depth(leaf)
    if depth == 1:
        return leaf
    dtype = leaf.dtype if specs.is_image(leaf) else tf.float32
    return tf.TensorSpec([*leaf.shape[:-1], leaf.shape[-1] // depth], dtype)

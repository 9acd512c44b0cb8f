"""The exploration bonus of Random Network Distillation (Burda et al. 2018)."""

import dataclasses
import functools
import types
from typing import Annotated, Any, Literal

import numpy as np
import tensorflow as tf
import tf_keras
from tf_agents.specs import tensor_spec
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedTensor, NestedTensorSpec

from tfa_ext import errors
from tfa_ext.bonuses.base import Bonus, BonusSettings
from tfa_ext.bonuses.rarity import Rarity
from tfa_ext.bonuses.rnd_inputs import RndInputs
from tfa_ext.bonuses.runner import Novelty
from tfa_ext.bonuses.search import Search
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Metrics, dim, in_python, weighted_sums
from tfa_ext.compute.random_stream import RandomStream
from tfa_ext.configuration import unused
from tfa_ext.keywords import Count, Positive, Switch, Weight, configurable
from tfa_ext.kfac.choice import kfac_for_part
from tfa_ext.networks import encoder, rnd
from tfa_ext.networks.footprint import measure_footprint
from tfa_ext.normalization.pixels import Pool
from tfa_ext.optimizers.epochs import Epochs
from tfa_ext.optimizers.first_order import FirstOrder
from tfa_ext.optimizers.interface import Objective
from tfa_ext.rollout.frames import on_host
from tfa_ext.state import TrackedArrays, nest_state, numbered

_Proportion = Annotated[float, functools.partial(errors.check_float, high=1, low_open=True)]
_PASSES = (2, 4)  # the predictor's epochs and minibatches on new parts, whatever the agent's are


@dataclasses.dataclass(kw_only=True)
class RndSettings(BonusSettings):
    owner = "RndBonus"
    update_proportion: _Proportion | None = None
    learning_rate: Positive = 1e-4
    optimizer: Literal["adam", "kfac"] = "adam"
    feature_size: Count | None = None
    pool: Pool | None = None
    new_parts: Switch = False
    power: Positive = 0.5
    scale_memory: Count | None = None
    breadth: Weight = 0.0
    yields_at: Positive | None = None


@configurable(RndSettings)
class RndBonus(Bonus):
    """Rewards transitions whose next observation a predictor has not yet learnt to embed.

    Any agent can use it: `build` once, then `score` and `train` on each `[B, T + 1]` trajectory.
    docs/configuration.md explains the keywords.
    """

    title = "RND bonus"
    _Settings = RndSettings

    def __init__(
        self, *, episodic: bool | None = None, warm_up_steps: int = 2048, **keywords: Any
    ) -> None:
        if episodic is None:
            episodic = RndSettings(**keywords).new_parts
        super().__init__(episodic=episodic, warm_up_steps=warm_up_steps, **keywords)
        settings = self._settings
        if not settings.new_parts:
            unused.declare("only RndBonus.new_parts weighs parts", "RndBonus.power")
        self.variant = " (on new parts)" if settings.new_parts else " (as in the paper)"
        self.yields_at, self.breadth = settings.yields_at, settings.breadth
        self.scale_memory = settings.scale_memory

    def build(self, observation_spec: NestedTensorSpec) -> None:
        if hasattr(self, "target"):
            raise errors.ConfigError("This RndBonus is already in use. Give each agent its own.")
        settings, runner = self._settings, self._runner
        leaves = tf.nest.flatten(encoder.without_mask(tensor_spec.from_spec(observation_spec)))
        self._rarity = rarity = Rarity(leaves, runner.executor.replicas, settings.power)
        self._search = Search(runner.executor.replicas) if settings.new_parts else None
        self.task_weight = self._search.weight if self._search else 1.0
        vectors = rarity.parts.vectors if settings.new_parts else ()
        self._inputs = inputs = RndInputs(leaves, settings.pool, vectors)
        spec, self.normalizer, self._waves = inputs.spec, inputs.normalizer, inputs.waves
        convolutions = () if settings.pool else encoder.NATURE_CONVOLUTIONS
        is_deep = bool(convolutions) and encoder.has_picture(spec)
        self.feature_size = settings.feature_size or (512 if is_deep else 64)
        self.target = rnd.Embedding(spec, convolutions, self.feature_size, 0, "target")
        self.target.trainable = False
        self.predictor = rnd.Embedding(spec, convolutions, self.feature_size, 2, "predictor")
        self.optimizer: Any
        if settings.optimizer == "kfac":
            self.optimizer = kfac_for_part(self.predictor, settings.learning_rate, input_spec=spec)
        else:
            adam = tf_keras.optimizers.Adam(settings.learning_rate, epsilon=1e-8)
            trained = self.predictor.trainable_weights
            self.optimizer = FirstOrder(adam, trained, "RndBonus.learning_rate")
        self._is_warm = tf.Variable(False, trainable=False, name="is_warm")
        self._random = RandomStream()
        objective = Objective(self._loss_sums)
        self._epochs = Epochs(runner.executor, self.optimizer, objective, ["loss"], self._shuffle)
        self._scoring = types.SimpleNamespace(frames=(), embedded=None)
        runner.costs.append(measure_footprint(self._embed, inputs.frames))
        runner.optimizers.append(self.optimizer)
        runner.saved |= {
            "target": numbered(self.target.weights),
            "predictor": numbered(self.predictor.weights),
            "normalizer": self.normalizer,
            "optimizer": self.optimizer,
            "is_warm": self._is_warm,
            "random": self._random,
            "rarity": rarity,
            "search": self._search,
            "waves": self._waves and self._waves.scale,
        }
        if settings.new_parts:  # where a `Checkpointer` finds them
            held = nest_state(rarity=rarity, search=self._search)
            variables = [x for x in held.values() if isinstance(x, tf.Variable)]
            self._tracked_rarity = (TrackedArrays(held), *variables)

    def warm_up(self, experience: Trajectory) -> None:
        """Takes the next observations into the moments and the bins that they are measured by."""
        self._runner.executor.fused(self._merge_moments, experience)
        if tf.executing_eagerly():  # under a graph, the first rollout that is scored sets the bins
            self._calibrate(experience)

    def score(self, experience: Trajectory, learn: bool = True) -> Novelty:
        """The bonus, raw and scaled. With `learn` off, no variable changes."""
        self._warm_at_first(experience, learn)
        weights = self._weights(experience, learn)
        raw, features = self._runner.executor.fused(self._errors, experience)
        if self._settings.new_parts:
            raw = weights * tf.sqrt(raw)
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
        paid, passes = None, (num_epochs, num_minibatches)
        if self._settings.new_parts:
            paid, passes = novelty.raw, _PASSES
        executor = self._runner.executor
        self._epochs.prepare()
        loss = executor.fused(self._fit, experience, novelty.target_features, paid, *passes)
        executor.fused(self._merge_moments, experience)
        return loss

    def metrics(self) -> dict[str, float]:
        return {"coverage": self._rarity.coverage} | self._rarity.parts.metrics()

    def memory(self, num_envs: int, length: int) -> int:
        features = 3 * 4 * self.feature_size * num_envs * (length + 1)  # joined from chunks
        return (
            features
            + self._rarity.working_bytes(num_envs, length)
            + super().memory(num_envs, length)
        )

    def novelty_of(self, observation: NestedTensor) -> tf.Tensor:
        """The raw bonus `[N]` for arriving at a batch of observations, or their newest frames."""
        leaves = tf.nest.flatten(encoder.without_mask(observation))
        are_embedded = list(map(id, leaves)) == list(map(id, self._scoring.frames))
        if are_embedded:
            return rnd.novelty(*self._scoring.embedded)
        return rnd.novelty(*self._embed(self._inputs.newest(leaves)))

    @property
    def _needs_whole_episodes(self) -> bool:
        return self.episodic or self._settings.new_parts

    def _warm_at_first(self, experience: Trajectory, learn: bool) -> None:
        if learn:
            tf.cond(self._is_warm, lambda: None, lambda: self.warm_up(experience))

    def _calibrate(self, rollout: Trajectory) -> None:
        self._rarity.calibrate(rollout)
        if self._waves and self._rarity.parts.coordinates:
            self._waves.follow(self._rarity.parts.coordinates)

    def _weights(self, experience: Trajectory, learn: bool) -> tf.Tensor | None:
        """The paper's bonus counts parts only for its coverage, and so stays a plain graph."""

        def weigh(rollout: Trajectory) -> list[np.ndarray]:
            coordinates = self._rarity.parts.coordinates
            if learn and coordinates and not coordinates.has_data:
                self._calibrate(rollout)
            memory = self._runner.memory(len(rollout.step_type), learn, self._rarity.blank)
            weights = self._rarity.weigh(rollout, memory, learn)
            if learn and self._search:
                self._search.follow(rollout, self._rarity.coverage)
            return [weights]

        if not (self._settings.new_parts or (learn and tf.executing_eagerly())):
            return None
        returned = tf.TensorSpec(experience.step_type[:, :-1].shape)
        weights = in_python(weigh, [experience._replace(policy_info=())], [returned])[0]
        if self._search and not tf.executing_eagerly():
            # A graph cannot see what Python assigns, so its later reads are made to wait.
            with tf.control_dependencies([weights]):
                for variable in (
                    self._search.weight,
                    *([self._waves.scale] if self._waves else ()),
                ):
                    variable.assign(variable.read_value())
        return weights

    def _embed(self, frames: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        inputs = self._inputs(frames)
        return self.predictor(inputs), self.target(inputs)

    def _errors(self, experience: Trajectory) -> tuple[tf.Tensor, tf.Tensor]:
        rows = self._runner.executor.call(minibatches.flat_rows, experience.step_type)
        results = self._runner.executor.map(self._score_chunk, rows, experience)
        with on_host():
            return tf.reshape(results[:, 0], [dim(experience.step_type, 0), -1]), results[:, 1:]

    def _score_chunk(self, rows: tf.Tensor, experience: Trajectory) -> tf.Tensor:
        """`[n, 1 + D]`: the bonus, then the target's features."""
        self._scoring.frames = frames = self._inputs.next_frames(rows, experience)
        self._scoring.embedded = embedded = self._embed(frames)
        observation = tf.nest.pack_sequence_as(encoder.without_mask(experience.observation), frames)
        return tf.concat([self.novelty_of(observation)[:, None], embedded[1]], 1)

    def _fit(
        self,
        experience: Trajectory,
        features: tf.Tensor | None,
        paid: tf.Tensor | None,
        *passes: int,
    ) -> tf.Tensor:
        weights = tf.cast(~experience.is_boundary(), tf.float32)
        if paid is not None:
            weights = minibatches.with_bootstrap_column(tf.cast(paid != 0, tf.float32))
        return self._epochs.run(*passes, experience, features, weights)["loss"]

    def _shuffle(self, step_type: tf.Tensor, count: int) -> tf.Tensor:
        replicas, share = self._runner.executor.replicas, self._settings.update_proportion
        share = share or 32 / (dim(step_type, 0) * replicas.num_workers)
        return minibatches.shuffled_samples(
            step_type, self._random.next_seed(), replicas, count, share
        )

    def _loss_sums(
        self,
        rows: tf.Tensor,
        experience: Trajectory,
        features: tf.Tensor | None,
        weights: tf.Tensor,
        _: Any,
    ) -> Metrics:
        inputs, row = self._inputs(self._inputs.next_frames(rows, experience)), tf.maximum(rows, 0)
        if features is None:  # an override scored the rollout
            target = self.target(inputs)
        else:
            with on_host():  # features have no bootstrap column
                target = tf.gather(features, row - row // dim(experience.step_type, 1))
        loss = rnd.novelty(self.predictor(inputs), target)
        return weighted_sums({"loss": loss}, minibatches.pick_weights(weights, rows))

    def _merge_moments(self, experience: Trajectory) -> None:
        executor = self._runner.executor
        rows = executor.call(minibatches.flat_rows, experience.step_type)
        sums = executor.sum(self._inputs.moment_sums, rows, experience)
        executor.call(self.normalizer.merge, sums)
        self._is_warm.assign(True)

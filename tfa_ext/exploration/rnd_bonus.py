"""The bonuses that use RND: its error alone, times the count, or as NovelD."""

import dataclasses
import functools
from typing import Annotated, Any

import gin
import numpy as np
import tensorflow as tf
from tf_agents.specs import tensor_spec
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedTensor, NestedTensorSpec

from tfa_ext import errors
from tfa_ext.compute import minibatches
from tfa_ext.configuration import unused
from tfa_ext.exploration import rnd
from tfa_ext.exploration.bonus import Bonus, BonusSettings, Novelty, in_numpy
from tfa_ext.exploration.count import Count, Rule
from tfa_ext.exploration.count_bonuses import FirstVisitBonus
from tfa_ext.exploration.effort import Effort
from tfa_ext.exploration.features import Features
from tfa_ext.keywords import Count as Number
from tfa_ext.keywords import Positive, Switch, Weight, configurable
from tfa_ext.networks import encoder
from tfa_ext.normalization.pixels import Pool
from tfa_ext.run_folder import migrations
from tfa_ext.state import TrackedArrays, nest_state

_Proportion = Annotated[float, functools.partial(errors.check_float, high=1, low_open=True)]
_PASSES = (2, 4)  # the predictor's epochs and minibatches beside the count, whatever the agent's
_STAGES, _PATIENCE = 16, 256


@dataclasses.dataclass(kw_only=True)
class RndSettings(BonusSettings):
    owner = "RndBonus"
    update_proportion: _Proportion | None = None
    learning_rate: Positive = 1e-4
    feature_size: Number | None = None
    pool: Pool | None = None
    new_parts: Switch = False
    use_error: Switch = True
    power: Positive = 0.5
    scale_memory: Number | None = None
    breadth: Weight = 0.0
    yields_at: Positive | None = None


@configurable(RndSettings)
class RndBonus(Bonus):
    """RND's error, the count's weight, or the product of the weight and the error's root.

    Any agent can use it: `build` once, then `score` and `train` on each `[B, T + 1]` trajectory.
    docs/configuration.md explains the keywords.
    """

    title = "RND bonus"
    former_names = migrations.FORMER_BONUS_ATTRIBUTES
    _Settings = RndSettings

    def __init__(
        self, *, episodic: bool | None = None, warm_up_steps: int = 2048, **keywords: Any
    ) -> None:
        is_episodic = keywords.get("new_parts") is True if episodic is None else episodic
        super().__init__(episodic=is_episodic, warm_up_steps=warm_up_steps, **keywords)
        settings = self._settings
        self.yields_at, self.breadth = settings.yields_at, settings.breadth
        self.scale_memory, self.variant = settings.scale_memory, " (count-weighted)"
        if not settings.new_parts:
            self.variant = " (as in the paper)"
            unused.declare("only RndBonus.new_parts weighs by the count", "RndBonus.power")
        if not settings.use_error:
            self.title, self.variant = "count bonus", " (the count alone)"
            unused.declare("the count alone has no RND", *map(settings.name_of, rnd.Sizes._fields))
        if not (settings.new_parts or settings.use_error):
            raise errors.refuse("RndBonus.use_error", False, "True, since new_parts is off")

    def build(self, observation_spec: NestedTensorSpec) -> None:
        if hasattr(self, "_count"):
            raise errors.ConfigError("This RndBonus is already in use. Give each agent its own.")
        settings, executor = self._settings, self._executor
        leaves = tf.nest.flatten(encoder.without_mask(tensor_spec.from_spec(observation_spec)))
        self._features = features = Features(leaves, executor.replicas)
        rule = Rule(settings.power, _STAGES, _PATIENCE)
        self._count = Count(features, rule, features.counts, executor.replicas, features.wholes)
        self._effort = Effort(executor.replicas)
        if settings.use_error:
            sizes = rnd.Sizes(*(getattr(settings, name) for name in rnd.Sizes._fields))
            is_overridden = type(self).novelty_of is not RndBonus.novelty_of
            vectors = features.vectors if settings.new_parts else ()
            own = rnd.Distillation(
                leaves, vectors, sizes, executor, self.novelty_of if is_overridden else None
            )
            self._rnds, self.feature_size = (own,), own.feature_size
            # These attributes and the next are the keys of users' `Checkpointer` files.
            self.target, self.predictor, self.optimizer = own.target, own.predictor, own.optimizer
            self.normalizer, self._waves = own.normalizer, own.fourier
            self._is_warm, self._random = own.is_warm, own.random
        if settings.new_parts:
            held = self._counted()
            variables = [x for x in held.values() if isinstance(x, tf.Variable)]
            self._efforts = (self._effort,)
            self._tracked_rarity = (TrackedArrays(held), *variables)

    def warm_up(self, experience: Trajectory) -> None:
        """Takes random steps into RND's moments, and into the bins of the count's features."""
        for each in self._rnds:
            each.observe(experience)
        if tf.executing_eagerly():  # under a graph, the first rollout that is scored sets the bins
            self._calibrate(experience)

    def score(self, experience: Trajectory, learn: bool = True) -> Novelty:
        """The bonus, raw and scaled. With `learn` off, no variable changes."""
        raw, features = self._weights(experience, learn), None
        for each in self._rnds:
            error, features = each.score(experience)
            raw = raw * tf.sqrt(error) if self._settings.new_parts else error
        return self._novelty(experience, raw, learn)._replace(target_features=features)

    def train(
        self,
        experience: Trajectory,
        novelty: Novelty,
        num_epochs: int = 1,
        num_minibatches: int = 1,
    ) -> tf.Tensor | None:
        """Trains the predictor, then merges the observation moments. Returns its mean loss."""
        how = (None, num_epochs, num_minibatches)
        if self._settings.new_parts:
            how = (novelty.raw, *_PASSES)
        return (
            self._rnds[0].train(experience, novelty.target_features, *how) if self._rnds else None
        )

    def metrics(self) -> dict[str, float]:
        return {"coverage": self._count.coverage} | self._features.metrics()

    def memory(self, num_envs: int, length: int) -> int:
        features = sum(3 * 4 * each.feature_size for each in self._rnds)  # joined from chunks
        own = features * num_envs * (length + 1) + self._count.working_bytes(num_envs, length)
        return own + super().memory(num_envs, length)

    def novelty_of(self, observation: NestedTensor) -> tf.Tensor:
        """RND's error `[N]` on a batch of observations, or on their newest frames."""
        if not self._rnds:
            raise errors.refuse("RndBonus.use_error", False, "True, for `novelty_of`")
        return self._rnds[0].error(observation)

    def _listed(self) -> dict[str, Any]:
        of_rnd = self._rnds[0].state_variables() if self._rnds else {}
        return {**of_rnd, "rarity": self._counted()}

    def _counted(self) -> dict[str, Any]:
        own = nest_state(fence=self._count, effort=self._effort)
        return self._features.state_variables() | own

    @property
    def _needs_whole_episodes(self) -> bool:
        return self.episodic or self._settings.new_parts

    def _calibrate(self, rollout: Trajectory) -> None:
        """Once anything is counted, the features must stay as they are."""
        coordinates = self._features.coordinates
        if coordinates and not self._count.coverage:
            self._features.calibrate(rollout)
            if self._rnds and self._waves:
                self._waves.follow(coordinates)

    def _weights(self, experience: Trajectory, learn: bool) -> tf.Tensor | None:
        """Warms up if nothing has, and counts. The paper's bonus does so only for its coverage."""
        if learn and self._rnds:
            tf.cond(self._is_warm, lambda: None, lambda: self.warm_up(experience))
        if not (self._settings.new_parts or (learn and tf.executing_eagerly())):
            return None

        def weigh(rollout: Trajectory) -> np.ndarray:
            coordinates = self._features.coordinates
            if learn and coordinates and not coordinates.has_data:
                self._calibrate(rollout)
            is_first = not self._count.coverage
            weights = self._count.weigh(rollout, self._memories, learn)
            if learn and self._settings.new_parts:
                coverage = self._count.coverage  # with one observation there is nothing to search
                self._effort.follow(
                    rollout, coverage, is_first and coverage >= self._features.count
                )
            return weights

        weights = in_numpy(weigh, experience)
        if self._rnds and self._waves and not tf.executing_eagerly():
            # A graph cannot see what Python assigns, so its later reads are made to wait.
            with tf.control_dependencies([weights]):
                self._waves.scale.assign(self._waves.scale.read_value())
        return weights


@gin.configurable(module="tfa_ext")
class NovelDBonus(RndBonus):
    """NovelD (Zhang et al. 2021): max(n(s′) − ratio·n(s), 0), where s′ is new to the episode.

    n is the L2 norm of the predictor's error, and the return ends with the episode. The gin
    settings of `RndBonus` apply, and so do the `resolution` and `capacity` of `FirstVisitBonus`.
    """

    title = "NovelD bonus"

    def __init__(self, *, ratio: float = 0.5) -> None:
        plain: dict[str, Any] = {"scale_memory": None, "yields_at": None, "breadth": 0.0}
        super().__init__(episodic=True, new_parts=False, use_error=True, **plain)
        self.variant = ""
        self._ratio = errors.check_float("NovelDBonus.ratio", ratio, 0, 1)
        self._gate = FirstVisitBonus(**vars(BonusSettings()))  # so that gin gives it no weights

    def build(self, observation_spec: NestedTensorSpec) -> None:
        self._gate._memories = self._memories
        self._gate.build(observation_spec)
        super().build(observation_spec)

    def score(self, experience: Trajectory, learn: bool = True) -> Novelty:
        self._weights(experience, learn)
        rises = self._executor.fused(self._rises, self._executor.put(experience))
        return self._novelty(experience, rises * self._gate._weights(experience, learn), learn)

    def metrics(self) -> dict[str, float]:
        return super().metrics() | self._gate.metrics()

    def memory(self, num_envs: int, length: int) -> int:
        return super().memory(num_envs, length) + self._gate.memory(num_envs, length)

    def _rises(self, experience: Trajectory) -> tf.Tensor:
        rows, shape = tf.range(tf.size(experience.step_type)), tf.shape(experience.step_type)
        norms = tf.reshape(self._executor.map(self._norms, rows, experience), shape)
        return tf.maximum(norms[:, 1:] - self._ratio * norms[:, :-1], 0.0)

    def _norms(self, rows: tf.Tensor, experience: Trajectory) -> tf.Tensor:
        errors = self.novelty_of(minibatches.pick(experience.observation, rows))
        return tf.sqrt(self.feature_size * tf.cast(errors, tf.float32))

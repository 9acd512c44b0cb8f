"""Self-imitation (Oh et al. 2018), on the steps that led up to rewards."""

import dataclasses
from collections.abc import Callable
from typing import Any

import gin
import numpy as np
import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import errors, specs
from tfa_ext.acting.frames import StackedFrames, column_of
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Metrics, in_python, means, weighted_sums
from tfa_ext.compute.random_stream import RandomStream
from tfa_ext.keywords import Count, Keywords, Weight
from tfa_ext.learning import losses
from tfa_ext.learning.on_policy_model import ActorCritic
from tfa_ext.normalization.pixels import StandardizedPixels, enlarge, shrink
from tfa_ext.optimizers.interface import Batch, Objective, Optimizer
from tfa_ext.replay.clips import Clips, Outcomes
from tfa_ext.supervision.memory.usage import require_memory


@gin.configurable(module="tfa_ext")
@dataclasses.dataclass(kw_only=True, eq=False)
class SelfImitation(Keywords):
    """Replays the way to rewards that the critic did not expect, so that a rare one is not lost.

    After each update, the agent takes one more gradient step, on the stored steps whose return R is
    above their value V. Its loss is −(R − V) log π(a), plus `value_coefficient` times (R − V)².
    """

    owner = "SelfImitation"
    clips: Count = 64
    clip_length: Count = 128  # a long clip is mostly wandering
    batch_size: Count = 256
    value_coefficient: Weight = 0.03  # with more, the critic learns the clips before the policy


class Imitator:
    """One agent's clips, and its step on them. The clips are NumPy's, also inside a graph."""

    def __init__(
        self,
        settings: SelfImitation,
        model: ActorCritic,
        optimizer: Optimizer,
        random: RandomStream,
    ) -> None:
        self.setting, pixels = model.settings.name_of("imitation"), model.settings.pixels
        if not isinstance(settings, SelfImitation):
            raise errors.refuse(self.setting, settings, "None, or @SelfImitation()")
        if model.is_recurrent:
            raise errors.ConfigError(
                "Self-imitation replays single steps, which a recurrent policy cannot learn from. "
                f"Set {self.setting} = None, or turn use_rnns off.",
                self.setting,
            )
        self._settings, self._model = settings, model
        self._optimizer, self._random = optimizer, random
        # Without a gap there is no step, or momentum alone would move the weights.
        self._objective = Objective(
            self._loss_sums, is_wanted=lambda x, drawn: x["imitation_gap"] > 0
        )
        leaves = tf.nest.flatten((model.time_step_spec.observation, model.actions.spec))
        self._forms = [_Form(x, pixels if specs.is_image(x) else None) for x in leaves]
        fields = [form.example for form in self._forms]
        steps, size = settings.clips * settings.clip_length, "SelfImitation.clips"
        needed = steps * sum(field.nbytes for field in fields)
        require_memory(needed, f"Keeping {steps:,} steps to imitate", f"Lower {size}.", size)
        self.clips = Clips(settings.clips, settings.clip_length, model.settings.gamma, fields)

    def working_bytes(self, num_envs: int) -> int:
        return self.clips.working_bytes(num_envs, self._settings.batch_size)

    def learn(
        self, experience: Trajectory, weights: tf.Tensor | None, rewards: tf.Tensor
    ) -> Metrics:
        """Stores the rollout's clips, and takes a step on a batch of all that are stored."""
        executor, size = self._model.executor, self._settings.batch_size
        seed, outcomes = executor.call(self._outcomes, experience, weights, rewards)
        forms = [form.replayed_spec for form in self._forms]
        per_step = [tf.TensorSpec([], kind) for kind in (tf.int64, tf.float32, tf.float32)]
        places, *drawn = in_python(
            self._store_and_sample,
            (seed, outcomes, experience.observation, experience.action),
            [tf.TensorSpec([1, size, *x.shape], x.dtype) for x in (*per_step, *forms)],
        )
        in_python(self._revise, (places, executor.map(self._gaps, tf.range(size), drawn)), [])
        step = self._optimizer.step(executor, self._objective, Batch(tf.range(size), (drawn,)))
        return {"imitation_gap": executor.call(means, step.sums)["imitation_gap"]}

    def _outcomes(
        self, experience: Trajectory, weights: tf.Tensor | None, rewards: tf.Tensor
    ) -> tuple[tf.Tensor, Outcomes]:
        values = experience.policy_info["values"][..., 0]
        return self._random.next_seed(), Outcomes(
            is_first=experience.is_first()[:, :-1],
            ends_return=(experience.is_last() | (experience.discount == 0))[:, :-1],
            weight=minibatches.transition_weights(experience, weights),
            reward=rewards,
            value=values[:, :-1],
            value_after=experience.discount[:, :-1] * values[:, 1:],
        )

    def _store_and_sample(
        self, seed: tf.Tensor, outcomes: Outcomes, observation: Any, action: tf.Tensor
    ) -> list[np.ndarray]:
        leaves = tf.nest.flatten((observation, action))
        columns = [form.columns(x) for form, x in zip(self._forms, leaves, strict=True)]
        self.clips.add(Outcomes(*map(np.asarray, outcomes)), lambda t: [c(t) for c in columns])
        batch = self.clips.sample(self._settings.batch_size, np.random.default_rng(seed.numpy()))
        fields = [form.replayed(x) for form, x in zip(self._forms, batch.fields, strict=True)]
        return [x[None] for x in (*batch[:-1], *fields)]

    def _revise(self, places: tf.Tensor, gaps: tf.Tensor) -> list[np.ndarray]:
        self.clips.revise(places.numpy()[0], gaps.numpy())
        return []

    def _evaluate(self, rows: tf.Tensor, drawn: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """The gap max(R − V, 0) of each step, and the log-probability of its action."""
        model = self._model
        returns, *leaves = minibatches.pick(drawn[1:], rows)
        both = (model.time_step_spec.observation, model.actions.spec)
        observation, action = tf.nest.pack_sequence_as(both, leaves)
        parameters, values, _ = model.run(observation, tf.ones_like(rows), (), True)
        return tf.nn.relu(returns - values[:, 0]), model.actions.log_prob(parameters, action)

    def _gaps(self, rows: tf.Tensor, drawn: list[tf.Tensor]) -> tf.Tensor:
        return self._evaluate(rows, drawn)[0]

    def _loss_sums(self, rows: tf.Tensor, drawn: list[tf.Tensor]) -> Metrics:
        gaps, log_prob = self._evaluate(rows, drawn)
        loss = losses.policy_gradient(log_prob, tf.stop_gradient(gaps))
        terms = {"loss": loss + self._settings.value_coefficient * gaps**2, "imitation_gap": gaps}
        return weighted_sums(terms, minibatches.pick_weights(drawn[0], rows))


class _Form:
    """How one leaf is stored. With `pixels`, that is only what the policy reads of an image."""

    def __init__(self, spec: tf.TensorSpec, pixels: StandardizedPixels | None) -> None:
        self._pool = pixels.pool_for(spec) if pixels else None
        shape = (pixels.reduced_spec(spec) if pixels else spec).shape
        self.example = np.zeros(shape, spec.dtype.as_numpy_dtype)
        self.replayed_spec = tf.TensorSpec(self.replayed(self.example).shape, spec.dtype)

    def columns(self, leaf: Any) -> Callable[[int], np.ndarray]:
        """Returns a function that gives the stored form of a rollout's column."""
        if not (pool := self._pool):
            return lambda t: column_of(leaf, t)
        channels = self.example.shape[-1]
        if not isinstance(leaf, StackedFrames):
            return lambda t: shrink(column_of(leaf, t, channels), pool)
        parts = np.array_split(np.asarray(leaf.frames), 16)  # so that the sums stay small
        small = StackedFrames(np.concatenate([shrink(x, pool) for x in parts]), leaf.index)
        return lambda t: column_of(small, t, channels)

    def replayed(self, stored: np.ndarray) -> np.ndarray:
        return enlarge(stored, self._pool) if self._pool else stored

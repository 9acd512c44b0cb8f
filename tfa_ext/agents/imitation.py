"""Self-imitation (Oh et al. 2018), on the steps that led up to rewards."""

from collections.abc import Callable
from typing import Any

import gin
import numpy as np
import tensorflow as tf
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import errors, specs
from tfa_ext.agents import losses
from tfa_ext.agents.actor_critic import ActorCriticAgent
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Metrics, in_python
from tfa_ext.compute.first_order import gradients_of
from tfa_ext.normalization.pixels import StandardizedPixels
from tfa_ext.replay.clips import Clips, Outcomes
from tfa_ext.rollout.frames import StackedFrames, column_of
from tfa_ext.supervision.memory.usage import require_memory


@gin.configurable(module="tfa_ext")
class SelfImitation:
    """Replays the way to rewards that the critic did not expect, so that a rare one is not lost.

    After each update, the agent takes one more gradient step, on the stored steps whose return R is
    above their value V. Its loss is −(R − V) log π(a), plus a small part for the critic.

    Args:
        clips: How many ways to a reward are kept. Those with the least left to learn give way.
        clip_length: The most steps before a reward that are kept. A long clip is mostly wandering.
        batch_size: The steps that are replayed after each update, drawn in proportion to R − V.
        value_coefficient: The weight of (R − V)². With a large one, the critic learns the clips by
            heart, which ends the imitation before the policy has gained from it.
    """

    def __init__(
        self,
        *,
        clips: int = 64,
        clip_length: int = 128,
        batch_size: int = 256,
        value_coefficient: float = 0.03,
    ) -> None:
        self.clips = errors.check_int("SelfImitation.clips", clips)
        self.clip_length = errors.check_int("SelfImitation.clip_length", clip_length)
        self.batch_size = errors.check_int("SelfImitation.batch_size", batch_size)
        self.value_coefficient = errors.check_float(
            "SelfImitation.value_coefficient", value_coefficient
        )


class Imitator:
    """One agent's clips, and its step on them. The clips are NumPy's, also inside a graph."""

    def __init__(
        self,
        settings: SelfImitation,
        agent: ActorCriticAgent,
        gamma: float,
        pixels: StandardizedPixels | None,
    ) -> None:
        self.setting = f"{agent.name}.imitation"
        if not isinstance(settings, SelfImitation):
            raise errors.refuse(self.setting, settings, "None, or @SelfImitation()")
        if agent.network.state_spec:
            raise errors.ConfigError(
                "Self-imitation replays single steps, which a recurrent policy cannot learn from. "
                f"Set {self.setting} = None, or turn use_rnns off.",
                self.setting,
            )
        self._settings, self._agent = settings, agent
        leaves = tf.nest.flatten((agent.time_step_spec.observation, agent.action_spec))
        self._forms = [_Form(x, pixels if specs.is_image(x) else None) for x in leaves]
        fields = [form.example for form in self._forms]
        steps, size = settings.clips * settings.clip_length, "SelfImitation.clips"
        needed = steps * sum(field.nbytes for field in fields)
        require_memory(needed, f"Keeping {steps:,} steps to imitate", f"Lower {size}.", size)
        self.clips = Clips(settings.clips, settings.clip_length, gamma, fields)

    def working_bytes(self, num_envs: int) -> int:
        return self.clips.working_bytes(num_envs, self._settings.batch_size)

    def learn(self, experience: Trajectory, weights: tf.Tensor | None) -> Metrics:
        """Stores the rollout's clips, and takes a step on a batch of all that are stored."""
        agent, size = self._agent, self._settings.batch_size
        executor, rows = agent.executor, tf.range(size)
        seed, outcomes = executor.call(self._outcomes, experience, weights)
        forms = [form.replayed_spec for form in self._forms]
        per_step = [tf.TensorSpec([], kind) for kind in (tf.int64, tf.float32, tf.float32)]
        places, *batch = in_python(
            self._store_and_sample,
            (seed, outcomes, experience.observation, experience.action),
            [tf.TensorSpec([1, size, *x.shape], x.dtype) for x in (*per_step, *forms)],
        )
        gaps = executor.map(self._gaps, rows, batch)
        in_python(self._revise, (places, gaps), [])
        gradients, sums = executor.sum(self._gradient_sums, rows, batch)
        return executor.call(self._step, gradients, sums)

    def _step(self, gradients: list[tf.Tensor], sums: Metrics) -> Metrics:
        def apply() -> None:
            self._agent._apply(gradients, sums["weight"])

        tf.cond(sums["imitation_gap"] > 0, apply, lambda: None)  # else momentum alone would move
        return losses.means(sums)

    def _outcomes(
        self, experience: Trajectory, weights: tf.Tensor | None
    ) -> tuple[tf.Tensor, Outcomes]:
        agent, values = self._agent, experience.policy_info["values"][..., 0]
        return agent._random.next_seed(), Outcomes(
            is_first=experience.is_first()[:, :-1],
            weight=minibatches.transition_weights(experience, weights),
            reward=agent._make_targets.rewards(experience),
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

    def _evaluate(self, rows: tf.Tensor, batch: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """The gap max(R − V, 0) of each step, and the log-probability of its action."""
        agent = self._agent
        returns, *leaves, action = minibatches.pick(batch[1:], rows)
        observation = tf.nest.pack_sequence_as(agent.time_step_spec.observation, leaves)
        parameters, values, _ = agent.collect_policy.forward(
            observation, tf.ones_like(rows), (), True
        )
        return tf.nn.relu(returns - values[:, 0]), agent._actions.log_prob(parameters, action)

    def _gaps(self, rows: tf.Tensor, batch: list[tf.Tensor]) -> tf.Tensor:
        return self._evaluate(rows, batch)[0]

    def _gradient_sums(
        self, rows: tf.Tensor, batch: list[tf.Tensor]
    ) -> tuple[list[tf.Tensor], Metrics]:
        weights = minibatches.pick_weights(batch[0], rows)
        with tf.GradientTape() as tape:
            gaps, log_prob = self._evaluate(rows, batch)
            terms = losses.policy_gradient(log_prob, tf.stop_gradient(gaps))
            loss = tf.reduce_sum(weights * (terms + self._settings.value_coefficient * gaps**2))
        gradients = gradients_of(tape, loss, self._agent.network.trainable_weights)
        return gradients, losses.weighted_sums({"imitation_gap": gaps}, weights)


class _Form:
    """How one leaf is stored. With `pixels`, that is only what the policy reads of an image."""

    def __init__(self, spec: tf.TensorSpec, pixels: StandardizedPixels | None) -> None:
        self._pixels = pixels
        shape = (pixels.reduced_spec(spec) if pixels else spec).shape
        self.example = np.zeros(shape, spec.dtype.as_numpy_dtype)
        self.replayed_spec = tf.TensorSpec(self.replayed(self.example).shape, spec.dtype)

    def columns(self, leaf: Any) -> Callable[[int], np.ndarray]:
        """Returns a function that gives the stored form of a rollout's column."""
        if not (pixels := self._pixels):
            return lambda t: column_of(leaf, t)
        channels = self.example.shape[-1]
        if not isinstance(leaf, StackedFrames):
            return lambda t: pixels.shrink(column_of(leaf, t, channels))
        parts = np.array_split(np.asarray(leaf.frames), 16)  # so that the sums stay small
        small = StackedFrames(np.concatenate([pixels.shrink(x) for x in parts]), leaf.index)
        return lambda t: column_of(small, t, channels)

    def replayed(self, stored: np.ndarray) -> np.ndarray:
        return self._pixels.enlarge(stored) if self._pixels else stored

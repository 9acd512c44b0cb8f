"""What every agent shares: passes in chunks, streaming moments, and stock `Learner`'s calls."""

import abc
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tf_agents.agents import data_converter, tf_agent
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedSpec, NestedTensor

from tfa_ext import compat, errors, specs
from tfa_ext.agents.policy import Policy
from tfa_ext.bonuses.runner import BonusRunner
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Executor, Metrics
from tfa_ext.networks.footprint import Footprint
from tfa_ext.normalization.moments import MomentSums
from tfa_ext.normalization.observations import ObservationNormalizer
from tfa_ext.normalization.pixels import StandardizedPixels
from tfa_ext.rollout.frames import drop_older
from tfa_ext.state import State, nest_state

_CHUNK_BYTES = 192 * 2**20  # gives the Nature CNN its fastest chunk, 256


class ChunkedAgent(tf_agent.TFAgent):
    """The names of attributes that hold variables are the keys of users' `Checkpointer` files."""

    executor: Executor
    network: Any
    normalizer: ObservationNormalizer | None
    bonus_runner: BonusRunner | None
    eval_policy: Policy
    warm_up_policy: Policy
    warm_up_steps: int
    passes_per_update = 1
    _as_trajectory: data_converter.AsTrajectory

    @abc.abstractmethod
    def _learn(self, experience: Trajectory, weights: tf.Tensor | None) -> Metrics:
        """What `train` does, in cross-replica context."""

    def _size_passes(self, footprint: Footprint, chunk_size: int | None) -> None:
        """Decides on XLA and on the chunk, from what a sample costs the network and any bonus."""
        executor, runner = self.executor, self.bonus_runner
        footprints = [footprint, *([runner.footprint] if runner and runner.footprint else [])]
        predictor: Sequence[tf.Variable] = runner.learned_variables if runner else []
        self.learned_variables = [*self.network.trainable_weights, *predictor]
        self.num_weights = sum(variable.shape.num_elements() for variable in self.learned_variables)
        self.bytes_per_sample = max(each.bytes_per_sample for each in footprints)
        is_dense = all(each.is_dense for each in footprints)
        executor.suits_xla = is_dense and not executor.replicas.is_distributed
        executor.work_per_sample = self.num_weights * self.passes_per_update
        for policy in (self.policy, self.collect_policy, self.eval_policy, self.warm_up_policy):
            policy.suits_xla = executor.suits_xla
        if chunk_size is None:
            fitting = max(16, min(_CHUNK_BYTES // self.bytes_per_sample, 4096))
            chunk_size = 2 ** (fitting.bit_length() - 1)
        executor.chunk_size = errors.check_int(f"{self.name}.chunk_size", chunk_size)

    def _policy_streams(self) -> State:
        assert self.eval_policy.random and self.warm_up_policy.random
        return nest_state(
            action_random=self.collect_policy.random.state,
            eval_random=self.eval_policy.random.state,
            warm_up_random=self.warm_up_policy.random.state,
        )

    def _with_bonus_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        own = self.bonus_runner.conclude() if self.bonus_runner else {}
        if taken := sorted(own.keys() & metrics.keys()):
            raise errors.TrainingError(f"The agent logs {taken} itself. Rename the bonus's.")
        return metrics | own

    def _checked(self, experience: Trajectory) -> Trajectory:
        """As tensors that fit the spec. Our replay buffer gives arrays."""
        return self._as_trajectory(tf.nest.map_structure(tf.convert_to_tensor, experience))

    @compat.not_rewritten
    def _train(self, experience: Trajectory, weights: tf.Tensor | None) -> tf_agent.LossInfo:
        experience = self._checked(experience)
        context = tf.distribute.get_replica_context()
        if context is not None and self.executor.replicas.is_distributed:
            metrics = context.merge_call(self._learn_across_replicas, (experience, weights))
            # Learner adds up what the replicas return.
            metrics = {name: x / context.num_replicas_in_sync for name, x in metrics.items()}
        else:
            metrics = self._learn(experience, weights)
        return tf_agent.LossInfo(metrics["loss"], metrics)

    def _learn_across_replicas(
        self, strategy: tf.distribute.Strategy, experience: Trajectory, weights: tf.Tensor | None
    ) -> Metrics:
        """Joins the local replicas' environments. The executor then shares out each chunk."""

        def join(value: Any) -> Any:
            parts = strategy.experimental_local_results(value)
            return parts[0] if value is None or parts[0].shape.rank == 0 else tf.concat(parts, 0)

        return self._learn(*tf.nest.map_structure(join, (experience, weights)))

    def _merge_observations(self, experience: Trajectory) -> None:
        """On-policy, it comes after the optimisation, which must see what collection saw."""
        if self.normalizer is not None:
            rows = self.executor.call(minibatches.flat_rows, experience.step_type)
            sums = self.executor.sum(self._observation_sums, rows, experience)
            self.executor.call(self.normalizer.merge, sums)

    def _observation_sums(self, rows: tf.Tensor, experience: Trajectory) -> dict[str, MomentSums]:
        assert self.normalizer is not None
        return self.normalizer.sums(self._pick_observations(experience, rows), rows >= 0)

    def _pick_observations(self, experience: Trajectory, rows: tf.Tensor) -> NestedTensor:
        """As `[N, ...]`, for the policy alone: frames that it does not look at may be missing."""
        leaves = tf.nest.flatten(experience.observation)
        if self.normalizer is not None:
            leaves = [drop_older(x, self.normalizer.frames_read(i)) for i, x in enumerate(leaves)]
        return minibatches.pick(tf.nest.pack_sequence_as(experience.observation, leaves), rows)


def check_pixels(setting: str, pixels: object, observation_spec: NestedSpec) -> None:
    if not isinstance(pixels, StandardizedPixels | None):
        raise errors.refuse(setting, pixels, "None, or @StandardizedPixels()")
    if pixels and not any(map(specs.is_image, tf.nest.flatten(observation_spec))):
        raise errors.ConfigError(
            f"{setting} is set, but the observations hold no image. Set it to None.", setting
        )

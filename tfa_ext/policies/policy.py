"""All that actors and the saved policy see of a policy."""

import abc
from typing import Any, Literal

import tensorflow as tf
from tf_agents.policies.tf_policy import TFPolicy
from tf_agents.trajectories.policy_step import PolicyStep
from tf_agents.trajectories.time_step import TimeStep
from tf_agents.typing.types import NestedTensor, NestedTensorSpec

from tfa_ext.compute.random_stream import RandomStream, substream

Mode = Literal["collect", "warm_up", "greedy", "sample"]


class Policy(TFPolicy):
    """A policy whose decision is a pure function of its inputs, its variables and a seed.

    `worker_index` keeps each worker's random numbers apart. Other arguments go to `TFPolicy`.
    """

    suits_xla = False  # whether XLA, or NumPy if it is small, runs it faster than plain graphs

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: NestedTensorSpec,
        is_random: bool,
        worker_index: int = 0,
        **options: Any,
    ) -> None:
        self.random = RandomStream() if is_random else None
        self._worker_index = worker_index
        super().__init__(time_step_spec, action_spec, **options)

    @abc.abstractmethod
    def decide(
        self, observation: NestedTensor, step_type: tf.Tensor, state: NestedTensor, seed: tf.Tensor
    ) -> PolicyStep:
        """Decides for a batch. Random ops must be stateless, and in `SAMPLING_SCOPE`."""

    def next_seed(self) -> tf.Tensor:
        """A new seed for this worker's actions."""
        if self.random is None:
            return tf.zeros([2], tf.int64)
        return substream(self.random.next_seed(), self._worker_index)

    def restart_random(self, seed: int) -> None:
        """Makes the actions that follow depend on `seed` alone."""
        if self.random is not None:
            self.random.state.assign([seed, 0])

    def _action(
        self, time_step: TimeStep, policy_state: NestedTensor, seed: Any = None
    ) -> PolicyStep:
        """A run gives a `next_seed()`. Stock code gets TensorFlow's generator, as from any policy.

        A variable would be saved by `PolicySaver`, and every copy would then draw the same noise.
        """
        if not tf.is_tensor(seed):
            drawn = tf.random.uniform([2], 0, 2**62, tf.int64, seed) if self.random else [0, 0]
            seed = substream(tf.cast(drawn, tf.int64), self._worker_index)
        return self.decide(time_step.observation, time_step.step_type, policy_state, seed)

"""A policy that makes one choice among several, by a function that its agent gives it."""

from collections.abc import Callable, Sequence

import tensorflow as tf
import tensorflow_probability as tfp
from tf_agents.trajectories.policy_step import PolicyStep
from tf_agents.trajectories.time_step import TimeStep
from tf_agents.typing.types import NestedTensor, NestedTensorSpec

from tfa_ext.networks.distributions import Categoricals
from tfa_ext.policies.policy import Policy

Choose = Callable[[NestedTensor, tf.Tensor], tuple[tf.Tensor, NestedTensor]]


class ChoicePolicy(Policy):
    """`choose(observations, seed)` returns scores `[N, choices]`, whose highest wins, and the info.

    `variables` are those that it reads, which a saved policy must hold.
    """

    def __init__(
        self,
        time_step_spec: TimeStep,
        actions: Categoricals,
        choose: Choose,
        variables: Sequence[tf.Variable],
        is_random: bool,
        worker_index: int,
        info_spec: NestedTensorSpec = (),
    ) -> None:
        self._actions, self._choose, self._read = actions, choose, list(variables)
        super().__init__(time_step_spec, actions.spec, is_random, worker_index, info_spec=info_spec)

    def decide(
        self, observation: NestedTensor, step_type: tf.Tensor, state: NestedTensor, seed: tf.Tensor
    ) -> PolicyStep:
        def with_outer_shape(x: tf.Tensor) -> tf.Tensor:
            if step_type.shape.rank == 1:
                return x
            return tf.reshape(x, tf.concat([tf.shape(step_type), tf.shape(x)[1:]], 0))

        if step_type.shape.rank != 1:
            observation = tf.nest.map_structure(
                lambda x: tf.reshape(x, [-1, *x.shape[step_type.shape.rank :]]), observation
            )
        scores, info = self._choose(observation, seed)
        decision = (self._actions.mode(scores), info if self.info_spec else ())
        action, info = tf.nest.map_structure(with_outer_shape, decision)
        return PolicyStep(action, state, info)

    def _distribution(self, time_step: TimeStep, policy_state: NestedTensor) -> PolicyStep:
        step = self._action(time_step, policy_state)
        return step._replace(action=tfp.distributions.Deterministic(step.action))

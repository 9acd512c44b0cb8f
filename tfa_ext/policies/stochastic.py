"""The policy of RND-PPO and ACKTR."""

import tensorflow as tf
import tensorflow_probability as tfp
from tf_agents.networks import network as tfa_network
from tf_agents.trajectories import policy_step
from tf_agents.trajectories import time_step as ts
from tf_agents.typing.types import NestedTensor, NestedTensorSpec

from tfa_ext.acting.numpy_graph import SAMPLING_SCOPE
from tfa_ext.networks import distributions
from tfa_ext.normalization.observations import ObservationNormalizer
from tfa_ext.policies.inputs import Splitter, apply_mask, check_mask, network_inputs, with_mask
from tfa_ext.policies.policy import Mode, Policy


class ActorCriticPolicy(Policy):
    """Normalises, runs the network, applies the action mask, and picks an action.

    Except when greedy, its info holds the distribution's `parameters`, the `values` and the
    recurrent `state` it started from, so that training repeats no forward pass. Sampled continuous
    actions are not clipped, since that would falsify their probability: the environment clips.
    """

    def __init__(
        self,
        time_step_spec: ts.TimeStep,
        action_spec: NestedTensorSpec,
        network: tfa_network.Network,
        normalizer: ObservationNormalizer | None,
        mode: Mode,
        worker_index: int = 0,
        split: Splitter = with_mask,
    ) -> None:
        self.actions = distributions.distribution_for(action_spec)
        self._network, self._normalizer = network, normalizer
        self._mode, self._split = mode, split
        check_mask(time_step_spec.observation, self.actions, split)
        parameters, values = network.create_variables()
        info_spec = {"parameters": parameters, "values": values, "state": network.state_spec}
        super().__init__(
            time_step_spec,
            action_spec,
            mode != "greedy",
            worker_index,
            policy_state_spec=network.state_spec,
            info_spec=() if mode == "greedy" else info_spec,
            clip=False,
            automatic_state_reset=bool(network.state_spec),
        )

    def forward(
        self,
        observation: NestedTensor,
        step_type: tf.Tensor,
        state: NestedTensor,
        training: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor, NestedTensor]:
        """Returns distribution parameters, values and the next state, from raw observations."""
        seen, _ = self._split(observation)
        inputs = network_inputs(seen, self._normalizer, self._network.input_tensor_spec)
        (parameters, values), state = self._network(
            inputs, step_type=step_type, network_state=state, training=training
        )
        return apply_mask(parameters, observation, self._split), values, state

    def decide(
        self, observation: NestedTensor, step_type: tf.Tensor, state: NestedTensor, seed: tf.Tensor
    ) -> policy_step.PolicyStep:
        step = self._parameters(observation, step_type, state)
        flat = tf.reshape(step.action, [-1, self.actions.num_parameters])
        if self._mode == "greedy":
            action = self.actions.mode(flat)
        else:
            with tf.name_scope(SAMPLING_SCOPE):
                action = self.actions.sample(flat, seed)

        def with_outer_shape(part: tf.Tensor) -> tf.Tensor:
            return tf.reshape(part, tf.concat([tf.shape(step_type), tf.shape(part)[1:]], 0))

        return step._replace(action=tf.nest.map_structure(with_outer_shape, action))

    def _distribution(
        self, time_step: ts.TimeStep, policy_state: NestedTensor
    ) -> policy_step.PolicyStep:
        if self._mode == "greedy":
            step = self._action(time_step, policy_state)
            return step._replace(
                action=tf.nest.map_structure(tfp.distributions.Deterministic, step.action)
            )
        step = self._parameters(time_step.observation, time_step.step_type, policy_state)
        return step._replace(action=self.actions.to_tfp(step.action))

    def _parameters(
        self, observation: NestedTensor, step_type: tf.Tensor, state: NestedTensor
    ) -> policy_step.PolicyStep:
        """A step whose action is still the parameters of its distribution."""
        if self._mode == "warm_up":
            blank, values = (
                tf.zeros(tf.concat([tf.shape(step_type), self.info_spec[key].shape], 0))
                for key in ("parameters", "values")
            )
            start = self.actions.from_unit_scale(blank + self.actions.first_outputs())
            parameters = apply_mask(start, observation, self._split)
            next_state = state
        else:
            parameters, values, next_state = self.forward(observation, step_type, state)
        info = {"parameters": parameters, "values": values, "state": state}
        return policy_step.PolicyStep(
            parameters, next_state, () if self._mode == "greedy" else info
        )

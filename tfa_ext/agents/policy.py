"""The policy of both agents."""

from typing import Any, Literal

import tensorflow as tf
import tensorflow_probability as tfp
from tf_agents.networks import network as tfa_network
from tf_agents.policies import tf_policy
from tf_agents.trajectories import policy_step
from tf_agents.trajectories import time_step as ts

from tfa_ext import specs
from tfa_ext.compute.random_stream import RandomStream, substream
from tfa_ext.errors import ConfigError
from tfa_ext.networks import distributions
from tfa_ext.normalization.observations import ObservationNormalizer
from tfa_ext.rollout.numpy_graph import SAMPLING_SCOPE


class ActorCriticPolicy(tf_policy.TFPolicy):
    """Normalises, runs the network, applies the action mask, and picks an action.

    Except when greedy, its info holds the distribution's `parameters`, the `values` and the
    recurrent `state` it started from, so that training repeats no forward pass. Sampled continuous
    actions are not clipped, since that would falsify their probability: the environment clips.
    """

    def __init__(
        self,
        time_step_spec: ts.TimeStep,
        action_spec: Any,
        network: tfa_network.Network,
        normalizer: ObservationNormalizer | None,
        mode: Literal["sample", "greedy", "uniform"],
        worker_index: int = 0,
    ) -> None:
        self.actions = distributions.distribution_for(action_spec)
        self._network, self._normalizer = network, normalizer
        self._mode, self._worker_index = mode, worker_index
        self.random: Any = None if mode == "greedy" else RandomStream()
        _check_mask(time_step_spec.observation, self.actions)
        parameters, values = network.create_variables()
        info_spec = {"parameters": parameters, "values": values, "state": network.state_spec}
        super().__init__(
            time_step_spec,
            action_spec,
            policy_state_spec=network.state_spec,
            info_spec=() if mode == "greedy" else info_spec,
            clip=False,
            automatic_state_reset=bool(network.state_spec),
        )

    def forward(
        self, observation: Any, step_type: tf.Tensor, state: Any, training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor, Any]:
        """Returns distribution parameters, values and the next state, from raw observations."""
        inputs = self._normalizer(observation) if self._normalizer else observation
        spec = self._network.input_tensor_spec
        leaves = zip(tf.nest.flatten(inputs), tf.nest.flatten(spec), strict=True)
        inputs = tf.nest.pack_sequence_as(spec, [tf.cast(x, leaf.dtype) for x, leaf in leaves])
        (parameters, values), state = self._network(
            inputs, step_type=step_type, network_state=state, training=training
        )
        return _apply_mask(parameters, observation), values, state

    def next_seed(self) -> tf.Tensor:
        """A new seed for this worker's actions. A greedy policy has none."""
        return substream(self.random.next_seed(), self._worker_index)

    def _action(
        self, time_step: ts.TimeStep, policy_state: Any, seed: Any = None
    ) -> policy_step.PolicyStep:
        step = self._parameters(time_step, policy_state)
        flat = tf.reshape(step.action, [-1, self.actions.num_parameters])
        if self._mode == "greedy":
            action = self.actions.mode(flat)
        else:
            with tf.name_scope(SAMPLING_SCOPE):
                action = self.actions.sample(flat, self.next_seed())
        shape = tf.concat([tf.shape(time_step.step_type), tf.shape(action)[1:]], 0)
        return step._replace(action=tf.reshape(action, shape))

    def _distribution(self, time_step: ts.TimeStep, policy_state: Any) -> policy_step.PolicyStep:
        if self._mode == "greedy":
            step = self._action(time_step, policy_state)
            return step._replace(action=tfp.distributions.Deterministic(step.action))
        step = self._parameters(time_step, policy_state)
        return step._replace(action=self.actions.to_tfp(step.action))

    def _parameters(self, time_step: ts.TimeStep, state: Any) -> policy_step.PolicyStep:
        """A step whose action is still the parameters of its distribution."""
        if self._mode == "uniform":
            blank, values = (
                tf.zeros(tf.concat([tf.shape(time_step.step_type), self.info_spec[key].shape], 0))
                for key in ("parameters", "values")
            )
            parameters = _apply_mask(self.actions.from_unit_scale(blank), time_step.observation)
            next_state = state
        else:
            parameters, values, next_state = self.forward(
                time_step.observation, time_step.step_type, state
            )
        info = {"parameters": parameters, "values": values, "state": state}
        return policy_step.PolicyStep(
            parameters, next_state, () if self._mode == "greedy" else info
        )


def _mask_of(observation: Any) -> Any:
    return observation.get(specs.ACTION_MASK) if isinstance(observation, dict) else None


def _apply_mask(parameters: tf.Tensor, observation: Any) -> tf.Tensor:
    mask = _mask_of(observation)
    return parameters if mask is None else distributions.Categoricals.forbid(parameters, mask)


def _check_mask(observation_spec: Any, actions: distributions.ActionDistribution) -> None:
    mask = _mask_of(observation_spec)
    if mask is None:
        return
    if not isinstance(actions, distributions.Categoricals):
        raise ConfigError(f"'{specs.ACTION_MASK}' needs discrete actions. Rename that field.")
    if mask.shape != [actions.num_parameters]:
        raise ConfigError(
            f"'{specs.ACTION_MASK}' has shape {mask.shape}. Make it a flat vector with one entry "
            f"for each of the {actions.num_parameters} choices."
        )

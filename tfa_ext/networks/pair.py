"""Lets the agents use a stock TF-Agents actor network and value network."""

from typing import Any

import gin
import tensorflow as tf
from tf_agents.networks import network, utils
from tf_agents.utils import nest_utils

from tfa_ext.networks import distributions


@gin.configurable
class NetworkPair:
    """An agent's `network`, made of an actor network and a value network as stock PPO takes them.

    Args:
        actor_net: A network that returns a distribution, such as `ActorDistributionNetwork`, or a
            callable that makes one from the observation spec and the action spec.
        value_net: A network that returns one value, such as `ValueNetwork`, or a callable that
            makes one from the observation spec. The RND bonus gets a copy as its own critic.
    """

    def __init__(self, actor_net: Any, value_net: Any) -> None:
        self._actor_net, self._value_net = actor_net, value_net

    def __call__(self, observation_spec: Any, action_spec: Any, num_values: int) -> network.Network:
        actor, critic = self._actor_net, self._value_net
        if not isinstance(actor, network.Network):
            actor = actor(observation_spec, action_spec)
        if not isinstance(critic, network.Network):
            critic = critic(observation_spec)
        critics = [critic, *(critic.copy(name="intrinsic_value") for _ in range(num_values - 1))]
        spec = observation_spec if actor.input_tensor_spec is None else actor.input_tensor_spec
        return _JoinedNetwork(spec, action_spec, [actor, *critics])


class _JoinedNetwork(network.Network):
    def __init__(self, spec: Any, action_spec: Any, members: list[network.Network]) -> None:
        for member in members:
            member.create_variables(spec)
        states = tuple(member.state_spec for member in members)
        super().__init__(spec, states if tf.nest.flatten(states) else (), name="network_pair")
        self._members = members
        self._actions = distributions.distribution_for(action_spec)

    @property
    def members(self) -> list[network.Network]:
        """The actor, then the critics."""
        return self._members

    def call(
        self,
        observation: Any,
        step_type: tf.Tensor | None = None,
        network_state: Any = (),
        training: bool = False,
    ) -> tuple[tuple[tf.Tensor, tf.Tensor], Any]:
        states = network_state or [()] * len(self._members)
        outputs, states = zip(
            *(
                member(observation, step_type=step_type, network_state=state, training=training)
                for member, state in zip(self._members, states, strict=True)
            ),
            strict=True,
        )
        squash = utils.BatchSquash(nest_utils.get_outer_rank(observation, self.input_tensor_spec))
        values = squash.flatten(tf.cast(tf.stack(outputs[1:], -1), tf.float32))
        parameters = tf.cast(self._actions.from_tfp(outputs[0]), tf.float32)
        result = (squash.unflatten(parameters), squash.unflatten(values))
        return result, states if self.state_spec else ()

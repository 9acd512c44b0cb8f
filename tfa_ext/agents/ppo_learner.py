"""What TF-Agents' `PPOLearner` reads and calls on an agent."""

from typing import Any

import tensorflow as tf
from tf_agents.typing.types import NestedTensor

from tfa_ext import compat


class SuitsPpoLearner:
    """For an agent whose `train` takes whole rollouts, and updates every normaliser from them."""

    network: Any
    update_normalizers_in_train = False  # the learner refuses True, lest a rollout count twice
    _compute_value_and_advantage_in_train = True

    @compat.not_rewritten
    def update_observation_normalizer(self, batched_observations: NestedTensor) -> None:
        """Leaves them to `train`, which gets the same rollout."""

    @compat.not_rewritten
    def update_reward_normalizer(self, batched_rewards: tf.Tensor) -> None:
        """Leaves them to the computation of advantages, which knows where episodes end."""

    @property
    def _actor_net(self) -> Any:
        """The learner asks only whether it is recurrent."""
        return self.network

    _value_net = _actor_net

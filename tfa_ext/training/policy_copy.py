"""A policy with its own copy of another's weights, which training leaves as they are."""

import tensorflow as tf
from tf_agents.specs import tensor_spec
from tf_agents.trajectories.policy_step import PolicyStep
from tf_agents.typing.types import NestedTensor

from tfa_ext.policies.policy import Policy


class PolicyCopy(Policy):
    """Runs the trace of `policy` on other variables, so it needs to know nothing of the network."""

    def __init__(self, policy: Policy, batch_size: int) -> None:
        step, state = policy.time_step_spec, policy.policy_state_spec
        super().__init__(
            step,
            policy.action_spec,
            is_random=False,
            policy_state_spec=state,
            info_spec=policy.info_spec,
            clip=False,
            automatic_state_reset=bool(state),
        )
        self.random, self.suits_xla = policy.random, policy.suits_xla
        inputs = tensor_spec.add_outer_dim((step.observation, step.step_type, state), batch_size)
        decide = tf.function(policy.decide, autograph=False)
        self._trace = decide.get_concrete_function(*inputs, tf.TensorSpec([2], tf.int64))
        self._pairs = [(each, tf.Variable(each)) for each in self._trace.variables]
        copies = {id(original.handle): copy.handle for original, copy in self._pairs}
        self._trace.set_external_captures(
            [copies.get(id(each), each) for each in self._trace.captured_inputs]
        )

    def take_weights(self) -> None:
        for original, copy in self._pairs:
            copy.assign(original)

    def decide(
        self, observation: NestedTensor, step_type: tf.Tensor, state: NestedTensor, seed: tf.Tensor
    ) -> PolicyStep:
        return self._trace(observation, step_type, state, seed)
